"""The base class of the targets that have a fixed list of label names."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from finetune.data.labeled.targets.base import BaseTarget
from finetune.errors import UserError, format_names, format_suggestion

if TYPE_CHECKING:
    from finetune.data.labeled.targets.unions import Target

MAX_LISTED_LABELS = 100  # in an error message


@dataclass(frozen=True)
class NamedLabelTarget(BaseTarget):
    """A target with one output per label name.

    Attributes:
        names: The label names, in the order of the outputs.
        renames: Raw label in the data → its name (`data.label_names`).
        thresholds: Label name → the minimum probability at which it is predicted. They depend on the weights, so
            run.json does not store them.
    """

    names: list[str]
    renames: dict[str, str]
    thresholds: Annotated[dict[str, float], Field(exclude=True)] = field(default_factory=dict, kw_only=True)

    @property
    def output_count(self) -> int:
        return len(self.names)

    @property
    def output_names(self) -> list[str]:
        return self.names

    @property
    def prediction_columns(self) -> list[str]:
        return ["prediction", *(f"p({name})" for name in self.names)]

    def can_reuse_head(self, previous_target: "Target", is_same_task: bool) -> bool:
        return is_same_task and previous_target.kind == self.kind and previous_target.output_names == self.names

    def with_thresholds(self, thresholds: Mapping[str, float]) -> Self:
        thresholds_by_name = {
            self.names[self.get_label_index(label, "thresholds")]: threshold for label, threshold in thresholds.items()
        }
        return replace(self, thresholds=thresholds_by_name)

    def get_label_index(self, label: str, location: str) -> int:
        """Look up the output index of a label.

        Args:
            label: A name, or a raw label in `renames`, in any Unicode normal form.
            location: The row or the recipe key that contains `label`, for the error message.

        Returns:
            The index in `names`.

        Raises:
            UserError: If `label` is unknown.
        """
        if label in self._label_indices:
            return self._label_indices[label]
        for known_label, index in self._label_indices.items():
            if normalize_unicode(known_label) == normalize_unicode(label):
                return index
        raise UserError(
            f"{location}: the label {format_names([label])} is not in the training data."
            f"{format_suggestion(label, self.names)} The known labels are "
            f"{format_names(self.names, max_count=MAX_LISTED_LABELS)}."
        )

    @cached_property
    def _label_indices(self) -> dict[str, int]:
        name_indices = {name: index for index, name in enumerate(self.names)}
        raw_indices = {
            raw_label: name_indices[name] for raw_label, name in self.renames.items() if name in name_indices
        }
        return name_indices | raw_indices

    def _resolve_explicit_weights(self, label_weights: Mapping[str, float]) -> list[float]:
        """Return one weight per output: 1 for each label that `label_weights` omits."""
        weights = [1.0] * self.output_count
        for label, weight in label_weights.items():
            weights[self.get_label_index(label, "train.class_weights")] = weight
        return weights


def normalize_unicode(label: str) -> str:
    """Return `label` in NFC, so that precomposed and combining accents compare equal."""
    return unicodedata.normalize("NFC", label)
