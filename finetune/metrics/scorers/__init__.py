"""The array computations of the metrics, with one scorer class per target kind."""

from finetune.metrics.scorers.registry import get_scorer

__all__ = ["get_scorer"]
