"""Launches and monitors the worker processes of single-node distributed training."""

import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from finetune.backends.process_environment import RENDEZVOUS_VARIABLE
from finetune.errors import UserError
from finetune.runs.termination import get_termination_signals

GRACE_PERIOD_SECONDS = 5  # time for the other workers to report their errors after one has failed
POLL_INTERVAL_SECONDS = 0.05


def launch_processes(arguments: Sequence[str], world_size: int) -> int:
    """Run `finetune` with `arguments` in `world_size` processes, with the environment variables that torchrun sets.

    The workers rendezvous through a file and communicate on the loopback interface, so no port is exposed.

    Returns:
        The first nonzero exit status, or 0 if every worker succeeds.

    Raises:
        UserError: If there is no loopback interface.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        default_environment = {"OMP_NUM_THREADS": str(max(1, _count_available_cores() // world_size))}
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            default_environment[name] = get_loopback_interface()
        environment = {
            **default_environment,
            **os.environ,
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(world_size),
            RENDEZVOUS_VARIABLE: str(Path(temporary_directory, "store")),
        }
        command = [sys.executable, "-m", "finetune", *arguments]
        workers = [
            subprocess.Popen(command, env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(world_size)
        ]

        def terminate_workers(*_: object) -> None:
            for worker in workers:
                worker.terminate()

        stop_signals = [signal.SIGINT, *get_termination_signals()]
        previous_handlers = {stop_signal: signal.signal(stop_signal, terminate_workers) for stop_signal in stop_signals}
        try:
            return _wait_for_workers(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            for stop_signal, handler in previous_handlers.items():
                signal.signal(stop_signal, handler)


def get_loopback_interface() -> str:
    """Return the name of the network interface that has a loopback address. Raise `UserError` if there is none."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        ip_addresses = (entry.address for entry in addresses if entry.family in (socket.AF_INET, socket.AF_INET6))
        if any(ipaddress.ip_address(address).is_loopback for address in ip_addresses):
            return str(name)
    raise UserError(
        "--devices found no loopback interface. Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface to use."
    )


def _wait_for_workers(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait until all workers exit or the grace period after a failure ends, and return the failure's status or 0."""
    failure_status = 0
    deadline = float("inf")
    while True:
        exit_statuses = [worker.poll() for worker in workers]
        if not failure_status and any(exit_statuses):
            failure_status = min(filter(None, exit_statuses))
            deadline = time.monotonic() + GRACE_PERIOD_SECONDS
        if None not in exit_statuses or time.monotonic() > deadline:
            return failure_status
        time.sleep(POLL_INTERVAL_SECONDS)


def _count_available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
