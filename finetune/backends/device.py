"""Selects the device, the matmul precision and the token budget of a micro-batch."""

import os
import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import psutil
import torch

from finetune.console import log_warning
from finetune.errors import UserError
from finetune.model.backend import seed_generators
from finetune.model.costs import estimate_activation_bytes, estimate_state_bytes
from finetune.model.decoder import Decoder

CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
HOST_ACTIVATION_BYTES = 0.5e9
MIN_TOKEN_BUDGET = 512  # below this, reading the weights and accumulating their gradients dominate the time
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MIN_COMPILE_CAPABILITY = (8, 0)  # the oldest GPUs that Triton supports


@dataclass(frozen=True)
class DeviceConfig:
    """A model's device and precision.

    Attributes:
        device: The device.
        precision: The matmul precision, a key of `DTYPES`.
        shard_count: The number of ranks that the weights are sharded across.
        local_world_size: The number of ranks on this machine.
        int8: Whether linear layers run in int8 during inference.
    """

    device: torch.device
    precision: str
    shard_count: int = 1
    local_world_size: int = 1
    int8: bool = False

    @classmethod
    def from_options(cls, device: str = "auto", precision: str = "auto") -> Self:
        """Resolve a user's device and precision options.

        Args:
            device: "cuda", "mps", "cpu", or "auto" for the first of them that is available.
            precision: A key of `DTYPES`, "int8", or "auto" for the fastest floating-point precision.

        Returns:
            The config of a single process.

        Raises:
            UserError: If either option is invalid, or unsupported on this machine.
        """
        resolved_device = _resolve_device(device)
        if precision in DTYPES:
            return cls(resolved_device, precision)
        if precision not in ("auto", "int8"):
            raise UserError(f"Invalid precision '{precision}'. Choose from: auto, {', '.join(DTYPES)}, int8.")
        if precision == "int8" and not has_int8(resolved_device):
            raise UserError(
                f"int8 needs a CPU with AVX-512 VNNI, which this {resolved_device.type} device does not support. "
                "Use precision auto."
            )
        fallback_precision = "fp16" if resolved_device.type == "cuda" else "fp32"
        float_precision = "bf16" if has_bf16(resolved_device) else fallback_precision
        return cls(resolved_device, float_precision, int8=precision == "int8")

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_half(self) -> bool:
        return self.precision != "fp32"

    @property
    def caches_weights(self) -> bool:
        """Whether weights are kept in the matmul dtype between calls: on a CPU, if they are not sharded."""
        return self.device.type == "cpu" and self.shard_count == 1 and self.precision != "fp16"

    @property
    def can_compile(self) -> bool:
        """Whether Triton kernels can be built for this device."""
        has_triton = self.device.type == "cuda" and find_spec("triton") is not None
        return has_triton and has_c_compiler() and torch.cuda.get_device_capability() >= MIN_COMPILE_CAPABILITY

    def autocast(self) -> torch.autocast:
        """Return a context that runs matmuls in `precision`. Weights, norms and the residual stream stay in fp32."""
        dtype = self.dtype if self.is_half else None
        cache_enabled = self.shard_count == 1  # the cache would keep an unsharded copy of every weight
        return torch.autocast(self.device.type, dtype, enabled=self.is_half, cache_enabled=cache_enabled)

    def set_seed(self, seed: int) -> None:
        """Seed the default generators of the CPU and of `device`."""
        seed_generators(seed, self.device)

    def fork_rng(self) -> AbstractContextManager[None]:
        """Return a context manager that restores the generators that `set_seed` seeds: the CPU's and this device's."""
        if self.device.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.device], device_type=self.device.type)

    def get_available_bytes(self) -> int:
        """Return the number of bytes that this process can allocate on `device`, including its current allocations."""
        if self.device.type == "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            process_limit = int(total_bytes * torch.cuda.get_per_process_memory_fraction())
            return min(free_bytes + torch.cuda.memory_reserved(), process_limit)
        total_bytes = int(psutil.virtual_memory().total)
        cgroup_limit = CGROUP_MEMORY_LIMIT_PATH.read_text().strip() if CGROUP_MEMORY_LIMIT_PATH.is_file() else "max"
        if cgroup_limit.isdigit():
            total_bytes = min(total_bytes, int(cgroup_limit))
        return total_bytes // self.local_world_size

    def compute_token_budget(self, decoder: Decoder, lm_loss: bool = False) -> int:
        """Compute the maximum token count of a micro-batch.

        Args:
            decoder: The decoder, with `requires_grad` set as it will run.
            lm_loss: Whether the logits of the LM loss are computed.

        Returns:
            The number of tokens whose activations fit in memory with the weights and the optimizer state.
        """
        activation_budget = HOST_ACTIVATION_BYTES
        if self.device.type == "cuda":
            state_bytes = estimate_state_bytes(decoder, self.is_half) / self.shard_count
            activation_budget = (self.get_available_bytes() - state_bytes) / 2
        bytes_per_token = estimate_activation_bytes(decoder.config, self.is_half, lm_loss)
        return max(MIN_TOKEN_BUDGET, int(activation_budget / bytes_per_token))


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 matmuls. Emulated bf16 is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_int8(device: torch.device) -> bool:
    """Return whether `device` is a CPU with native int8 matmuls."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def has_c_compiler() -> bool:
    """Return whether Triton will find the C compiler that builds its kernel launchers."""
    commands = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return any(map(shutil.which, commands))


def has_cuda_kernels() -> bool:
    """Return whether the installed torch contains code that the current GPU can run."""
    architectures = torch.cuda.get_arch_list()
    if torch.version.cuda is None or not architectures:  # ROCm, or a build that lists none
        return True
    capability = torch.cuda.get_device_capability()
    return any(_supports_capability(architecture, capability) for architecture in architectures)


def _supports_capability(architecture: str, capability: tuple[int, int]) -> bool:
    """Apply CUDA's compatibility rules to `architecture`, such as sm_86, sm_90a or compute_120."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if match is None:
        return True  # an unknown naming scheme must not disable the GPU
    code_type, target_capability, suffix = match[1], (int(match[2]), int(match[3])), match[4]
    if suffix == "a":  # architecture-specific code
        return capability == target_capability
    is_portable_ptx = code_type == "compute" and not suffix
    return capability >= target_capability and (is_portable_ptx or capability[0] == target_capability[0])


def _describe_missing_kernels() -> str:
    major, minor = torch.cuda.get_device_capability()
    return (
        f"torch {torch.__version__} has no kernels for this GPU (compute capability {major}.{minor}); it was built for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch that supports the GPU."
    )


@cache
def _warn_once(message: str) -> None:
    log_warning(message)


def _resolve_device(name: str) -> torch.device:
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name in ("auto", "cuda") and is_available["cuda"] and not has_cuda_kernels():
        if name == "cuda":
            raise UserError(_describe_missing_kernels())
        _warn_once(f"Using the CPU: {_describe_missing_kernels()}")
        is_available["cuda"] = False
    device_types = [device_type for device_type in is_available if is_available[device_type]]
    if name != "auto" and name not in device_types:
        raise UserError(f"The device '{name}' is not available. Choose from: auto, {', '.join(device_types)}.")
    return torch.device(device_types[0] if name == "auto" else name)
