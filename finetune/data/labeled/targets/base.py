"""The interface of a target, with the defaults that most target types share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from finetune.data.labeled.records import Record
from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.data.labeled.targets.classification import ClassificationTarget
    from finetune.data.labeled.targets.unions import SingleLabelTarget, Target

EncodedLabels = Sequence[float] | Sequence[tuple[float, ...]]  # per row: an index, a score or a multi-hot vector
ExampleLogits = np.ndarray | list[np.ndarray]  # per row a vector: a matrix, unless their lengths may differ
ClassWeightSetting = str | Mapping[str, float]  # `train.class_weights`: "balanced", or label → weight


class BaseTarget(ABC):
    """The type of a task's labels. Each subclass is a frozen dataclass whose fields are stored in run.json."""

    kind: str  # the key of the per-kind tables in higher layers
    has_ambiguous_integer_labels: ClassVar[bool] = False  # whether integer labels could be classes or scores

    @property
    @abstractmethod
    def output_count(self) -> int | None:
        """The number of logits per row, or None if it depends on the row."""

    @property
    @abstractmethod
    def output_names(self) -> list[str]:
        """The name of each output of the head."""

    @property
    def output_scale(self) -> float:
        """The factor that converts the head's outputs to the unit of the labels."""
        return 1.0

    @property
    @abstractmethod
    def prediction_columns(self) -> list[str]:
        """The columns that contain the result of `decode_batch` in a CSV or TSV file."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A phrase for log messages, such as "3 classes"."""

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> EncodedLabels:
        """Return the label of each record in the loss function's format. Raise `UserError` if one is invalid."""

    @abstractmethod
    def decode_batch(self, logits: ExampleLogits, records: Sequence[Record]) -> list[dict[str, Any]]:
        """Return the `prediction`, and any `probabilities`, for each of `records` from its row of `logits`."""

    @abstractmethod
    def format_label(self, encoded_label: Any) -> str:
        """Return the display text of one encoded label."""

    def decode_label(self, encoded_label: Any, record: Record) -> Any:
        """Return the label of `record` in the form of a `prediction`, so that a correct prediction equals it."""
        return self.format_label(encoded_label)

    @abstractmethod
    def count_labels(self, records: Sequence[Record]) -> Counter[str]:
        """Return the number of `records` that have each label. The result is empty for continuous labels."""

    def get_strata(self, records: Sequence[Record]) -> Sequence[Any]:
        """Return one number per record, by which a holdout split is stratified."""
        return self.encode(records)

    def get_data_config_updates(self) -> dict[str, str]:
        """Return the values of the `data` section that record this target in the resolved recipe."""
        return {"target": self.kind}

    def validate_split(self, split_name: str, records: Sequence[Record]) -> None:
        """Raise `UserError` if the labels of `data.<split_name>` are individually valid, but invalid as a split."""
        return None

    def compute_class_weights(self, setting: ClassWeightSetting, records: Sequence[Record]) -> list[float]:
        """Compute the loss weight of each output.

        Args:
            setting: The value of `train.class_weights`.
            records: The training records.

        Returns:
            One weight per class, or for a multi-label target each label's `pos_weight`.

        Raises:
            UserError: If the target has no named labels, or `setting` names an unknown label.
        """
        raise UserError(f"train.class_weights needs classes, but the target is '{self.kind}'. Remove the key.")

    def can_reuse_head(self, previous_target: "Target", is_same_task: bool) -> bool:
        """Return whether the outputs of a head trained for `previous_target` have the same meaning for this target."""
        return False

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the probability of each named label: [row_count, label_count]. Raise `UserError` if there are none."""
        raise UserError(f"The target '{self.kind}' has no named labels.")

    def with_thresholds(self, thresholds: Mapping[str, float]) -> Self:
        """Return a copy that predicts each label in `thresholds` at that probability, or raise `UserError`."""
        if thresholds:
            raise UserError(f"Thresholds need named labels, but the target is '{self.kind}'.")
        return self

    def resolve_threshold_labels(self, label: str | None) -> list[int]:
        """Return the index of `label`, or of the default labels for a threshold. Raise `UserError` if invalid."""
        raise UserError(f"min_precision and min_recall need named labels, but the target is '{self.kind}'.")

    def create_glue_formatter(self) -> Callable[[Any], str]:
        """Return the function that formats a `prediction` for a GLUE submission, or raise `UserError` if none can."""
        raise UserError(
            f"The glue format supports one class or one score per row, but the target is '{self.kind}'. "
            "Use jsonl, csv or tsv."
        )

    def require_single_label(self) -> "SingleLabelTarget":
        """Return this target if each row has one class or one choice, as prompting needs. Else raise `UserError`."""
        raise UserError(f"Prompting predicts one class or one choice, but the target is '{self.kind}'.")

    def as_binary_classification(self) -> "ClassificationTarget | None":
        """Return this target if it has exactly two classes, and otherwise None."""
        return None
