import json
import math
from collections import Counter

import numpy as np
import pytest

import finetune
from finetune import UserError
from finetune.jobs.prompting import prepare_prompting_job
from tests.support import reference, tiny

LABEL_WORD_OVERRIDES = ["prompt.words={yes: good dog, no: bad}"]


@pytest.fixture
def compute_log_likelihood(model_directory):
    """Return a function that computes a continuation's log-likelihood with transformers, truncating on the left."""
    model, tokenizer = reference.load_causal_model(model_directory("gpt2"))

    def score_continuation(context, continuation):
        context_ids = tokenizer.encode(context)
        full_ids = tokenizer.encode(context + continuation)
        continuation_length = len(full_ids) - len(context_ids)
        input_ids = full_ids if context_ids else [0, *full_ids]
        log_probabilities, _ = reference.compute_token_log_probabilities(model, input_ids[-tiny.CONTEXT_LENGTH - 1 :])
        return log_probabilities[-continuation_length:].sum().item()

    return score_continuation


def compute_accuracy(scores, labels):
    return np.mean([np.argmax(row_scores) == label for row_scores, label in zip(scores, labels, strict=True)])


@pytest.mark.parametrize("shots", [0, 1, 3])
def test_class_scores_match_transformers_on_explicit_prompt(make_recipe, compute_log_likelihood, tmp_path, shots):
    overrides = [
        *LABEL_WORD_OVERRIDES,
        "prompt.template={text} on {answer}",
        "prompt.instruction=sat",
        f"prompt.shots={shots}",
    ]
    label_words = {"no": "bad", "yes": "good dog"}
    fewshot_records = prepare_prompting_job(make_recipe(), overrides).shots
    fewshot_prefix = "sat\n\n" + "".join(
        f"{shot.inputs['text']} on {label_words[shot.label]}\n\n" for shot in fewshot_records
    )
    rows = tiny.make_rows("classification", 24, seed=1)
    log_likelihoods = np.array(
        [
            [compute_log_likelihood(f"{fewshot_prefix}{row['text']} on", f" {word}") for word in label_words.values()]
            for row in rows
        ]
    )
    labels = [row["label"] == "yes" for row in rows]

    metrics = finetune.prompt(make_recipe(), overrides, out=tmp_path / "scores", quiet=True)
    assert list(metrics) == ["validation", "test"] and len(fewshot_records) == shots
    assert metrics["validation"]["accuracy"] == compute_accuracy(log_likelihoods, labels)
    assert metrics["validation"]["accuracy_normalised"] == compute_accuracy(log_likelihoods / [3, 8], labels)
    top_error = json.loads((tmp_path / "scores" / "assessment.json").read_text())["validation"]["mistakes"][0]
    assert ("truncated" in (tmp_path / "scores" / "report.html").read_text()) == (shots == 3)
    margin = np.ptp(log_likelihoods[top_error["row"]])
    assert top_error["confidence"] == pytest.approx(1 / (1 + np.exp(-margin)), abs=1e-5)


@pytest.mark.parametrize("length", ["characters", "tokens"])
def test_choice_accuracy_matches_transformers_with_and_without_length_normalization(
    make_recipe, compute_log_likelihood, length
):
    rows = tiny.make_rows("multiple_choice", 24, seed=1)
    log_likelihoods = [
        [compute_log_likelihood(f"{row['context']} {row['question']}", f" {choice}") for choice in row["choices"]]
        for row in rows
    ]
    choice_lengths = [
        [len(choice.split() if length == "tokens" else choice) for choice in row["choices"]] for row in rows
    ]
    overrides = ["prompt.template='{context} {question}'", f"prompt.length={length}", "data.train=absent.csv"]
    metrics = finetune.prompt(make_recipe("multiple_choice"), overrides, quiet=True)["validation"]
    labels = [row["label"] for row in rows]
    assert metrics["accuracy"] == compute_accuracy(log_likelihoods, labels)
    assert metrics["accuracy_normalised"] == compute_accuracy(map(np.divide, log_likelihoods, choice_lengths), labels)


@pytest.mark.parametrize("task", ["classification", "entailment", "multiple_choice"])
def test_default_template_includes_all_inputs_and_answers(make_recipe, task):
    job = prepare_prompting_job(make_recipe(task))
    record = job.splits["validation"].records[0]
    contexts, answers = zip(*job.method.build_candidates(record), strict=True)
    assert list(answers) == record.inputs.get("choices", ["no", "yes"])
    assert all(text in contexts[0] for text in record.inputs.values() if isinstance(text, str))


