import pytest
from pydantic import ValidationError

import finetune
from finetune import UserError
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.jobs.pretraining import prepare_pretraining_job
from finetune.jobs.prompting import prepare_prompting_job
from finetune.recipe import load_recipe
from finetune.recipe.schema import SPLITS
from tests.support import tiny


def test_all_errors_are_reported_together_with_suggestions(make_recipe, tmp_path):
    invalid_overrides = ["train.epoch=2", "lr=1", "train.schedule=cosin", "train.batch_size=0", "data.test=tset.jsonl"]
    with pytest.raises(UserError) as error_info:
        finetune.inspect(
            make_recipe(), [*invalid_overrides, "data.columns.text=txet", f"model={tmp_path / 'missing_model'}"]
        )
    for expected_text in [
        "'epochs'",
        "'train.lr'",
        "Did you mean 'cosine'",
        "batch_size",
        "tset.jsonl",
        "'text'?",
        "missing_model",
    ]:
        assert expected_text in str(error_info.value)


def test_yaml_scalars_are_typed_by_the_schema(tmp_path):
    path = tmp_path / "r.yaml"
    data = "{train: a.csv, label_names: {01: no, 1: yes}, columns: {text: 2020-01-01}}"
    path.write_text(f"model: m\ntask: classification\ndata: {data}\ntrain: {{lr: 1e-4}}")
    recipe = load_recipe(path)
    assert recipe.data.label_names == {"01": "no", "1": "yes"}
    assert recipe.data.columns == {"text": ["2020-01-01"]}
    assert recipe.train.lr == 0.0001
    path.write_text(recipe.to_yaml())
    assert load_recipe(path) == recipe


def test_file_paths_resolve_from_the_recipe_and_override_paths_from_the_working_directory(
    make_recipe, tmp_path, monkeypatch
):
    path, working_directory = make_recipe(), tmp_path / "working_directory"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    data = load_recipe(path, ["data.test=custom.csv"]).data
    assert (data.train, data.test) == (tmp_path / "train.jsonl", working_directory / "custom.csv")
    assert load_recipe(path, data_dir=".").data.train == working_directory / "train.jsonl"
    assert load_recipe("rte", data_dir=".").data.validation == working_directory / "dev.tsv"


