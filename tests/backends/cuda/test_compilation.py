import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from finetune.backends.cuda import kernels

MAX_SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # per block, by compute capability


def find_kernel_names():
    sources = {path.stem: path.read_text("utf-8") for path in Path(kernels.__file__).parent.glob("*.py")}
    return {
        f"{kernels.__name__}.{module_name}.{name}"
        for module_name, source in sources.items()
        for name in re.findall(r"^def (_\w+_kernel)\(", source, re.MULTILINE)
    }


@pytest.mark.parametrize("compute_capability", MAX_SHARED_BYTES)
def test_every_kernel_compiles_within_the_shared_memory_limit(compute_capability):
    process = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", str(compute_capability)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    shared_bytes = json.loads(process.stdout)
    assert set(shared_bytes) == find_kernel_names()
    assert max(shared_bytes.values()) <= MAX_SHARED_BYTES[compute_capability], shared_bytes
