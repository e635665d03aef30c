"""The data and the pixel geometry of the report's charts. page.html renders them as SVG."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Any, NamedTuple, Self

from finetune.metrics.evaluation import EvaluationResult
from finetune.runs.folder import EvaluationRecord

PLOT_WIDTH = 340  # pixels, without the tick labels
PLOT_HEIGHT = 190
MAX_TICK_INTERVALS = 5  # across the range of the values
MAX_CURVE_POINTS = 120
MIN_CALIBRATION_BIN_ROWS = 5
MAX_CONFUSED_PAIRS = 10

MAX_MATRIX_CLASSES = 120
MATRIX_SIZE = 560  # pixels, unless the cell size reaches a bound
MIN_CELL_SIZE = 13
MAX_CELL_SIZE = 44
MAX_CLASS_NAME_LENGTH = 36
CHARACTER_WIDTH = 6
CLASS_NAME_PADDING = 14

Points = Sequence[tuple[float, float]]
StepLog = Sequence[Mapping[str, Any]]  # the records of log.jsonl


@dataclass(frozen=True)
class Axis:
    """A linear or logarithmic axis that spans `length` pixels from its first tick to its last."""

    ticks: list[float]
    length: int
    is_logarithmic: bool = False

    @classmethod
    def from_values(cls, values: Sequence[float], length: int, is_logarithmic: bool = False) -> Self:
        """Return an axis of `length` pixels whose ticks are round numbers that cover `values`."""
        minimum, maximum = min(values), max(values)
        if is_logarithmic and maximum > 2 * minimum:
            return cls(_compute_logarithmic_ticks(minimum, maximum), length, is_logarithmic)
        return cls(_compute_linear_ticks(minimum, maximum), length, is_logarithmic)

    def to_pixel(self, value: float) -> float:
        """Return the offset of `value` from the first tick, in pixels."""
        start, end = self.ticks[0], self.ticks[-1]
        if self.is_logarithmic:
            start, end, value = math.log(start), math.log(end), math.log(value)
        return round(self.length * (value - start) / (end - start), 1)


def _compute_logarithmic_ticks(minimum: float, maximum: float) -> list[float]:
    exponents = range(math.floor(math.log10(minimum)), math.ceil(math.log10(maximum)) + 1)
    mantissas = (1, 2, 5) if len(exponents) < 4 else (1,)
    ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
    first_index = max(bisect_right(ticks, minimum) - 1, 0)
    last_index = bisect_left(ticks, maximum)
    return ticks[first_index : last_index + 1]


def _compute_linear_ticks(minimum: float, maximum: float) -> list[float]:
    value_range = (maximum - minimum) or abs(maximum) or 1
    min_step = value_range / MAX_TICK_INTERVALS
    magnitude = 10 ** math.floor(math.log10(min_step))
    candidate_steps = [mantissa * magnitude for mantissa in (1, 2, 5, 10)]
    step = next(candidate for candidate in candidate_steps if candidate >= min_step * 0.999)  # rounding tolerance
    first_index = math.floor(minimum / step)
    last_index = max(first_index + 1, math.ceil(maximum / step))
    return [index * step for index in range(first_index, last_index + 1)]


@dataclass(frozen=True)
class Plot:
    """One or more series of points, in data coordinates, with their axes."""

    x_axis: Axis
    y_axis: Axis
    series: Sequence[Points]

    def to_pixels(self, points: Points) -> Points:
        """Convert `points` to SVG coordinates, whose origin is the top left corner."""
        return [(self.x_axis.to_pixel(x), round(PLOT_HEIGHT - self.y_axis.to_pixel(y), 1)) for x, y in points]


def build_plot(series: Sequence[Points], reference_line: Points = (), is_logarithmic: bool = False) -> Plot:
    """Return a plot of `series` whose axes also cover `reference_line`. `is_logarithmic` applies to both axes."""
    all_points = [point for points in (*series, reference_line) for point in points]
    x_axis = Axis.from_values([x for x, _ in all_points], PLOT_WIDTH, is_logarithmic)
    y_axis = Axis.from_values([y for _, y in all_points], PLOT_HEIGHT, is_logarithmic)
    return Plot(x_axis, y_axis, series)


def build_proportion_plot(points: Points) -> Plot:
    """Return a plot of `points` whose x axis spans [0, 1] and whose y axis covers at least [0.9, 1]."""
    return build_plot([points], [(0, 0.9), (1, 1)])


def compute_curve_points(step_log: StepLog, key: str) -> Points:
    """Return (step, value) for the logged `key`, averaged over windows to give at most `MAX_CURVE_POINTS`."""
    records = [record for record in step_log if record[key] is not None]
    window_size = max(1, math.ceil(len(records) / MAX_CURVE_POINTS))
    return [(window[-1]["step"], fmean(record[key] for record in window)) for window in batched(records, window_size)]


def get_score_points(evaluations: Sequence[EvaluationRecord]) -> Points:
    """Return (step, validation score) for each of the `evaluations`."""
    return [(evaluation.step, evaluation.score) for evaluation in evaluations]


def get_validation_loss_points(evaluations: Sequence[EvaluationRecord]) -> Points:
    """Return (step, validation loss) for each of the `evaluations` that has one."""
    return [(evaluation.step, evaluation.loss) for evaluation in evaluations if evaluation.loss is not None]


def get_reliability_points(result: EvaluationResult) -> Points:
    """Return (confidence, accuracy) for the bins with `MIN_CALIBRATION_BIN_ROWS` rows, or else for the largest bins."""
    bins = result.bands
    min_row_count = min(MIN_CALIBRATION_BIN_ROWS, max(calibration_bin.rows for calibration_bin in bins))
    return [
        (calibration_bin.confidence, calibration_bin.accuracy)
        for calibration_bin in bins
        if calibration_bin.rows >= min_row_count
    ]


class MatrixCell(NamedTuple):
    """A nonzero cell of a confusion matrix."""

    row_index: int
    column_index: int
    example_count: int
    fraction: float  # of the examples of the true class


@dataclass(frozen=True)
class ConfusionMatrix:
    """A confusion matrix with its layout. `cell_size` and `margin`, which contains the class names, are in pixels."""

    class_names: list[str]
    cells: list[MatrixCell]
    cell_size: int
    margin: int


def build_confusion_matrix(result: EvaluationResult) -> ConfusionMatrix:
    """Return the confusion matrix of `result`, for the `MAX_MATRIX_CLASSES` classes with the most false negatives."""
    labels = result.labels
    false_negative_counts = [label.rows * (1 - label.recall) for label in labels]
    ranked_classes = sorted(range(len(labels)), key=false_negative_counts.__getitem__, reverse=True)
    displayed_classes = sorted(ranked_classes[:MAX_MATRIX_CLASSES])
    matrix_indices = {class_index: matrix_index for matrix_index, class_index in enumerate(displayed_classes)}
    cells = [
        MatrixCell(matrix_indices[label], matrix_indices[prediction], count, count / labels[label].rows)
        for label, prediction, count in result.confusion
        if label in matrix_indices and prediction in matrix_indices
    ]
    class_names = [labels[class_index].name for class_index in displayed_classes]
    cell_size = max(MIN_CELL_SIZE, min(MAX_CELL_SIZE, MATRIX_SIZE // len(class_names)))
    name_length = min(MAX_CLASS_NAME_LENGTH, max(map(len, class_names)))
    return ConfusionMatrix(class_names, cells, cell_size, CLASS_NAME_PADDING + CHARACTER_WIDTH * name_length)


def get_confused_pairs(result: EvaluationResult) -> list[tuple[str, str, int]]:
    """Return (true class, predicted class, row count) for the largest off-diagonal cells, in descending order."""
    pairs = [
        (result.labels[label].name, result.labels[prediction].name, count)
        for label, prediction, count in result.confusion
        if label != prediction
    ]
    return sorted(pairs, key=lambda pair: pair[2], reverse=True)[:MAX_CONFUSED_PAIRS]
