"""Read typed tables: Parquet files, `datasets.Dataset` objects and DataFrames."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from finetune.data.readers.table import Row, Table
from finetune.errors import UserError

ROW_BATCH_SIZE = 4096


def read_parquet(path: Path, source_name: str) -> Table:
    """Stream the rows of a Parquet file.

    Raises:
        UserError: If the file is corrupt. `source_name` names it in the message.
    """
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
    except (ArrowException, OSError) as error:
        raise UserError(f"{source_name} is corrupt or is not a Parquet file: {error}") from error

    def read_rows() -> Iterator[Row]:
        try:
            with file:
                for batch in file.iter_batches(ROW_BATCH_SIZE):
                    yield from _convert_batch(batch)
        except (ArrowException, OSError) as error:
            raise UserError(f"{source_name} is corrupt: {error}") from error

    schema = file.schema_arrow
    features = {}
    if b"huggingface" in (schema.metadata or {}):
        import datasets

        features = datasets.Features.from_arrow_schema(schema)
    return Table.from_rows(source_name, schema.names, _decode_class_labels(read_rows(), features))


def read_dataset(dataset: Any, source_name: str) -> Table:
    """Stream the rows of a `datasets.Dataset`, with `ClassLabel` ids decoded to their names."""
    batches = dataset.with_format("arrow").iter(ROW_BATCH_SIZE)
    rows = (row for batch in batches for row in _convert_batch(batch))
    return Table.from_rows(source_name, dataset.column_names, _decode_class_labels(rows, dataset.features))


def read_dataframe(frame: Any, source_name: str) -> Table:
    """Stream the rows of a pandas DataFrame as Python values, with None for missing values.

    Raises:
        UserError: If two columns have the same name.
    """
    header = [str(name) for name in frame.columns]
    if len(set(header)) < len(header):
        raise UserError(f"{source_name} has two columns with the same name. Rename one.")
    object_frame = frame.astype(object)
    for name in frame.columns[frame.isna().any()]:  # pandas stores an integer column with missing values as floats
        object_frame[name] = frame[name].convert_dtypes().astype(object)
    tuples = object_frame.where(object_frame.notna(), None).itertuples(index=False, name=None)
    rows = ([value.tolist() if hasattr(value, "tolist") else value for value in row] for row in tuples)
    return Table.from_rows(source_name, header, (dict(zip(header, row, strict=True)) for row in rows))


def _convert_batch(batch: Any) -> list[Row]:
    """Return the rows of an Arrow batch. Map columns become dicts, by a slower conversion that others do not need."""
    from pyarrow import types

    has_map_column = any(map(types.is_map, batch.schema.types))
    rows: list[Row] = batch.to_pylist(maps_as_pydicts="lossy" if has_map_column else None)
    return rows


def _decode_class_labels(rows: Iterable[Row], features: Mapping[str, Any]) -> Iterator[Row]:
    """Replace `ClassLabel` ids, alone or in lists, by their names. The id -1 (no gold label) becomes None."""
    names_by_column = {}
    for column, feature in features.items():
        item_feature = getattr(feature, "feature", feature)
        if class_names := getattr(item_feature, "names", None):
            names_by_column[column] = dict(enumerate(class_names))
    for row in rows:
        for column, names in names_by_column.items():
            value = row[column]
            row[column] = list(map(names.get, value)) if isinstance(value, list) else names.get(value)
        yield row
