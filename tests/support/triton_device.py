"""The device and dtype of the Triton tests: on a GPU in bf16, or else in Triton's interpreter on the CPU in fp32."""

import os
from contextlib import contextmanager

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
TOLERANCE = 2e-2 if HAS_GPU else 2e-5


def compute_relative_error(actual, expected):
    actual = actual.detach().double()
    expected = expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-3))


def assert_all_close(actual_tensors, expected_tensors, tolerance=TOLERANCE):
    errors = [compute_relative_error(*pair) for pair in zip(actual_tensors, expected_tensors, strict=True)]
    assert all(error < tolerance for error in errors), errors


class FakeGraphPool:
    """Replays a captured function by calling it again on its original arguments, as a CUDA graph reuses its buffers."""

    side_stream = None

    def capture_graph(self, function):
        return function


def fake_mm(a, b, out_dtype, *, out):
    return out.copy_(a.to(out_dtype) @ b.to(out_dtype))


def fake_addmm(addend, a, b, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * addend + alpha * a.to(out_dtype) @ b.to(out_dtype))


@contextmanager
def use_triton_backend():
    """Make a CPU run select the Triton backend, with fakes of CUDA graphs and of matmuls with `out_dtype`."""
    from finetune.backends import selection
    from finetune.backends.cuda import step_runner

    with pytest.MonkeyPatch.context() as monkeypatch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype_out", fake_mm, "CPU")
        library.impl("addmm.dtype_out", fake_addmm, "CPU")
        monkeypatch.setattr(selection, "should_use_triton", lambda device_config, config: True)
        monkeypatch.setattr(step_runner, "GraphPool", FakeGraphPool)
        yield
