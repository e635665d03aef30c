"""The hooks through which a caller observes training."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.recipe import Recipe

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class TrainingContext:
    """The run that `Callback.on_train_start` receives."""

    run_directory: Path
    recipe: Recipe  # with its defaults resolved
    model: "nn.Module"
    total_steps: int
    completed_steps: int  # positive if the run is resumed


class Callback:
    """Override any of these hooks, which only the main process calls. An exception in one aborts training."""

    def on_train_start(self, context: TrainingContext) -> None:
        """Called before the first step, also when a run is resumed."""

    def on_step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Called after each optimizer step, with its record of log.jsonl."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> bool | None:
        """Called with the validation metrics and `loss`. Return True to stop early, and finish the run."""
        return None

    def on_checkpoint(self, step: int, path: Path) -> None:
        """Called when the checkpoint directory `path`, from which training can resume, is on disk."""

    def on_train_end(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        """Called when the run is finished, with the content of metrics.json."""

    def close(self) -> None:
        """Called last if `on_train_start` has returned, also after an error or an interruption."""
