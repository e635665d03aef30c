"""Every format and in-memory source gives the same examples."""

import gzip
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from tests.support.tables import read_examples, write_csv, write_file, write_json_lines, write_workbook

EXAMPLES = [("NA", "01"), ("007", "1"), ("2020-01-01", "null")]
ARBITRARY_TEXTS = st.text("ab ,;|\t\n\"'é🙂\\{[", max_size=8).map(lambda text: f"x{text}y")
TEXTS = ARBITRARY_TEXTS | st.sampled_from(["NA", "007", "1e3"])


def write_examples(path, examples):
    """Write the examples in the format of the path's suffix."""
    rows = [{"text": text, "label": label} for text, label in examples]
    match path.suffix:
        case ".gz":
            write_file(path, gzip.compress(write_examples(path.with_suffix(""), examples).read_bytes()))
        case ".xlsx":
            write_workbook(path, rows=[("text", "label"), *examples])
        case ".parquet":
            pd.DataFrame(rows).to_parquet(path)
        case ".json":
            write_file(path, json.dumps(rows, indent=1))
        case ".jsonl":
            write_json_lines(path, rows)
        case _:
            write_csv(path, [("text", "label"), *examples], delimiter="," if path.suffix == ".csv" else "\t")
    return path


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx", "csv.gz", "jsonl.gz", "train"])
@given(examples=st.lists(st.tuples(TEXTS, st.sampled_from(["01", "1", "null", "a b"])), min_size=1, max_size=5))
def test_format_round_trips(tmp_path_factory, suffix, examples):
    assert read_examples(write_examples(tmp_path_factory.mktemp("table") / f"rows.{suffix}", examples)) == examples


def test_objects_streams_and_directories_equal_files(tmp_path):
    rows = [{"text": text, "label": label} for text, label in EXAMPLES]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    sources = [rows, iter(rows), pd.DataFrame(rows), datasets.Dataset.from_list(rows), tmp_path / "saved"]
    for suffix in ("csv", "tsv", "jsonl", "json"):
        sources.append(io.BytesIO(write_examples(tmp_path / f"a.{suffix}", EXAMPLES).read_bytes()))
    for index, example in enumerate(EXAMPLES):
        write_examples(tmp_path / "shards" / f"{index}.csv", [example])
    assert [read_examples(source) for source in [*sources, tmp_path / "shards"]] == [EXAMPLES] * 10


def test_integer_labels_stay_integers_with_missing_values():
    assert read_examples(pd.DataFrame({"text": list("abc"), "label": [1, None, 0]})) == [("a", "1"), ("c", "0")]


def test_class_label_ids_are_decoded(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]})
    dataset.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet") == [("a", "yes"), ("c", "no")]


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "csv.gz", "json"])
def test_truncated_file_error_has_file_name(tmp_path, suffix):
    path = write_examples(tmp_path / f"a.{suffix}", EXAMPLES)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=path.name):
        read_examples(path)


@pytest.mark.parametrize("suffix, message", [("csv", "line 2.*limit"), ("jsonl", "line 1.*limit")])
def test_overlong_value_is_rejected(tmp_path, suffix, message):
    with pytest.raises(UserError, match=message):
        read_examples(write_examples(tmp_path / f"a.{suffix}", [("x" * 5_000_001, "1")]))
