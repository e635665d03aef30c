"""Wall time of a whole training command on data of RTE's size, from process start to exit."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import synthetic
from benchmarks.gpu import common, workloads
from benchmarks.measurement import measure_seconds

TRAINER_SCRIPT = Path(__file__).parents[1] / "baseline" / "trainer_script.py"
ROW_COUNTS = {"cuda": (2490, 277), "cpu": (8, 4)}  # device → training and validation rows
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FINETUNE_CACHE")
ERROR_TAIL_LENGTH = 4000


def _run_command(arguments: list[object], environment: dict[str, str] | None = None) -> None:
    """Run Python with `arguments`. Raise RuntimeError with the end of its output if it fails."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} exited with code {process.returncode}:\n{process.stdout[-ERROR_TAIL_LENGTH:]}")


@dataclass
class _CommandBenchmark(common.BaseBenchmark):
    def write_inputs(self) -> None:
        """Write the model, the data files and the recipe."""
        self.model_directory = workloads.save_model("gpt2", self.options.work_directory, self.device)
        row_counts = ROW_COUNTS[self.device]
        self.recipe_path = synthetic.write_recipe(
            self.model_directory, "entailment", synthetic.RTE_LENGTHS, *row_counts
        )
        self.output_directory = self.recipe_path.with_name("run")

    def time_command(self, arguments: list[object], environment: dict[str, str] | None = None) -> float:
        """Return the wall time of a command that writes `output_directory`, and delete that directory."""
        seconds = measure_seconds(lambda: _run_command(arguments, environment))
        shutil.rmtree(self.output_directory)
        return seconds


@dataclass
class FinetuneCommand(_CommandBenchmark):
    """`finetune train`, first with empty kernel caches (`cold_seconds`) and then with the caches that it filled."""

    compile_mode: str

    def warm_up(self) -> None:
        self.write_inputs()
        _run_command(["-c", "import finetune; finetune.Run"])  # reads the libraries into the page cache

    def run_measurement(self) -> dict:
        overrides = [f"train.device={self.device}", f"train.compile={self.compile_mode}", *self.options.overrides]
        arguments = ["-m", "finetune", "train", self.recipe_path, *overrides, "--out", self.output_directory]
        with tempfile.TemporaryDirectory(dir=self.options.work_directory) as cache_directory:
            environment = os.environ | {name: str(Path(cache_directory, name)) for name in CACHE_VARIABLES}
            cold_seconds = self.time_command(arguments, environment)
            return {"seconds": self.time_command(arguments, environment), "cold_seconds": cold_seconds}


@dataclass
class BaselineCommand(_CommandBenchmark):
    """The same job as a transformers Trainer script, which compiles no kernels."""

    def warm_up(self) -> None:
        self.write_inputs()
        _run_command([TRAINER_SCRIPT, "--help"])  # reads the libraries into the page cache

    def run_measurement(self) -> dict:
        arguments = [TRAINER_SCRIPT, self.model_directory, self.recipe_path.parent, self.output_directory]
        return {"seconds": self.time_command(arguments)}
