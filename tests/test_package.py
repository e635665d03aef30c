"""Side effects of importing the package."""

import subprocess
import sys


def test_importing_changes_no_global_state():
    script = """
import csv, importlib, logging, os, pkgutil, random, signal, numpy, torch, scipy.optimize, sklearn.base

def get_global_state():
    return (
        dict(os.environ), csv.field_size_limit(), logging.root.level, list(logging.root.handlers), random.getstate(),
        signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
    )

initial_state = get_global_state()
import finetune
for module in pkgutil.walk_packages(finetune.__path__, "finetune."):
    if not module.name.startswith(("finetune.__main__", "finetune.cli.")):
        importlib.import_module(module.name)
changed_indices = [index for index, value in enumerate(get_global_state()) if value != initial_state[index]]
assert not changed_indices, changed_indices
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
