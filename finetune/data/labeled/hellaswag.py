"""Preprocess HellaSwag rows as lm-evaluation-harness does. Published scores depend on this formatting."""

import re
from collections.abc import Iterator

from finetune.data.labeled import cells
from finetune.data.readers.table import Row, Table


def preprocess_table(table: Table) -> Table:
    """Return `table` with the columns `query`, `choices` and `gold` derived from HellaSwag's own columns."""

    def preprocess_rows() -> Iterator[tuple[str, Row]]:
        for location, row in table.rows:
            activity, context, ending_prefix = (
                cells.join_columns(row, [name], location, strip=False) for name in ("activity_label", "ctx_a", "ctx_b")
            )
            query = _remove_markup(f"{activity}: {context} {ending_prefix.capitalize()}")
            choices = [_remove_markup(ending) for ending in cells.parse_choices(row, ["endings"], location)]
            yield location, row | {"query": query, "choices": choices, "gold": row.get("label")}

    return Table(table.source_name, [*table.header, "query", "choices", "gold"], preprocess_rows())


def _remove_markup(text: str) -> str:
    """Remove WikiHow tags such as [title] and [step]."""
    sentences = text.strip().split(" [title]")
    return re.sub(r"\[[^]\n]*]", "", ". ".join(sentences)).replace("  ", " ")
