import tracemalloc
from array import array

import numpy as np
import pytest
from scipy import special
from sklearn.metrics import confusion_matrix, precision_recall_curve, precision_recall_fscore_support

from finetune.data.labeled.targets import ClassificationTarget
from finetune.metrics.calibration import fit_temperature
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from tests.support.targets import CHOICE_TARGET, FOUR_CLASS_TARGET, FOUR_LABEL_TARGET, REGRESSION_TARGET


def evaluate_logits(target, labels, logits):
    locations = [f"row {index}" for index in range(len(labels))]
    return EvaluationResult.from_logits(target, labels, logits, locations, ExternalMetrics({}))


def test_label_metrics_and_confusion_matrix_match_sklearn():
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(4, size=60), generator.normal(size=(60, 4))
    predictions = logits.argmax(1)
    result = evaluate_logits(FOUR_CLASS_TARGET, labels, logits)

    actual = np.array([(label.precision, label.recall, label.f1, label.rows) for label in result.labels]).T
    assert actual == pytest.approx(np.array(precision_recall_fscore_support(labels, predictions, average=None)))
    cells = np.ndenumerate(confusion_matrix(labels, predictions))
    assert result.confusion == [(*indices, count) for indices, count in cells if count]


def test_errors_are_sorted_by_confidence():
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(4, size=60), generator.normal(size=(60, 4))
    error_indices = np.flatnonzero(labels != logits.argmax(1))
    expected = sorted(error_indices, key=lambda index: -special.softmax(logits[index]).max())[:25]
    assert [error.row for error in evaluate_logits(FOUR_CLASS_TARGET, labels, logits).mistakes] == expected


@pytest.mark.parametrize(
    "target, labels, logits, expected",
    [
        (FOUR_CLASS_TARGET, [0], np.log([[0.1, 0.1, 0.7, 0.1]]), ("a", "c", 0.7)),
        (FOUR_LABEL_TARGET, [(1, 0, 1, 0)], special.logit([[0.4, 0.01, 0.2, 0.3]]), ("a, c", "(none)", 0.8)),
        (CHOICE_TARGET, [1], np.log([[0.6, 0.4]]), ("choice 2", "choice 1", 0.6)),
        (REGRESSION_TARGET, [1.0], [[-0.25]], ("12", "9.5", None)),
    ],
    ids=["class", "multi_label", "choice", "score"],
)
def test_error_has_label_prediction_and_confidence(target, labels, logits, expected):
    (error,) = evaluate_logits(target, labels, logits).mistakes
    assert (error.gold, error.predicted, error.confidence) == pytest.approx(expected)


def test_peak_memory_with_ten_thousand_classes_is_below_three_copies_of_logits():
    row_count, class_count = 300, 10_000
    target = ClassificationTarget(list(map(str, range(class_count))), {}, positive=None, majority=0)
    logit_array = np.random.default_rng(0).standard_normal((row_count, class_count), np.float32)
    logits, labels = [array("f", row.tobytes()) for row in logit_array], list(range(row_count))
    fit_temperature(target, labels[:2], logits[:2])  # excludes the lazy import of SciPy from the measurement
    tracemalloc.start()
    try:
        fit_temperature(target, labels, logits)
        evaluate_logits(target, labels, logits)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * logit_array.nbytes


def test_curves_match_sklearn_and_sorted_rows():
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(4, size=80), generator.normal(size=(80, 4))
    probabilities, result = special.softmax(logits, 1), evaluate_logits(FOUR_CLASS_TARGET, labels, logits)

    precisions, recalls, _ = precision_recall_curve(labels == 1, probabilities[:, 1])
    expected = [(recall, precisions[recalls == recall].max()) for recall in np.unique(recalls)[1:]]
    assert result.curve_label == "b"
    assert np.array(result.precision_recall) == pytest.approx(np.array(expected))

    is_correct = (labels == logits.argmax(1))[np.argsort(-probabilities.max(1))]
    expected = [(count / 80, is_correct[:count].mean()) for count in range(1, 81)]
    assert np.array(result.coverage) == pytest.approx(np.array(expected))


def test_calibration_bins_have_equal_row_counts():
    generator = np.random.default_rng(0)
    labels, logits = generator.integers(4, size=200), 8 * generator.normal(size=(200, 4))
    bins = evaluate_logits(FOUR_CLASS_TARGET, labels, logits).bands
    confidence = special.softmax(logits, 1).max(1)
    indices = np.argsort(confidence).reshape(10, 20)
    expected = np.stack([[20] * 10, confidence[indices].mean(1), (labels == logits.argmax(1))[indices].mean(1)], 1)
    actual = [(calibration_bin.rows, calibration_bin.confidence, calibration_bin.accuracy) for calibration_bin in bins]
    assert np.array(actual) == pytest.approx(expected)
