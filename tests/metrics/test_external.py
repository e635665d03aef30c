from pathlib import Path

import pytest

from finetune import UserError
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.external import ExternalMetrics
from tests.support.targets import FOUR_CLASS_TARGET, REGRESSION_TARGET

BASELINE_PREDICTION = EvalPrediction.from_baseline(FOUR_CLASS_TARGET, [1, 3, 0])


def test_options_are_parsed_and_builtin_keys_are_prefixed(local_metric):
    external_metrics = ExternalMetrics({local_metric: {"times": "2"}})
    assert external_metrics.compute_metrics(BASELINE_PREDICTION) == {"distance": 6, "evaluate_accuracy": 0.5}


def test_integer_metric_rejects_regression_target(local_metric):
    prediction = EvalPrediction.from_baseline(REGRESSION_TARGET, [0.5, 1.5])
    with pytest.raises(UserError, match="requires class labels"):
        ExternalMetrics({local_metric: {}}).compute_metrics(prediction)


def test_config_name_is_passed_to_evaluate_load(local_metric):
    metric_path = Path(local_metric)
    metric_path.write_text(metric_path.read_text().replace('"accuracy": 0.5', "self.config_name: 1"))
    external_metrics = ExternalMetrics({local_metric: {"config_name": "mrpc", "times": "2"}})
    assert external_metrics.compute_metrics(BASELINE_PREDICTION) == {"distance": 6, "mrpc": 1}
