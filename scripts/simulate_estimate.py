"""Measure the bias and the interval coverage of `estimate` by training a tiny random GPT-2 on simulated labels.

    python scripts/simulate_estimate.py

Exits with status 1 if the estimate on random labels is biased, or if its 95% interval covers too few runs.
"""

import argparse
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import torch

import finetune

MODEL_DIRECTORY = Path(__file__).parents[1] / "tests" / "stored" / "version_2" / "base"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "home"]
ROW_COUNT, TEST_ROW_COUNT = 300, 2000
MAX_BIAS, MIN_COVERAGE = 0.025, 0.9


@dataclass(frozen=True)
class Trial:
    """The accuracies of one run."""

    validation: float
    estimate: float
    interval: tuple[float, float]
    test: float


def generate_rows(generator: random.Random, row_count: int, flip_probability: float) -> list[dict[str, str]]:
    """Return rows whose label is determined by the last word, and is flipped with `flip_probability`."""
    rows = []
    for _ in range(row_count):
        is_positive = generator.random() < 0.5
        words = [*generator.choices(WORDS, k=generator.randint(4, 8)), "good" if is_positive else "bad"]
        is_flipped = generator.random() < flip_probability
        rows.append({"text": " ".join(words), "label": "yes" if is_positive != is_flipped else "no"})
    return rows


def run_trial(seed: int, flip_probability: float, model: Path) -> Trial:
    """Train on a new dataset, with a 10% validation split, and score the selected weights on test rows."""
    generator = random.Random(seed)
    recipe = {
        "model": str(model),
        "task": "classification",
        "data": {"train": generate_rows(generator, ROW_COUNT, flip_probability)},
        "train": {"epochs": 8, "patience": 3, "lr": 0.01, "lm_weight": 0, "seed": seed, "device": "cpu"},
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        run = finetune.train(recipe, ["train.precision=fp32"], out=Path(temporary_directory, "run"), quiet=True)
        test_rows = generate_rows(generator, TEST_ROW_COUNT, flip_probability)
        results = run.read_results()
        return Trial(
            validation=results["validation"].metrics["accuracy"],
            estimate=results["estimate"].metrics["accuracy"],
            interval=results["estimate"].intervals["accuracy"],
            test=fmean(row["prediction"] == row["label"] for row in run.predict(test_rows)),
        )


def compute_coverage(trials: list[Trial]) -> float:
    return fmean(trial.interval[0] <= trial.test <= trial.interval[1] for trial in trials)


def print_summary(title: str, trials: list[Trial]) -> None:
    print(f"{title}, {len(trials)} runs (mean ± standard error)")
    for name in ("validation", "estimate", "test"):
        values = [getattr(trial, name) for trial in trials]
        print(f"  {name}: {fmean(values):.1%} ± {stdev(values) / len(values) ** 0.5:.1%}")
    width = fmean(trial.interval[1] - trial.interval[0] for trial in trials)
    print(f"  interval: mean width {width:.1%}, covers test in {compute_coverage(trials):.1%} of runs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default=MODEL_DIRECTORY)
    parser.add_argument("--random-runs", type=int, default=60)
    parser.add_argument("--learnable-runs", type=int, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    random_trials = [run_trial(seed, 0.5, arguments.model) for seed in range(arguments.random_runs)]
    print_summary("Random labels", random_trials)
    learnable_trials = [run_trial(1000 + seed, 0.2, arguments.model) for seed in range(arguments.learnable_runs)]
    print_summary("Learnable labels, 20% flipped", learnable_trials)
    bias = fmean(trial.estimate for trial in random_trials) - 0.5
    raise SystemExit(int(abs(bias) > MAX_BIAS or compute_coverage(learnable_trials) < MIN_COVERAGE))


if __name__ == "__main__":
    main()
