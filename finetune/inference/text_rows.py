"""Converts strings and tuples of strings to input rows for prediction."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from finetune.data.readers.sources import RowSource
from finetune.data.readers.table import Row
from finetune.errors import UserError
from finetune.recipe import HubSplit, InMemorySource

type PredictionSource = RowSource | Iterable[str] | Iterable[Sequence[str | Sequence[str]]]

_TEXT_ROW_TYPES = (str, tuple, list)


def convert_texts_to_rows(source: Any, build_rows: Callable[[Sequence[str]], list[Row]]) -> RowSource:
    """Lazily convert an iterable of texts, or of tuples of texts, to rows. Return any other source unchanged.

    Args:
        source: The rows to predict.
        build_rows: Maps one text per role, with any choices last, to rows.

    Raises:
        UserError: While iterating, if an item does not have the texts of exactly one row.
    """
    is_table = hasattr(source, "itertuples") or hasattr(source, "readinto") or hasattr(source, "column_names")
    if is_table or isinstance(source, str | Path | Mapping | HubSplit | InMemorySource):
        return source
    if not isinstance(source, Iterable):
        return source
    items = iter(source)
    first_items = list(islice(items, 1))
    if first_items and isinstance(first_items[0], _TEXT_ROW_TYPES):
        return _iter_rows(chain(first_items, items), build_rows)
    return source if isinstance(source, Sequence) else chain(first_items, items)


def _iter_rows(items: Iterable[Any], build_rows: Callable[[Sequence[str]], list[Row]]) -> Iterator[Row]:
    for row_number, item in enumerate(items, 1):
        texts = list(item) if isinstance(item, tuple | list) else [item]
        if texts and isinstance(texts[-1], tuple | list):  # the choices
            texts = [*texts[:-1], *texts[-1]]
        try:
            rows = build_rows(texts)
        except UserError as error:
            raise UserError(f"The input, row {row_number}: {error} Pass each row as a tuple or a dict.") from error
        if len(rows) != 1:
            raise UserError(f"The input, row {row_number}: expected the texts of one row, got {len(texts)} texts.")
        yield rows[0]
