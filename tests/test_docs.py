"""Runs the manual's examples, and checks its references against the code."""

import ast
import inspect
import json
import pkgutil
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml

import finetune
from finetune import transforms
from finetune.architecture.config import DecoderConfig
from finetune.recipe.schema import DataConfig, LoraConfig, Recipe, TrainConfig
from tests.support import tiny

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
EXAMPLE_MODEL = "distilbert/distilgpt2"


def read_text(relative_path):
    return (REPOSITORY_ROOT / relative_path).read_text(encoding="utf-8")


def find_code_blocks(markdown, language):
    return re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


def list_anchors(markdown):
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def read_documented_signatures():
    """Return qualified name → parameter list, for the signatures in the API reference."""
    blocks = find_code_blocks(read_text("docs/api.md"), "text")
    return dict(re.findall(r"^(finetune[\w.]+)\((.*?)\)$", "".join(blocks), re.DOTALL | re.MULTILINE))


def normalize_parameter_list(parameter_list):
    return ast.unparse(ast.parse(f"lambda {parameter_list}: None".replace("\n", " ")))


@pytest.fixture
def run_guide_example(model_directory, run_cli, tmp_path, monkeypatch):
    """Return a function that runs one section of the task guide on a tiny model, and returns its prediction."""
    monkeypatch.chdir(tmp_path)

    def run_section(heading, task):
        section = read_text("docs/guide.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
        for file_name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            Path(file_name).write_text(content.replace(EXAMPLE_MODEL, str(model_directory("gpt2"))), encoding="utf-8")
        (recipe_text,) = find_code_blocks(section, "yaml")
        assert yaml.safe_load(recipe_text)["task"] == task
        (commands,) = find_code_blocks(section, "bash")
        outputs = [run_cli(*shlex.split(command)[1:]).out for command in commands.splitlines()]
        return json.loads(outputs[-1])

    return run_section


@pytest.mark.parametrize(
    ("heading", "task", "expected_labels"),
    [
        ("Classification", "classification", {"billing", "delivery"}),
        ("Entailment", "entailment", {"entailment", "contradiction"}),
    ],
)
def test_guide_example_predicts_most_probable_class(run_guide_example, heading, task, expected_labels):
    row = run_guide_example(heading, task)
    probabilities = row["probabilities"]
    assert probabilities.keys() == expected_labels
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert probabilities[row["prediction"]] == max(probabilities.values())


def test_guide_similarity_example_predicts_symmetric_score(run_guide_example):
    row = run_guide_example("Similarity", "similarity")
    (swapped_row,) = finetune.predict("runs/pairs", [{"text_a": row["text_b"], "text_b": row["text_a"]}])
    assert 0 <= row["prediction"] <= 5
    assert swapped_row["prediction"] == pytest.approx(row["prediction"], abs=0.01)


def test_guide_multiple_choice_example_predicts_letter_of_most_probable_choice(run_guide_example):
    row = run_guide_example("Multiple choice", "multiple_choice")
    probabilities = dict(zip("AB", row["probabilities"], strict=True))
    assert row["choices"] == ["sand", "water"]
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert probabilities[row["prediction"]] == max(probabilities.values())


@pytest.mark.pretrained
def test_transform_examples_pass_their_assertions():
    code_blocks = find_code_blocks(read_text("docs/transforms.md"), "python")
    assert len(code_blocks) == 3
    for code in code_blocks:
        torch.manual_seed(0)
        exec(code, {})


def test_estimator_example_scores_above_chance(model_directory):
    (code,) = find_code_blocks(read_text("docs/api.md"), "python")
    rows = tiny.make_rows("classification", 60)
    namespace = {"texts": [row["text"] for row in rows], "labels": [row["label"] for row in rows]}
    exec(code.replace(EXAMPLE_MODEL, str(model_directory("gpt2"))), namespace)
    assert namespace["scores"].mean() > 0.5


def test_readme_recipe_equals_quickstart():
    (readme_recipe,) = find_code_blocks(read_text("README.md"), "yaml")
    expected = yaml.safe_load(read_text("recipes/quickstart.yaml"))
    del expected["description"]
    assert yaml.safe_load(readme_recipe) == expected


def test_api_reference_signatures_match_code():
    documented_signatures = read_documented_signatures()
    assert "finetune.train_seeds" in documented_signatures
    for qualified_name, actual in documented_signatures.items():
        parameters = [
            parameter.replace(annotation=inspect.Parameter.empty)
            for parameter in inspect.signature(pkgutil.resolve_name(qualified_name)).parameters.values()
            if parameter.name != "self"
        ]
        expected = str(inspect.Signature(parameters))[1:-1]
        assert normalize_parameter_list(actual) == normalize_parameter_list(expected), qualified_name


def test_api_reference_covers_every_public_name():
    reference = read_text("docs/api.md")
    assert [name for name in finetune.__all__ if not re.search(rf"finetune\.{name}\b", reference)] == []
    assert [name for name in transforms.__all__ if f"`{name}`" not in reference] == []


def test_every_recipe_key_is_documented():
    manual = read_text("docs/recipes.md") + read_text("docs/models.md")
    keys = [key for section in (Recipe, DataConfig, TrainConfig, LoraConfig) for key in section.model_fields]
    keys += [field.name for field in fields(DecoderConfig)]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    for file_name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_text(page_path)):
        target_path = page_path.parent / (file_name or page_path.name)
        assert target_path.is_file()
        if anchor:
            assert anchor in list_anchors(read_text(target_path))


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_referenced_source_files_exist(page_path):
    source_paths = re.findall(r"\b\w+/[\w/]+\.py\b", read_text(page_path))
    base_directories = [REPOSITORY_ROOT, REPOSITORY_ROOT / "finetune"]
    missing_paths = [path for path in source_paths if not any((base / path).is_file() for base in base_directories)]
    assert missing_paths == []
