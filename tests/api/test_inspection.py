import finetune
from tests.support import tiny


def test_inspect_counts_duplicates_conflicts_overlap_and_skipped_rows(run_cli, make_recipe, tmp_path):
    path = make_recipe()
    rows = [("a cat", 1), ("A  cat", 1), ("a cat", 0), ("a dog", 0), ("", 0), ("far", "-"), ("cat " * 99, 1)]
    for name, split_rows in [("train", rows), ("dev", [rows[3], ("new", 1)]), ("test", [("other", 1), ("home", -1)])]:
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"text": text, "label": label} for text, label in split_rows])
    report = finetune.inspect(path)
    expected = {"examples": 6, "duplicates": 2, "conflicts": 1, "unlabelled": 1, "empty": 1, "truncated": 1}
    assert expected.items() <= report["splits"]["train"].items()
    assert report["splits"]["test"]["unlabelled"] == 1
    assert report["overlap"] == {"train and validation": 1, "train and test": 0, "validation and test": 0}
    output = run_cli("inspect", path).out
    for expected_text in ("train.jsonl, line 1 and", "train.jsonl, line 3", "data.target=score", "50.0%"):
        assert expected_text in output


def test_inspect_counts_filtered_rows(make_recipe):
    report = finetune.inspect(make_recipe("multiple_choice"), ["data.filter.label=[0,1]"])["splits"]["train"]
    expected_count = sum(row["label"] > 1 for row in tiny.make_rows("multiple_choice", 96))
    assert (report["filtered"], report["examples"]) == (expected_count, 96 - expected_count)