def test_report_counts_truncated_prompts(make_recipe, tmp_path):
    finetune.prompt(make_recipe(), ["data.max_length=8"], out=tmp_path / "scores", quiet=True)
    assert "truncated on 24 validation rows" in (tmp_path / "scores" / "report.html").read_text()


def test_zero_shot_uses_roles_of_training_split(make_recipe, tmp_path):
    recipe_path = make_recipe("multiple_choice")
    rows = [
        {key: row[key] for key in ("question", "choices", "label")} for row in tiny.make_rows("multiple_choice", 20)
    ]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    assert list(prepare_prompting_job(recipe_path).splits["validation"].records[0].inputs) == ["question", "choices"]


def test_blank_is_substituted_and_only_suffix_is_scored(model_directory):
    rows = [{"context": "the _ sat {answer} ", "choices": ["cat", "dog"], "label": "dog"}]
    recipe = {"model": str(model_directory("gpt2")), "task": "multiple_choice", "data": {"validation": rows}}
    job = prepare_prompting_job(recipe, ["prompt.blank=_"])
    candidates = job.method.build_candidates(job.splits["validation"].records[0])
    assert candidates == [("the cat", " sat {answer}"), ("the dog", " sat {answer}")]


def test_language_modeling_task_scores_last_word(make_pretraining_recipe, compute_log_likelihood):
    partitions = [text.rpartition(" ") for text in tiny.make_documents(5, seed=1)]
    expected = math.exp(
        -np.mean([compute_log_likelihood(context, space + word) for context, space, word in partitions])
    )
    metrics = finetune.prompt(make_pretraining_recipe(), ["task=language_modelling"], quiet=True)
    assert metrics == {"validation": {"accuracy": 0, "perplexity": pytest.approx(expected, rel=1e-4)}}


def test_fluency_threshold_is_fitted_on_training_rows(make_pretraining_recipe, tmp_path):
    run_directory = tmp_path / "run"
    finetune.pretrain(make_pretraining_recipe(), ["train.epochs=6"], out=run_directory, quiet=True)
    word_lists = [text.split() for text in dict.fromkeys(tiny.make_documents(60, seed=2)) if 8 < len(text.split()) < 40]
    rows = [{"text": " ".join(words), "label": "in order"} for words in word_lists]
    rows += [{"text": " ".join(reversed(words)), "label": "reversed"} for words in word_lists]
    recipe = {"model": str(run_directory), "task": "classification", "data": {"train": rows, "holdout": 0.3}}
    correct_metrics, inverted_metrics = (
        finetune.prompt(recipe, [f"prompt.fluent={name}"], quiet=True)["validation"]
        for name in ("in order", "reversed")
    )
    assert correct_metrics["matthews"] > 0.85 and inverted_metrics["matthews"] < 0.1
    last_word_metrics = finetune.prompt(
        make_pretraining_recipe(), [f"model={run_directory}", "task=language_modelling"]
    )
    assert last_word_metrics["validation"]["accuracy"] >= 0.8


