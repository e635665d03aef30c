"""The fraction of a training step that each kind of operator takes, with the command line's malloc settings."""

from pathlib import Path

import torch

from benchmarks.cpu.samples import write_training_sample
from benchmarks.cpu.workloads import Workload
from benchmarks.measurement import measure_seconds
from benchmarks.recipes import prepare_job
from finetune.cli.allocator import keep_freed_memory
from finetune.training.builder import build_training_loop

OPERATOR_GROUPS = {  # group → the profiler's event names, none of which is nested in another
    "matmul": ("aten::mm", "aten::addmm", "mkldnn::_linear_pointwise"),
    "attention": ("ChunkedAttention", "ChunkedAttentionBackward"),
    "GELU": ("aten::gelu", "aten::gelu_backward"),
    "AdamW": ("aten::_fused_adamw_",),
    "clipping": ("aten::_foreach_norm", "aten::_foreach_mul_"),
}


def measure_time_fractions(workload: Workload, data_directory: Path, work_directory: Path) -> dict[str, float]:
    """Return the fraction of the second training step for each of OPERATOR_GROUPS, and for `other`."""
    keep_freed_memory()
    recipe_path = write_training_sample(workload, data_directory, work_directory)
    steps = iter(build_training_loop(prepare_job(recipe_path, is_pretraining=workload.kind == "pretrain")))
    next(steps)
    with torch.profiler.profile() as profile:
        step_seconds = measure_seconds(lambda: next(steps))
    event_seconds = {event.key: event.cpu_time_total / 1e6 for event in profile.key_averages()}
    fractions = {
        group: sum(event_seconds.get(name, 0) for name in names) / step_seconds
        for group, names in OPERATOR_GROUPS.items()
    }
    return fractions | {"other": 1 - sum(fractions.values())}
