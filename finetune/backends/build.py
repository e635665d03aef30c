"""Builds a decoder on its device, with its weights, backend and adapters."""

from collections.abc import Callable

from torch import nn

from finetune.backends.device import DeviceConfig
from finetune.backends.selection import build_backend
from finetune.jobs.model_spec import ModelSpec
from finetune.model.decoder import Decoder
from finetune.model.quantization import quantize_linear_layers
from finetune.model.trainable import TrainableConfig, cast_frozen_embeddings, cast_frozen_weights
from finetune.model.weights import (
    WeightInitializer,
    build_meta_decoder,
    make_pretrained_initializer,
    make_random_initializer,
    validate_override_shapes,
)


def build_decoder(
    model_spec: ModelSpec,
    device_config: DeviceConfig,
    trainable_config: TrainableConfig | None = None,
    dropout_p: float = 0.0,
    shard: Callable[[nn.Module], object] = lambda block: None,
    init_weights: WeightInitializer | None = None,
) -> Decoder:
    """Build a decoder one block at a time, so that no device stores all weights unsharded or unquantized.

    Args:
        model_spec: The model and its architecture overrides.
        device_config: The device and precision.
        trainable_config: The parameters to train. By default, all.
        dropout_p: The dropout probability in training mode.
        shard: Called with each block as soon as it is initialized.
        init_weights: The source of the weights, required if `model_spec` is a run. By default, a preset is
            initialized randomly and any other model from its checkpoint.

    Returns:
        The decoder, in training mode.

    Raises:
        UserError: If the checkpoint is unreadable, or incompatible with the overrides or `trainable_config`.
    """
    trainable_config = trainable_config or TrainableConfig()
    if not model_spec.preset:
        validate_override_shapes(model_spec)
    decoder = build_meta_decoder(model_spec.config, dropout_p)
    decoder.backend = build_backend(device_config, model_spec.config)
    trainable_config.freeze_parameters(decoder)
    # Quantization starts from fp32, so that its result is independent of the precision.
    if device_config.is_half and not trainable_config.bits:
        cast_frozen_weights(decoder, device_config.dtype)
    init_weights = init_weights or _make_default_initializer(model_spec)

    block_modules = set(decoder.blocks.modules())
    other_modules = {name: module for name, module in decoder.named_modules() if module not in block_modules}
    for module in other_modules.values():
        module.to_empty(device=device_config.device, recurse=False)
    init_weights(other_modules)
    for layer_index, block in enumerate(decoder.blocks):
        block.to_empty(device=device_config.device)
        init_weights(dict(block.named_modules(prefix=f"blocks.{layer_index}")))
        quantize_linear_layers(block, trainable_config.bits, device_config.dtype)
        shard(block)

    if device_config.is_half:
        cast_frozen_embeddings(decoder, device_config.dtype)
    trainable_config.add_adapters(decoder)
    return decoder


def _make_default_initializer(model_spec: ModelSpec) -> WeightInitializer:
    if model_spec.preset:
        return make_random_initializer(model_spec.config)
    return make_pretrained_initializer(model_spec)
