"""Decides whether training on the variable-length backend is compiled, and which micro-batches use CUDA graphs."""

import torch

from finetune.backends.device import DeviceConfig
from finetune.backends.step_runner import TrainingSetup
from finetune.backends.varlen.attention import supports_flash_attention
from finetune.backends.varlen.backend import CompiledVarlenBackend, VarlenBackend
from finetune.backends.varlen.block_graphs import BlockGraphRunner
from finetune.console import log_info
from finetune.errors import UserError
from finetune.model.quantization import QuantizedLinear

MIN_COMPILED_ACTIVATIONS = 3e11  # tokens × layers × width, above which compilation is amortized


def configure_varlen_training(setup: TrainingSetup, device_config: DeviceConfig, max_graph_tokens: int) -> None:
    """Set `decoder.backend`, with the compilation and CUDA graphs that this run can use."""
    decoder, config, dtype = setup.decoder, setup.decoder.config, device_config.dtype
    decoder.backend = backend = VarlenBackend(dtype)
    if should_compile(setup, device_config):
        log_info("Compiling, which takes about half a minute. train.compile=false skips this.")
        decoder.backend = backend = CompiledVarlenBackend(dtype, lambda: decoder.training)
    # Only the variable-length kernel reads its mask from tensors whose shapes can stay fixed.
    attention_dtype = torch.float32 if config.fp32_attention else dtype
    has_kernel = supports_flash_attention(device_config.device, attention_dtype, config.head_width, decoder.dropout_p)
    if max_graph_tokens and has_kernel and not (decoder.checkpoint_activations or setup.distributed.is_sharded):
        backend.graph_runner = BlockGraphRunner(decoder, dtype, max_graph_tokens)


def should_compile(setup: TrainingSetup, device_config: DeviceConfig) -> bool:
    decoder = setup.decoder
    requirements = {
        "Triton, a C compiler and compute capability 8.0": device_config.can_compile,
        "train.parallel=ddp": not setup.distributed.is_sharded,
        # The compiler would save each dequantized matrix for the backward pass.
        "a base without lora.base_bits": not any(isinstance(module, QuantizedLinear) for module in decoder.modules()),
    }
    unmet_requirement = next((requirement for requirement, is_met in requirements.items() if not is_met), None)
    if setup.compile_setting is True and unmet_requirement:
        raise UserError(f"train.compile=true requires {unmet_requirement}. Set train.compile=auto.")
    if setup.compile_setting is False or unmet_requirement:
        return False
    activation_count = setup.total_tokens / setup.distributed.world_size * decoder.config.layers * decoder.config.width
    return setup.compile_setting is True or activation_count >= MIN_COMPILED_ACTIVATIONS
