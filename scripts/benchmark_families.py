"""Compares one training step with tuned transformers, at the true width and vocabulary of each family's smallest model.

    python scripts/benchmark_families.py [FAMILY ...]

Each model has two random layers, and is loaded from shards. Linux only.
"""

import argparse
import ctypes
import gc
import resource
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from benchmarks import synthetic
from benchmarks.baseline.training import TrainingBaseline
from benchmarks.cpu.measurement import read_peak_gb
from benchmarks.measurement import run_in_subprocess

from finetune.jobs.finetuning import FinetuningJob
from finetune.model.costs import estimate_state_bytes
from finetune.training.builder import build_training_loop

BATCH_SIZE, SEQUENCE_LENGTH = 4, 64
WARMUP_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
TIED_OPTIONS: dict[str, Any] = {"tie_word_embeddings": True}
MODELS = {  # family → model_type, the values of SIZE_KEYS, and other config values
    "opt": ("opt", (50272, 768, 3072, 12, 12), {"ffn_dim": 3072}),  # OPT 125M
    "gemma3": ("gemma3_text", (262144, 640, 2048, 4, 1), {"sliding_window": 512, "sliding_window_pattern": 2}),  # 270M
    "qwen3": ("qwen3", (151936, 1024, 3072, 16, 8), TIED_OPTIONS),  # Qwen3 0.6B
    "qwen2": ("qwen2", (151936, 896, 4864, 14, 2), TIED_OPTIONS),  # Qwen2.5 0.5B
    "phi": ("phi", (51200, 2048, 8192, 32, 32), {}),  # Phi-1
    "llama3": ("llama", (128256, 2048, 8192, 32, 8), TIED_OPTIONS),  # Llama 3.2 1B
    "smollm3": ("smollm3", (128256, 2048, 11008, 16, 4), {"no_rope_layer_interval": 2}),  # SmolLM3 3B
    "mistral": ("mistral", (32000, 4096, 14336, 32, 8), {}),  # Mistral 7B
}


class StepCost(NamedTuple):
    cpu_seconds: float  # in user mode, which omits the page faults that a tuned allocator would avoid
    extra_gb: float  # the peak above the libraries, weights, gradients and optimizer state


def build_finetune_step(job: FinetuningJob) -> tuple[torch.nn.Module, Callable[[], object]]:
    loop = build_training_loop(job)
    return loop.objective.model, iter(loop).__next__


def build_baseline_step(job: FinetuningJob) -> tuple[torch.nn.Module, Callable[[], object]]:
    baseline = TrainingBaseline(job, is_tuned=True)
    steps = baseline.collate_epoch(BATCH_SIZE)
    return baseline.model, lambda: baseline.run_steps(steps[:1])


def build_job(model_directory: Path, overrides: list[str]) -> FinetuningJob:
    settings = [f"train.batch_size={BATCH_SIZE}", "train.precision=fp32", "train.device=cpu", "train.lm_weight=0.5"]
    lengths = (SEQUENCE_LENGTH,) * len(synthetic.QUANTILES)  # equal, so the baseline computes no padding
    return synthetic.build_job(model_directory, "entailment", BATCH_SIZE, lengths, [*settings, *overrides])


def measure_step(
    build_step: Callable[..., Any], model_directory: Path, warmup_directory: Path, overrides: list[str]
) -> StepCost:
    """Measure the second training step, on one thread in fp32.

    A step of the narrow model in `warmup_directory` first loads the lazy imports and the libraries' code pages.
    It has no dropout, so that finetune's pool of dropout masks counts as the measured step's memory.
    """
    torch.set_num_threads(1)
    build_step(build_job(warmup_directory, [*overrides, "train.dropout=0"]))[1]()
    job = build_job(model_directory, overrides)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the step would reuse resident memory that the measurement omits
    initial_bytes = psutil.Process().memory_info().rss
    model, run_step = build_step(job)
    run_step()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_utime
    run_step()
    cpu_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_utime - start_seconds
    return StepCost(cpu_seconds, read_peak_gb() - (initial_bytes + estimate_state_bytes(model, is_half=False)) / 1e9)


def compare_family(family: str, round_count: int, max_state_gb: float) -> str:
    """Return the table row of `family`. It trains LoRA adapters if the state of all weights exceeds `max_state_gb`."""
    model_type, sizes, options = MODELS[family]
    options = dict(zip(SIZE_KEYS, sizes, strict=True)) | options
    config = synthetic.build_config(model_type, num_hidden_layers=2, **options)
    warmup_config = synthetic.build_config(model_type, num_hidden_layers=2, **options | WARMUP_SIZES)
    with torch.device("meta"):
        state_gb = estimate_state_bytes(transformers.AutoModelForCausalLM.from_config(config), is_half=False) / 1e9
    overrides = ["lora.rank=16"] if state_gb > max_state_gb else []
    costs: dict[Callable[..., Any], list[StepCost]] = {build_finetune_step: [], build_baseline_step: []}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = Path(temporary_directory, family), Path(temporary_directory, "warmup")
        for model_config, directory in zip((config, warmup_config), directories, strict=True):
            run_in_subprocess(synthetic.save_model, model_config, directory, "cpu", True, start_method="fork")
        for _ in range(round_count):
            for build_step, results in costs.items():
                results.append(
                    run_in_subprocess(measure_step, build_step, *directories, overrides, start_method="fork")
                )
    time_cells = [f"{statistics.fmean(cost.cpu_seconds for cost in results):.2f}" for results in costs.values()]
    memory_cells = [f"{max(cost.extra_gb for cost in results):.2f}" for results in costs.values()]
    return f"| {' | '.join([family, 'LoRA' if overrides else 'all', *time_cells, *memory_cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=list(MODELS))
    parser.add_argument("--rounds", type=int, default=2, help="how often the two implementations alternate")
    parser.add_argument("--max-state-gb", type=float, default=5.5, help="a model with more state trains with LoRA")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    import peft  # noqa: F401 (imported once, before the forks)

    print("| family | trained | CPU seconds | transformers | extra GB | transformers |\n|---|---|---|---|---|---|")
    for family in arguments.families or MODELS:
        print(compare_family(family, arguments.rounds, arguments.max_state_gb), flush=True)


if __name__ == "__main__":
    main()
