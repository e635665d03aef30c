"""Reads and writes decision.json, which is in the directory of the weights that it applies to."""

from pathlib import Path

from pydantic import ValidationError

from finetune.errors import UserError
from finetune.metrics.decision_rule import DecisionRule
from finetune.runs.atomic_io import wrap_write_errors, write_json
from finetune.runs.folder import DECISION_FILE, read_json


def read_decision_rule(weights_directory: Path) -> DecisionRule:
    """Return the rule of `weights_directory`, or an empty one if it has none. Raise `UserError` if it is corrupt."""
    path = weights_directory / DECISION_FILE
    try:
        return DecisionRule.model_validate(read_json(path)) if path.exists() else DecisionRule()
    except ValidationError as error:
        raise UserError(f"{path} is corrupt: {error}") from error


def write_decision_rule(weights_directory: Path, rule: DecisionRule) -> None:
    """Atomically store `rule`, or remove the file if `rule` is empty. Raise `UserError` if that fails."""
    path = weights_directory / DECISION_FILE
    if rule != DecisionRule():
        write_json(path, rule.model_dump(mode="json"))
        return
    with wrap_write_errors(path):
        path.unlink(missing_ok=True)
