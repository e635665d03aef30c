"""One rank of a distributed run on the Triton backend. Prints each step's metrics as JSON, for DDP and for FSDP.

Usage: python -m tests.support.triton_worker RECIPE [OVERRIDE...]
"""

import json
import sys

from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training import builder
from tests.support.triton_device import use_triton_backend


def main():
    recipe_path, *overrides = sys.argv[1:]
    results = {}
    with use_triton_backend():
        for parallel in ("ddp", "fsdp"):
            job = prepare_finetuning_job(recipe_path, [*overrides, f"train.parallel={parallel}"])
            loop = builder.build_training_loop(job)
            results[parallel] = [[metrics.task_loss, metrics.lm_loss, metrics.grad_norm] for metrics in loop]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
