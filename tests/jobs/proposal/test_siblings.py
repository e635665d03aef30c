import pytest

from finetune.jobs.proposal.siblings import find_training_source, list_sibling_candidates
from tests.support.tables import write_file


@pytest.mark.parametrize(
    "train, validation, test",
    [
        ("SICK_train.txt", "SICK_trial.txt", "SICK_test_annotated.txt"),
        ("Training.csv", "Validation.xlsx", "Testing.csv"),
        ("cooking.train", "cooking.valid", "cooking.test"),
        ("drugsComTrain_raw.tsv", "drugsComDev_raw.tsv", "drugsComTest_raw.tsv"),
        ("train-00000-of-00001.parquet", "validation-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("train/rows.jsonl.gz", "dev/rows.jsonl.gz", "test/rows.jsonl.gz"),
    ],
)
def test_siblings_are_matched_by_name(tmp_path, train, validation, test):
    for name in (train, validation, test, "other_dev.csv", "latest.csv", "SICK_test.zip"):
        write_file(tmp_path / name, "")
    assert list_sibling_candidates(tmp_path / train, "validation") == [tmp_path / validation]
    assert list_sibling_candidates(tmp_path / train, "test") == [tmp_path / test]


def test_split_word_inside_another_word_is_ignored(tmp_path):
    for name in ("constraints.csv", "constests.csv", "test.csv"):
        write_file(tmp_path / name, "")
    assert list_sibling_candidates(tmp_path / "constraints.csv", "test") == []


@pytest.mark.parametrize("names, expected", [(["train", "test"], "train"), (["train", "bus"], ".")])
def test_training_directory_is_selected_only_with_another_split(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).mkdir()
    assert find_training_source(tmp_path) == tmp_path / expected
