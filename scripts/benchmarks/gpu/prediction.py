"""Time to predict short texts with a loaded model, from strings in memory to predictions in memory."""

from dataclasses import dataclass
from functools import partial

import finetune
from benchmarks import synthetic
from benchmarks.baseline.prediction import PredictionBaseline
from benchmarks.gpu import common, workloads
from benchmarks.measurement import measure_seconds

TEXT_COUNTS = {"cuda": 100_000, "cpu": 40}
BASELINE_BATCH_SIZES = {"cuda": (256, 1024, 4096), "cpu": (8, 32)}
TRAIN_ROW_COUNT = 32
REPEAT_COUNT = 2  # the minimum time is reported


@dataclass
class _PredictionBenchmark(common.BaseBenchmark):
    def write_inputs(self) -> None:
        """Train a two-class run for one step, and generate the texts to predict."""
        model_directory = workloads.save_model("gpt2", self.options.work_directory, self.device)
        recipe_path = synthetic.write_recipe(
            model_directory, "classification", synthetic.SHORT_LENGTHS, TRAIN_ROW_COUNT
        )
        self.run_directory = recipe_path.with_name("run")
        overrides = [f"train.device={self.device}", "train.max_steps=1", "train.lm_weight=0", "train.compile=false"]
        finetune.train(recipe_path, overrides, out=self.run_directory, quiet=True)
        lengths = synthetic.sample_lengths(synthetic.SHORT_LENGTHS, TEXT_COUNTS[self.device])
        rows = synthetic.generate_rows("classification", lengths, synthetic.read_vocab_size(model_directory), seed=2)
        self.texts = [row["text"] for row in rows]

    def measure_prediction(self, predict: partial) -> dict:
        """Time `predict()`, which predicts all the texts."""
        seconds = min(measure_seconds(predict, self.device) for _ in range(REPEAT_COUNT))
        return {"seconds": seconds, "rows_per_second": len(self.texts) / seconds}


@dataclass
class FinetunePrediction(_PredictionBenchmark):
    """`finetune.load(run).predict(rows)`."""

    def warm_up(self) -> None:
        self.write_inputs()
        run = finetune.load(self.run_directory, device=self.device)
        self.predict = partial(run.predict, [{"text": text} for text in self.texts])
        self.predict()

    def run_measurement(self) -> dict:
        result = self.measure_prediction(self.predict)
        if self.options.profile_directory:
            common.write_profile(self.predict, 1, f"{self.workload_name}, {self.implementation}", self.options)
        return result


@dataclass
class BaselinePrediction(_PredictionBenchmark):
    """A length-sorted loop with 16-bit weights, at the fastest of BASELINE_BATCH_SIZES."""

    def warm_up(self) -> None:
        self.write_inputs()
        baseline = PredictionBaseline(self.run_directory, is_tuned=True, device=self.device)
        self.predict = partial(baseline.predict_texts, self.texts)
        for batch_size in BASELINE_BATCH_SIZES[self.device]:
            self.predict(batch_size)

    def run_measurement(self) -> dict:
        results = [
            self.measure_prediction(partial(self.predict, batch_size)) | {"batch_size": batch_size}
            for batch_size in BASELINE_BATCH_SIZES[self.device]
        ]
        return min(results, key=lambda result: result["seconds"])
