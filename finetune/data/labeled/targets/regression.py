"""The target with one real-valued score per row, and the parsing of scores."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets.base import BaseTarget, ExampleLogits
from finetune.errors import UserError, format_names

MAX_SCORE = 1e30  # larger values overflow in the variance and in float32
MAX_GLUE_SCORE = 5  # STS-B scores are in [0, 5]

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TOTAL_ROW_TEXTS = {"total", "sum", ""}


@dataclass(frozen=True)
class RegressionTarget(BaseTarget):
    """One score per row, encoded as its z-score so that the learning rate does not depend on the unit.

    Attributes:
        mean: The mean of the training scores.
        deviation: Their standard deviation.
    """

    mean: float
    deviation: float
    kind: Literal["score"] = "score"
    has_ambiguous_integer_labels: ClassVar[bool] = True

    @property
    def output_count(self) -> int:
        return 1

    @property
    def output_names(self) -> list[str]:
        return [f"score minus {self.mean:.6g}"]

    @property
    def output_scale(self) -> float:
        return self.deviation

    @property
    def prediction_columns(self) -> list[str]:
        return ["prediction"]

    @property
    def description(self) -> str:
        return "a real-valued score"

    def encode(self, records: Sequence[Record]) -> list[float]:
        return [(score - self.mean) / self.deviation for score in parse_scores(records)]

    def decode_batch(self, logits: ExampleLogits, records: Sequence[Record]) -> list[dict[str, Any]]:
        scores = self.unstandardize(np.asarray(logits, float)[:, 0])
        return [{"prediction": score} for score in scores.tolist()]

    def unstandardize(self, z_scores: Any) -> Any:
        """Convert a z-score, or an array of them, to the unit of the labels."""
        return z_scores * self.deviation + self.mean

    def decode_label(self, encoded_label: Any, record: Record) -> Any:
        return parse_number(record.label)

    def format_label(self, encoded_label: float) -> str:
        return f"{self.unstandardize(encoded_label):.3g}"

    def count_labels(self, records: Sequence[Record]) -> Counter[str]:
        return Counter()

    def validate_split(self, split_name: str, records: Sequence[Record]) -> None:
        if len(records) > 1 and len(set(self.encode(records))) == 1:
            raise UserError(
                f"data.{split_name}: every row has the score {records[0].label}, which suggests "
                "placeholder labels. Use a labeled split."
            )

    def create_glue_formatter(self) -> Callable[[float], str]:
        return lambda score: f"{min(max(score, 0), MAX_GLUE_SCORE):.3f}"


def parse_number(label: str) -> float | None:
    """Return the finite number in `label`, which may have a decimal comma, or None if it contains anything else."""
    if not _NUMBER_PATTERN.fullmatch(label):
        return None
    value = float(label.replace(",", "."))
    return value if math.isfinite(value) else None


def parse_scores(records: Sequence[Record]) -> list[float]:
    """Parse the labels of a split as scores.

    Args:
        records: At least one record.

    Returns:
        The score of each record, in the unit of the labels.

    Raises:
        UserError: If a label is not a number or exceeds `MAX_SCORE`, if every comma could be a thousands separator,
            or if the last row is the total of the others.
    """
    comma_records = [record for record in records if "," in record.label]
    if comma_records and all(_THOUSANDS_PATTERN.fullmatch(record.label) for record in comma_records):
        raise UserError(
            f"{comma_records[0].location}: the comma in '{comma_records[0].label}' could mark decimals or thousands. "
            "Write scores with a decimal point and no thousands separator."
        )
    scores = [_parse_score(record) for record in records]
    last_row_texts = {str(text).casefold().rstrip(":") for text in records[-1].inputs.values()}
    if last_row_texts <= _TOTAL_ROW_TEXTS and len(scores) > 2 and math.isclose(scores[-1], sum(scores[:-1])):
        raise UserError(f"{records[-1].location}: this row is the total of the scores above it. Remove it.")
    return scores


def _parse_score(record: Record) -> float:
    score = parse_number(record.label)
    if score is None:
        raise UserError(
            f"{record.location}: the score {format_names([record.label])} is not a number. "
            "If the labels are not scores, set data.target to class or multi_label."
        )
    if abs(score) > MAX_SCORE:
        raise UserError(f"{record.location}: the score {record.label} exceeds {MAX_SCORE:g}. Rescale the scores.")
    return score
