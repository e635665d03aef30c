"""Chooses the backend and the step runner for a device."""

import os

from finetune.architecture.config import DecoderConfig
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.cpu.step_runner import CPUStepRunner
from finetune.backends.device import DeviceConfig
from finetune.backends.process_environment import limit_kernel_cache
from finetune.backends.sdpa.backend import SDPABackend
from finetune.backends.step_runner import EagerStepRunner, StepRunner, TrainingSetup
from finetune.backends.varlen.backend import VarlenBackend
from finetune.backends.varlen.setup import configure_varlen_training
from finetune.errors import UserError
from finetune.model.backend import Backend

CUDA_BACKEND_VARIABLE = "FINETUNE_CUDA_BACKEND"
MAX_TRITON_HEAD_DIM = 256
MAX_GRAPH_MATMUL_SIZE = 1e10  # token_count × width²; a larger micro-batch computes for longer than it takes to launch
GRAPH_MEMORY_FRACTION = 0.25  # of the tokens that would fit, since nothing else can use a graph's memory


def should_use_triton(device_config: DeviceConfig, config: DecoderConfig) -> bool:
    """fp32 uses SDPA, since the kernels' matmuls keep only 16 bits of mantissa."""
    is_supported = device_config.can_compile and device_config.is_half and config.head_width <= MAX_TRITON_HEAD_DIM
    return is_supported and os.environ.get(CUDA_BACKEND_VARIABLE) == "triton"


def get_backend_class(device_config: DeviceConfig) -> type[SDPABackend]:
    return {"cpu": CPUBackend, "cuda": VarlenBackend}.get(device_config.device.type, SDPABackend)


def build_backend(device_config: DeviceConfig, config: DecoderConfig) -> Backend:
    if should_use_triton(device_config, config):
        from finetune.backends.cuda.backend import TritonBackend

        return TritonBackend(device_config.device, device_config.dtype)
    if device_config.device.type == "cpu":
        limit_kernel_cache()
    return get_backend_class(device_config)(device_config.dtype)


def build_step_runner(setup: TrainingSetup, device_config: DeviceConfig) -> StepRunner:
    backend = setup.decoder.backend
    if should_use_triton(device_config, setup.decoder.config):
        from finetune.backends.cuda.backend import TritonBackend
        from finetune.backends.cuda.step_runner import CUDAGraphStepRunner

        if isinstance(backend, TritonBackend) and not setup.distributed.is_sharded:
            return CUDAGraphStepRunner(setup, backend, _get_max_graph_tokens(setup, device_config))
    elif isinstance(backend, VarlenBackend):
        configure_varlen_training(setup, device_config, _get_max_graph_tokens(setup, device_config))
    elif setup.compile_setting is True:
        raise UserError("train.compile=true requires a CUDA GPU. Set train.compile=auto.")
    elif isinstance(backend, CPUBackend) and device_config.caches_weights:
        return CPUStepRunner(setup, backend)
    return EagerStepRunner(setup)


def _get_max_graph_tokens(setup: TrainingSetup, device_config: DeviceConfig) -> int:
    if setup.compile_setting is False:
        return 0
    max_tokens_in_memory = GRAPH_MEMORY_FRACTION * device_config.compute_token_budget(setup.decoder, lm_loss=True)
    return int(min(MAX_GRAPH_MATMUL_SIZE / setup.decoder.config.width**2, max_tokens_in_memory))
