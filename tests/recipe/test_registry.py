import pytest

import finetune
from finetune import UserError
from finetune.recipe import load_recipe


@pytest.mark.parametrize("name", finetune.recipes())
def test_copied_builtin_recipe_loads_identically(name, tmp_path):
    (copy_path,) = (path for path in finetune.copy_recipe(name, tmp_path) if path.suffix == ".yaml")
    assert load_recipe(copy_path, data_dir=tmp_path) == load_recipe(name, data_dir=tmp_path)
    with pytest.raises(UserError, match="already exists"):
        finetune.copy_recipe(name, tmp_path)


def test_copying_quickstart_includes_its_data(model_directory, tmp_path):
    finetune.copy_recipe("quickstart", tmp_path)
    splits = finetune.inspect(tmp_path / "quickstart.yaml", [f"model={model_directory('gpt2')}"])["splits"]
    assert (splits["train"]["examples"], splits["validation"]["examples"]) == (320, 80)


def test_unknown_recipe_name_suggests_the_closest_match():
    with pytest.raises(UserError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")


@pytest.mark.parametrize(
    "name, directory_name, example_counts",
    [("stsb", "stsb", [5749, 1500]), ("gpt1/story_cloze", "rocstories", [1497, 374, 1871])],
)
def test_original_files_have_their_published_sizes(public_data, model_directory, name, directory_name, example_counts):
    report = finetune.inspect(name, [f"model={model_directory('gpt2')}"], data_dir=public_data / directory_name)
    assert [split["examples"] for split in report["splits"].values()] == example_counts


@pytest.mark.parametrize(
    "name, directory_name, overrides, output_count",
    [
        ("cola", "cola", "data.train={}/dev.tsv data.validation=", 2),
        ("snli", "snli", "data.train={0}/glue_layout_sample.tsv data.ragged=true data.validation= data.test=", 3),
        ("mnli", "mnli", "data.train={0}/train_sample_a.tsv data.validation={0}/train_sample_b.tsv data.test=", 3),
        ("qqp", "qqp", "data.train={0}/train_sample_a.tsv data.validation={0}/train_sample_b.tsv", 2),
        ("qnli", "qnli", "data.train={}/train_sample.tsv data.validation=", 2),
        (
            "scitail",
            "scitail",
            "data.train={}/dev_answers.jsonl data.validation= data.test= data.columns.premise=sentence1 "
            "data.columns.hypothesis=sentence2 data.columns.label=gold_label",
            2,
        ),
        ("race_middle", "race", "data.validation= data.test=", None),
        ("go_emotions", "goemotions", "data.train={}/dev.tsv data.validation= data.test=", 28),
        ("banking77", "banking77", "data.train={}/test.csv data.test=", 77),
    ],
)
def test_builtin_recipes_train_on_their_original_files(
    public_data, model_directory, tmp_path, name, directory_name, overrides, output_count
):
    all_overrides = [override.format(public_data / directory_name) for override in overrides.split()]
    all_overrides += [f"model={model_directory('gpt2')}", "train.max_steps=2", "train.batch_size=4"]
    run = finetune.train(name, all_overrides, data_dir=public_data / directory_name, out=tmp_path / "run", quiet=True)
    assert run.manifest.target.output_count == output_count


@pytest.mark.parametrize("name", [name for name in finetune.recipes() if name.startswith("gpt1/")])
def test_gpt1_recipes_match_the_papers_hyperparameters(name):
    paper_hyperparameters = {
        "lr": 6.25e-5,
        "batch_size": 32,
        "epochs": 3,
        "warmup": 0.002,
        "lm_weight": 0.5,
        "weight_decay": 0.01,
    }
    paper_hyperparameters |= {"clip": 1, "schedule": "linear", "head": "plain", "head_lr": None}
    assert paper_hyperparameters.items() <= load_recipe(name).train.model_dump().items()
