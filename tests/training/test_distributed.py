"""Compares training in two processes on the loopback interface with training in one."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import finetune
from finetune.api.training import run_training
from finetune.backends.distributed import DistributedContext
from finetune.backends.process_environment import RENDEZVOUS_VARIABLE
from finetune.runs.log import read_log
from scripts.kill_and_resume import process_context
from tests.support import tiny

# The last batch (25 rows in batches of 8) and the test split have one example each, so one rank gets none.
DETERMINISTIC_OVERRIDES = ["train.dropout=0", "train.epochs=2", "train.lr=0.001", "train.token_budget=30"]
CASES = {
    "classification": ("classification", "gpt2", []),
    "entailment": ("entailment", "gptj", ["train.checkpoint_activations=true"]),
    "similarity": ("similarity", "pythia", ["train.lm_weight=0"]),
    "multiple_choice": ("multiple_choice", "gpt1", []),
    "windows": ("entailment", "llama", ["data.truncation=windows", "data.max_length=12"]),
    "lora": ("classification", "gpt_neo", ["lora.rank=2"]),
    "frozen": ("entailment", "gpt2", ["train.freeze=1", "data.truncation=windows", "data.max_length=12"]),
    "pretraining": (None, "gptj", ["train.batch_size=20", "data.max_length=12"]),
}
CASE_AND_STRATEGY_PAIRS = [
    (case, parallel) for case in CASES for parallel in (("ddp",) if case in ("lora", "frozen") else ("ddp", "fsdp"))
]


def run_worker(rank, rendezvous_path, jobs):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", OMP_NUM_THREADS="1", **{RENDEZVOUS_VARIABLE: str(rendezvous_path)}
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    import torch

    torch.set_num_threads(1)
    for run_directory, recipe_path, overrides in jobs:
        run_training(
            run_directory,
            recipe_path,
            overrides,
            quiet=True,
            pretraining=recipe_path.stem == "text",
        )


@pytest.fixture(scope="module")
def case_directories(model_directory, tmp_path_factory):
    """Case name → a directory with its recipe and its runs in two processes."""
    case_directories = {case: tmp_path_factory.mktemp(case) for case in CASES}
    for case, (task, family, _) in CASES.items():
        if task is None:
            tiny.write_pretraining_recipe(model_directory(family), case_directories[case])
            continue
        tiny.write_recipe(task, model_directory(family), case_directories[case])
        tiny.write_rows(case_directories[case] / "train.jsonl", tiny.make_rows(task, 25))
        # Duplicate rows tie in one process and differ by rounding across two, which changes ranking metrics.
        distinct_rows = {json.dumps(row): row for row in tiny.make_rows(task, 24, seed=1)}
        tiny.write_rows(case_directories[case] / "dev.jsonl", list(distinct_rows.values()))
        tiny.write_rows(case_directories[case] / "test.jsonl", tiny.make_rows(task, 1))
    jobs = [
        (
            case_directories[case] / parallel,
            *case_directories[case].glob("*.yaml"),
            [*DETERMINISTIC_OVERRIDES, *CASES[case][2], f"train.parallel={parallel}"],
        )
        for case, parallel in CASE_AND_STRATEGY_PAIRS
    ]
    rendezvous_path = tmp_path_factory.mktemp("rendezvous") / "store"
    workers = [
        process_context.Process(target=run_worker, args=(rank, rendezvous_path, jobs), daemon=True) for rank in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(240)
    assert [worker.exitcode for worker in workers] == [0, 0]
    return case_directories


def assert_runs_match(run_directory, reference_run):
    for actual, expected in zip(read_log(run_directory), read_log(reference_run.folder), strict=True):
        assert actual.pop("grad_norm") == pytest.approx(expected.pop("grad_norm"), rel=1e-4)
        assert actual | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, abs=1e-4)
    run = finetune.load(run_directory, device="cpu")
    assert run.metrics == {split: pytest.approx(values, abs=1e-3) for split, values in reference_run.metrics.items()}
    assert run.evaluate()["validation"] == pytest.approx(run.metrics["validation"], abs=1e-5)


@pytest.mark.parametrize("case, parallel", CASE_AND_STRATEGY_PAIRS)
def test_two_processes_match_a_single_process(case_directories, tmp_path, case, parallel):
    task, _, overrides = CASES[case]
    train = finetune.train if task else finetune.pretrain
    single_process_run = train(
        *case_directories[case].glob("*.yaml"), [*DETERMINISTIC_OVERRIDES, *overrides], out=tmp_path / "run", quiet=True
    )
    assert_runs_match(case_directories[case] / parallel, single_process_run)
    row_counts = [
        json.loads((run_directory / "assessment.json").read_text())["validation"]["rows"]
        for run_directory in (case_directories[case] / parallel, single_process_run.folder)
    ]
    assert row_counts[0] == row_counts[1]


def test_killed_rank_stops_the_launcher_and_the_run_resumes_with_any_world_size(make_recipe, tmp_path):
    recipe_path, run_directory = make_recipe(), tmp_path / "run"
    overrides = [*DETERMINISTIC_OVERRIDES, "train.max_steps=40", "train.save_every=2", "train.parallel=fsdp"]
    arguments = ["-m", "finetune", "train", recipe_path, *overrides, "--out", run_directory]
    launcher = subprocess.Popen([sys.executable, *arguments, "--devices", "2"], stderr=subprocess.PIPE, text=True)
    while launcher.poll() is None and len(read_log(run_directory)) < 5:
        time.sleep(0.005)
    workers = psutil.Process(launcher.pid).children()
    workers[1].kill()
    assert "--devices 2 --resume" in launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1
    assert not any(worker.is_running() for worker in workers)

    single_process_run = finetune.train(recipe_path, overrides, out=tmp_path / "single_process", quiet=True)
    assert_runs_match(
        finetune.train(
            recipe_path, overrides, out=shutil.copytree(run_directory, tmp_path / "resumed_in_one_process"), resume=True
        ).folder,
        single_process_run,
    )
    torchrun_command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
    ]
    resume_result = subprocess.run(
        [*torchrun_command, *arguments, "--resume"], capture_output=True, text=True, timeout=240
    )
    assert (resume_result.returncode, resume_result.stderr.count("Resuming after step")) == (0, 1), resume_result.stderr
    assert_runs_match(run_directory, single_process_run)


@given(st.lists(st.integers(1, 500), max_size=40), st.integers(1, 8))
def test_local_indices_partition_the_examples_and_balance_tokens(sizes, world_size):
    indices_by_rank = [DistributedContext(rank, world_size).get_local_indices(sizes) for rank in range(world_size)]
    assert sorted(index for indices in indices_by_rank for index in indices) == list(range(len(sizes)))
    token_counts = [sum(sizes[index] for index in indices) for indices in indices_by_rank]
    assert max(token_counts) - min(token_counts) <= max(sizes, default=0)
