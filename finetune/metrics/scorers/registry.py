"""The mapping from a target's `kind` to its scorer."""

from finetune.data.labeled.targets import Target
from finetune.metrics.scorers.base import Scorer
from finetune.metrics.scorers.multi_label import MultiLabelScorer
from finetune.metrics.scorers.regression import RegressionScorer
from finetune.metrics.scorers.single_label import ClassificationScorer, MultipleChoiceScorer

SCORERS: dict[str, type[Scorer]] = {
    "class": ClassificationScorer,
    "choice": MultipleChoiceScorer,
    "multi_label": MultiLabelScorer,
    "score": RegressionScorer,
}


def get_scorer(target: Target) -> Scorer:
    """Return the scorer of `target`."""
    return SCORERS[target.kind](target)
