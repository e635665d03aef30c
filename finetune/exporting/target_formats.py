"""The transformers representation of each target kind."""

from typing import NamedTuple

from finetune.data.labeled.targets import Target


class TargetFormat(NamedTuple):
    """The export of one target kind.

    Attributes:
        problem_type: The value of that key in config.json.
        result_template: The model card's expression for the result, from `logits`. It is formatted with `target`.
        decision_code: The model card's statements that set `prediction` from `probabilities` and `thresholds`.
        supports_pipeline: Whether the text-classification pipeline decodes the logits as `predict` does. It neither
            normalizes across choices nor adds the mean of a score.
    """

    problem_type: str
    result_template: str
    supports_pipeline: bool
    decision_code: str = ""


TARGET_FORMATS = {  # by the target's `kind`
    "class": TargetFormat(
        problem_type="single_label_classification",
        result_template="{{model.config.id2label[i]: p for i, p in enumerate(logits.sum(0).softmax(0).tolist())}}",
        decision_code=(
            "candidates = [label for label in thresholds if probabilities[label] >= thresholds[label]]\n"
            "prediction = max(candidates or [label for label in probabilities if label not in thresholds], "
            "key=probabilities.get)"
        ),
        supports_pipeline=True,
    ),
    "multi_label": TargetFormat(
        problem_type="multi_label_classification",
        result_template="{{model.config.id2label[i]: p for i, p in enumerate(logits.sum(0).sigmoid().tolist())}}",
        decision_code=(
            "prediction = [label for label in probabilities if probabilities[label] >= thresholds.get(label, 0.5)]"
        ),
        supports_pipeline=True,
    ),
    "score": TargetFormat(
        problem_type="regression",
        result_template="logits.sum().item() + {target.mean!r}",
        supports_pipeline=False,
    ),
    "choice": TargetFormat(
        problem_type="regression",
        result_template="logits[:, 0].softmax(0).tolist()  # a probability per choice",
        decision_code="prediction = max(probabilities, key=probabilities.get)  # the index of the choice",
        supports_pipeline=False,
    ),
}


def get_target_format(target: Target) -> TargetFormat:
    """Return the export format of `target`."""
    return TARGET_FORMATS[target.kind]
