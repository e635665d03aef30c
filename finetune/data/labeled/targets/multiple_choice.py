"""The target with one correct choice per row."""

__lazy_modules__ = ["scipy.special"]  # reading a recipe and its data does not load SciPy

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from scipy.special import softmax

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets.base import BaseTarget, ExampleLogits
from finetune.errors import UserError, format_names
from finetune.recipe import AnswerFormat

if TYPE_CHECKING:
    from finetune.data.labeled.targets.unions import Target


@dataclass(frozen=True)
class MultipleChoiceTarget(BaseTarget):
    """One choice per row, encoded as its index. The head outputs one logit per choice.

    Attributes:
        answers: The format in which labels and predictions identify a choice.
        majority: The most frequent choice index in the training split.
    """

    answers: AnswerFormat
    majority: int
    kind: Literal["choice"] = "choice"

    @property
    def output_count(self) -> None:
        return None

    @property
    def output_names(self) -> list[str]:
        return ["score"]

    @property
    def prediction_columns(self) -> list[str]:
        return ["prediction", "probabilities"]

    @property
    def description(self) -> str:
        return "one choice per row"

    def encode(self, records: Sequence[Record]) -> list[int]:
        return get_choice_indices(records, self.answers)

    def decode_batch(self, logits: ExampleLogits, records: Sequence[Record]) -> list[dict[str, Any]]:
        predictions = []
        for row_logits, record in zip(logits, records, strict=True):
            logit_array = np.asarray(row_logits, float)
            prediction = _get_choice_labels(record, self.answers)[int(logit_array.argmax())]
            predictions.append({"prediction": prediction, "probabilities": softmax(logit_array).tolist()})
        return predictions

    def decode_label(self, encoded_label: Any, record: Record) -> Any:
        one_hot_logits = np.eye(len(record.inputs["choices"]), dtype=np.float32)[encoded_label]
        return self.decode_batch([one_hot_logits], [record])[0]["prediction"]

    def format_label(self, encoded_label: int) -> str:
        return f"choice {encoded_label + 1}"

    def count_labels(self, records: Sequence[Record]) -> Counter[str]:
        return Counter(record.label for record in records)

    def get_data_config_updates(self) -> dict[str, str]:
        return {"answers": self.answers}

    def can_reuse_head(self, previous_target: "Target", is_same_task: bool) -> bool:
        return previous_target.kind == self.kind

    def require_single_label(self) -> Self:
        return self

    def get_fewshot_strata(self, records: Sequence[Record]) -> Sequence[int]:
        """Return a distinct stratum for each record, because a choice index is not a class to balance."""
        return range(len(records))

    def resolve_verbalizers(self, overrides: Mapping[str, str]) -> dict[str, str]:
        """Return no verbalizers, since a prompt scores each row's choices. Raise `UserError` for any `overrides`."""
        if overrides:
            raise UserError("prompt.words applies to classes, but multiple choice scores its choices. Remove the key.")
        return {}


def get_choice_indices(records: Sequence[Record], answer_format: AnswerFormat) -> list[int]:
    """Convert multiple-choice labels to indices.

    Args:
        records: Records with a `choices` input.
        answer_format: The format in which a label identifies a choice.

    Returns:
        The zero-based index of each record's correct choice.

    Raises:
        UserError: If a label identifies none of its record's choices.
    """
    indices = []
    for record in records:
        choice_labels = [str(choice_label) for choice_label in _get_choice_labels(record, answer_format)]
        label = record.label.upper() if answer_format == "letter" else record.label
        if label not in choice_labels:
            raise UserError(
                f"{record.location}: the answer {format_names([record.label])} is not one of "
                f"{format_names(choice_labels)}."
            )
        indices.append(choice_labels.index(label))
    return indices


def _get_choice_labels(record: Record, answer_format: AnswerFormat) -> Sequence[int | str]:
    """Return the label that identifies each choice. The letters after Z are AA, BB and so on."""
    choices = record.inputs["choices"]
    labels_by_format: dict[str, Sequence[int | str]] = {
        "from_0": range(len(choices)),
        "from_1": range(1, len(choices) + 1),
        "letter": [ascii_uppercase[index % 26] * (index // 26 + 1) for index in range(len(choices))],
        "text": choices,
    }
    return labels_by_format[answer_format]