@pytest.mark.parametrize(
    "content, message",
    [
        ("model: a\nmodel: b", "appears twice"),
        ("model: [", "not valid YAML"),
        ("- a", "not a recipe"),
        ("model: a\ntask: entailmnet", r"(?s)Did you mean 'entailment'.*data: this key is required"),
        ("model: a\ntask: entailment\ndata: {train: {hub: a, splt: b}}", "Did you mean 'split'"),
        ("model: a\ntask: entailment\ndata: {train: a}\ntrain: {lr: nan}", "train.lr"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param("a: " + "[" * 2000, "nested too deeply", id="deep"),
        pytest.param("#" * 200_000, "too large", id="large"),
    ],
)
def test_invalid_recipe_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_training_file_is_rejected_as_validation_data(make_recipe, tmp_path):
    with pytest.raises(UserError, match="is the training data"):
        finetune.inspect(make_recipe(), [f"data.validation={tmp_path / 'train.jsonl'}"])


def test_extends_merges_the_base_recipe_and_rejects_cycles(make_recipe, tmp_path):
    base_recipe, child_path = load_recipe(make_recipe()), tmp_path / "variants" / "child.yaml"
    child_path.parent.mkdir()
    child_path.write_text("extends: ../recipe.yaml\ntrain: {epochs: 1}\ndata: {test: child.csv}")
    recipe = load_recipe(child_path)
    assert (recipe.train.epochs, recipe.train.lr, recipe.data.train) == (
        1,
        base_recipe.train.lr,
        base_recipe.data.train,
    )
    assert recipe.data.test == child_path.parent / "child.csv"
    child_path.write_text("extends: child.yaml")
    with pytest.raises(UserError, match="extends itself"):
        load_recipe(child_path)


def test_default_learning_rate_depends_on_the_trainable_parameters():
    overrides = [[], ["lora={}"], ["train.freeze=all"], ["lora={}", "train.lr=1e-5"]]
    assert [load_recipe("gpt2/rte", changes).train.lr for changes in overrides] == [6.25e-5, 5e-4, 2e-3, 1e-5]
    recipe_lr, default_lr = (load_recipe("stsb", ["lora={}", *changes]).train.lr for changes in ([], ["train.lr=null"]))
    assert recipe_lr != default_lr == 5e-4


def test_data_dir_replaces_only_hub_splits(tmp_path):
    (tmp_path / "r.yaml").write_text("extends: stsb\ndata: {train: custom.csv, test: holdout.csv}\nlora:")
    recipe = load_recipe(tmp_path / "r.yaml", data_dir=tmp_path)
    assert [getattr(recipe.data, split).name for split in SPLITS] == ["custom.csv", "dev.tsv", "holdout.csv"]
    assert (recipe.data.columns["label"], recipe.lora.rank) == (["score"], 16)
    assert load_recipe("stsb", ["data.columns.label=custom"], tmp_path).data.columns["label"] == ["custom"]


def test_name_of_both_a_local_and_a_builtin_recipe_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune.copy_recipe("gpt1/rte")
    with pytest.raises(UserError, match="is ambiguous"):
        load_recipe("rte")
    assert load_recipe("rte.yaml").model != load_recipe("recipes/rte.yaml").model


def test_misspelled_task_does_not_hide_other_errors(make_recipe):
    with pytest.raises(UserError, match=r"(?s)'classification'.*no file"):
        finetune.inspect(make_recipe(), ["task=clasification", "data.test=~nobody/x.csv"])


def test_symlink_format_is_inferred_from_the_link_name(make_recipe, tmp_path):
    path = make_recipe()
    (tmp_path / "dev.jsonl").symlink_to((tmp_path / "dev.jsonl").rename(tmp_path / "blob"))
    assert finetune.inspect(path)["splits"]["validation"]["examples"] == 24


def test_split_with_constant_scores_is_rejected(make_recipe, tmp_path):
    path = make_recipe("similarity")
    tiny.write_rows(tmp_path / "test.jsonl", [row | {"label": -1.0} for row in tiny.make_rows("similarity", 5)])
    with pytest.raises(UserError, match="placeholder labels"):
        finetune.inspect(path)


def test_split_with_only_empty_texts_is_rejected(make_recipe, tmp_path):
    path = make_recipe()
    tiny.write_rows(tmp_path / "test.jsonl", [{"text": "", "label": "yes"}])
    with pytest.raises(UserError, match="every text is empty"):
        finetune.inspect(path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_dropout_defaults_to_the_pretraining_dropout(make_recipe, family):
    path = make_recipe(family=family)
    assert prepare_finetuning_job(path).recipe.train.dropout == (0.1 if family in ("gpt1", "gpt2", "opt") else 0)
    assert prepare_finetuning_job(path, ["train.dropout=0.3"]).recipe.train.dropout == 0.3


@pytest.mark.parametrize(
    "content",
    [
        "a: &a [*a]",
        "a0: &a0 [x, x]\n" + "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60)),
    ],
    ids=["recursive", "exponential"],
)
def test_yaml_alias_expansion_is_bounded(tmp_path, content):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(UserError, match="too many values"):
        load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize("prepare_job", [prepare_finetuning_job, prepare_pretraining_job, prepare_prompting_job])
def test_preparing_a_job_resolves_a_frozen_copy_of_the_recipe(make_recipe, prepare_job):
    recipe = load_recipe(make_recipe())
    resolved_recipe = prepare_job(recipe).recipe
    assert (recipe.data.target, recipe.data.max_length) == ("auto", None)
    assert (resolved_recipe.data.target, resolved_recipe.data.max_length) == ("class", 48)
    with pytest.raises(ValidationError, match="frozen"):
        resolved_recipe.data.max_length = 8
