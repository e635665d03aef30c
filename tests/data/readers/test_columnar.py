import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from finetune import UserError
from tests.support.tables import read_examples

TEXTS = ["café", "too high"]
LABELS = ["a/b", "c"]
EXAMPLES = list(zip(TEXTS, LABELS, strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"text": pa.array(TEXTS, pa.large_string()), "label": pa.array(LABELS).dictionary_encode()},
        {"text": [text.encode() for text in TEXTS], "label": [label.encode() for label in LABELS]},
        {"text": TEXTS, "label": pa.array([[("a/b", 1), ("c", 0)], [("c", 1)]], pa.map_(pa.string(), pa.int8()))},
    ],
    ids=["dictionary", "binary", "map"],
)
def test_parquet_column_types_give_same_examples(tmp_path, columns):
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet") == EXAMPLES


def test_binary_value_that_is_not_utf_8_is_rejected(tmp_path):
    parquet.write_table(pa.table({"text": [b"ok", b"\xff"], "label": LABELS}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 2: 'text' is not valid Unicode"):
        read_examples(tmp_path / "a.parquet")


def test_partition_directories_supply_their_column(tmp_path):
    frame = pd.DataFrame({"text": [*TEXTS, "unlabeled"], "label": [*LABELS, None]})
    frame.to_parquet(tmp_path / "data", partition_cols=["label"])
    assert read_examples(tmp_path / "data") == EXAMPLES
