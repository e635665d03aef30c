"""Two processes on the Triton backend, in Triton's interpreter, against one process on the CPU backend."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.testing import assert_close

from finetune.backends.process_environment import RENDEZVOUS_VARIABLE
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop
from tests.support import tiny
from tests.support.triton_device import HAS_GPU

# Three rows in batches of two leave one process without a micro-batch in the second step.
OVERRIDES = ["train.max_steps=3", "train.batch_size=2", "train.dropout=0", "train.lr=0.001"]


@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
def test_ddp_and_fsdp_match_one_process(make_recipe, tmp_path):
    recipe_path = make_recipe()
    rows = [{"text": "good cat", "label": "yes"}, {"text": "bad", "label": "no"}, {"text": "a bad dog", "label": "no"}]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    environment = os.environ | {
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        RENDEZVOUS_VARIABLE: str(tmp_path / "rendezvous"),
    }
    command = [sys.executable, "-m", "tests.support.triton_worker", str(recipe_path), *OVERRIDES]
    workers = [
        subprocess.Popen(
            command, cwd=Path(__file__).parents[3], env=environment | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        loop = build_training_loop(prepare_finetuning_job(recipe_path, OVERRIDES))
        expected = [[metrics.task_loss, metrics.lm_loss, metrics.grad_norm] for metrics in loop]
        for worker in workers:
            actual = json.loads(worker.communicate(timeout=300)[0])
            assert_close(actual, {"ddp": expected, "fsdp": expected}, rtol=1e-3, atol=1e-5)
    finally:
        for worker in workers:
            worker.kill()