def test_shots_are_seeded_balanced_and_disjoint_from_evaluation_rows(model_directory):
    train_rows = [{"text": f"{index}", "label": "rare" if index < 4 else "common"} for index in range(30)]
    test_rows = [{"text": f" {index} ", "label": "common"} for index in range(2, 25)]
    recipe = {
        "model": str(model_directory("gpt2")),
        "task": "classification",
        "data": {"train": train_rows, "test": test_rows},
    }
    recipe |= {"prompt": {"template": "{text}", "shots": 4, "words": {"rare": "cat", "common": "dog"}}}
    recipe["data"]["validation"] = [{"text": "25", "label": "rare"}]
    samples = [prepare_prompting_job(recipe, [f"prompt.seed={seed}"]).shots for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    for shots in samples:
        assert Counter(shot.label for shot in shots) == {"rare": 2, "common": 2}
        assert {shot.inputs["text"] for shot in shots} <= {"0", "1", "26", "27", "28", "29"}
    with pytest.raises(UserError, match="cannot sample 7 shots from 6"):
        prepare_prompting_job(recipe, ["prompt.shots=7"])


def test_report_compares_prompt_and_run_on_same_validation_split(run_cli, make_recipe, tmp_path):
    recipe_path = make_recipe()
    prompt_directory = tmp_path / "scores"
    run_directory = tmp_path / "run"
    run = finetune.train(recipe_path, ["data.validation=", "train.epochs=1"], out=run_directory, quiet=True)
    stdout = run_cli(
        "prompt", recipe_path, "data.validation=", *LABEL_WORD_OVERRIDES, "--out", prompt_directory, "--json"
    ).out
    assert json.loads(stdout) == json.loads((prompt_directory / "metrics.json").read_text())
    prompt_manifest = json.loads((prompt_directory / "run.json").read_text())
    assert prompt_manifest["validation_sha256"] == run.manifest.validation_sha256
    html = finetune.report([run_directory, prompt_directory], tmp_path / "page.html").read_text()
    assert "a 0-shot prompt" in html and "best step" in html and "train.lr" not in html
    assert html.count("Confusion matrix</h3>") == 2 and "<th>text" in html.partition("scores</span>")[2]
    for arguments in (
        ["evaluate", prompt_directory],
        ["export", prompt_directory, tmp_path / "x"],
        ["generate", prompt_directory],
    ):
        assert "no weights" in run_cli(*arguments, exit_code=2).err
    assert "never overwritten" in run_cli("prompt", recipe_path, "--out", run_directory, exit_code=2).err
    assert "finetune prompt" in run_cli("train", recipe_path, "--out", prompt_directory, "--resume", exit_code=2).err


@pytest.mark.parametrize(
    "task, override, message",
    [
        ("classification", "prompt.template='{txt} {answer}'", "Did you mean 'text'"),
        ("classification", "prompt.template='{answer}'", "must contain one or more of 'text'"),
        ("classification", "prompt.template='{text} {answer} {answer}'", "once"),
        ("classification", "prompt.words={yess: a}", "Did you mean 'yes'"),
        ("classification", "prompt.words={yes: a, no: a}", "distinct, non-blank text"),
        ("classification", "prompt.shots=9", "Use fewer shots"),
        ("classification", "prompt.blank=_", "line 1: this row has no '_'"),
        ("classification", "model=preset:gpt2", "random"),
        ("multiple_choice", "prompt.words=[a, b]", "scores its choices"),
        ("multiple_choice", "prompt.fluent=a", "two classes"),
        ("similarity", "prompt.shots=0", "target is 'score'"),
    ],
)
def test_invalid_prompt_config_raises_specific_error(make_recipe, task, override, message):
    with pytest.raises(UserError, match=message):
        finetune.prompt(make_recipe(task), [override], quiet=True)


def test_hellaswag_preprocessing_matches_lm_eval_harness(model_directory, tmp_path):
    row = {"activity_label": "Home", "ctx_a": "[header] How to sit [title] Find a mat.", "ctx_b": "the CAT", "label": 1}
    tiny.write_rows(tmp_path / "hellaswag_val.jsonl", [row | {"endings": ["[step] sat  on it. ", "ran [title] Go."]}])
    job = prepare_prompting_job("hellaswag", [f"model={model_directory('gpt2')}"], tmp_path)
    (record,) = job.splits["validation"].records
    assert record.inputs == {"context": "Home: How to sit. Find a mat. The cat", "choices": [" sat on it.", "ran. Go."]}
    (tmp_path / "val_copy.jsonl").touch()
    with pytest.raises(UserError, match="could be any of"):
        prepare_prompting_job("hellaswag", [], tmp_path)


@pytest.mark.parametrize(
    "name, row_count", [("lambada", 5153), ("piqa", 1838), ("winogrande", 1267), ("arc_easy", 570), ("hellaswag", 1000)]
)
def test_benchmark_recipes_read_original_files(public_data, model_directory, name, row_count):
    job = prepare_prompting_job(name, [f"model={model_directory('gpt2')}"], public_data / name)
    assert [len(split.records) for split in job.splits.values()] == [row_count]


def test_gpt1_race_prompt_reads_original_files(public_data, model_directory):
    overrides = [
        f"model={model_directory('gpt2')}",
        "data.test=",
        f"data.validation={public_data}/race/dev/middle/13.txt",
    ]
    job = prepare_prompting_job("gpt1/race", overrides, public_data / "race")
    record = job.splits["validation"].records[0]
    context = "{context} {question} ".format_map(record.inputs)
    assert job.method.build_candidates(record) == [(context, choice) for choice in record.inputs["choices"]]
    assert job.method.normalize_by_tokens


@pytest.mark.parametrize("quiet", [False, True])
def test_progress_is_written_to_stderr_unless_quiet(make_recipe, capsys, quiet):
    recipe_path = make_recipe()
    capsys.readouterr()
    finetune.prompt(recipe_path, quiet=quiet)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert stderr.count("24 of 24 rows") == stderr.count("0-shot") == (0 if quiet else 1)
