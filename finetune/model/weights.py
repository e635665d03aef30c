"""Initializes a decoder's weights, and maps them to and from the tensors of a transformers checkpoint."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from finetune.architecture.config import DecoderConfig
from finetune.architecture.families import ModelFamily
from finetune.errors import UserError
from finetune.jobs.model_spec import ModelSpec
from finetune.model.checkpoint import CheckpointReader
from finetune.model.decoder import MLP, Attention, Decoder, Norm
from finetune.model.embedding import TokenEmbedding

INIT_STD = 0.02

# Initializes the direct parameters of some of a decoder's modules, which are given by qualified name.
WeightInitializer = Callable[[Mapping[str, nn.Module]], None]


@dataclass(frozen=True)
class HFTensorView:
    """One tensor of a transformers checkpoint, as a view of a decoder parameter.

    Attributes:
        name: The tensor's name, without the family's `weight_prefix`.
        view: The parameter's elements, in the checkpoint's order.
        shape: The shape in the checkpoint, of which `view` may split a dimension.
    """

    name: str
    view: Tensor
    shape: torch.Size


def get_hf_tensor_views(family: ModelFamily, config: DecoderConfig, name: str, tensor: Tensor) -> list[HFTensorView]:
    """Map a decoder parameter to the transformers tensors that it consists of.

    Args:
        family: The family whose checkpoint layout applies.
        config: The decoder's config.
        name: The parameter's qualified name in the decoder.
        tensor: The parameter, or a tensor of its shape.

    Returns:
        One view per transformers tensor. Control-token parameters have none.
    """
    match name.split("."):
        case [_, "control" | "control_bias"]:
            return []
        case [module_name, attribute]:
            return [HFTensorView(f"{family.weight_name_map[module_name]}.{attribute}", tensor, tensor.shape)]
        case ["blocks", layer_index, *module_path, attribute]:
            module_name = ".".join(module_path)
        case _:
            return [HFTensorView(family.weight_name_map[name], tensor, tensor.shape)]

    hf_module_names = family.block_weight_name_map[module_name]
    if isinstance(hf_module_names, str):
        chunks = {hf_module_names: tensor}
    else:
        chunks = dict(zip(hf_module_names, tensor.split(config.qkv_widths), strict=True))
    views = []
    for hf_module_name, chunk in chunks.items():
        view = chunk.t() if family.transposed else chunk
        stored_shape = view.shape
        if family.qkv_by_head and module_name == "attention.qkv":
            view = view.unflatten(0, (3, config.heads, -1)).transpose(0, 1)
        hf_name = f"{family.layer_prefix}.{layer_index}.{hf_module_name}.{attribute}"
        views.append(HFTensorView(hf_name, view, stored_shape))
    return views


def build_hf_state_dict(decoder: Decoder, family: ModelFamily, for_classifier: bool) -> dict[str, Tensor]:
    """Convert a decoder's weights to transformers' names and layouts.

    Args:
        decoder: A decoder without adapters or quantized layers.
        family: The family whose checkpoint layout applies.
        for_classifier: Whether to append the control tokens to the input embedding and omit the LM head.

    Returns:
        Tensor name → contiguous tensor.
    """
    output_embedding = decoder.output_embedding
    lm_head = {"weight": output_embedding.weight if decoder.untied_output else None, "bias": output_embedding.bias}
    lm_head_parameters = {parameter for parameter in lm_head.values() if parameter is not None}
    norm_weights = {module.weight for module in decoder.modules() if isinstance(module, Norm)}
    state_dict = {}
    for name, parameter in decoder.named_parameters():
        if parameter in lm_head_parameters:
            continue
        tensor = parameter.detach() - family.norm_weight_offset if parameter in norm_weights else parameter.detach()
        if for_classifier and parameter is decoder.tokens.weight:
            tensor = torch.cat([tensor, decoder.tokens.control.detach()])
        for hf_tensor in get_hf_tensor_views(family, decoder.config, name, tensor):
            state_dict[family.weight_prefix + hf_tensor.name] = hf_tensor.view.reshape(hf_tensor.shape).contiguous()
    for attribute, head_parameter in lm_head.items():
        if head_parameter is not None and not for_classifier:
            state_dict[f"{family.weight_name_map['untied_output']}.{attribute}"] = head_parameter.detach()
    return state_dict


def build_meta_decoder(config: DecoderConfig, dropout_p: float = 0.0) -> Decoder:
    """Return a decoder on the meta device, whose parameters have shapes and no storage."""
    with torch.device("meta"):
        return Decoder(config, dropout_p)


def _iter_direct_parameters(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Parameter]]:
    for module_name, module in modules.items():
        yield from module.named_parameters(module_name, recurse=False)


def make_pretrained_initializer(model_spec: ModelSpec) -> WeightInitializer:
    """Return an initializer that loads the checkpoint of `model_spec`.

    Raises:
        UserError: If the checkpoint is missing or corrupt, or contradicts `tie_word_embeddings`.
    """
    checkpoint = CheckpointReader.from_model_files(model_spec.files, model_spec.is_tensor_needed)
    if model_spec.strict:
        _validate_tied_output(model_spec, checkpoint)

    def init_weights(modules: Mapping[str, nn.Module]) -> None:
        for name, parameter in _iter_direct_parameters(modules):
            for hf_tensor in get_hf_tensor_views(model_spec.family, model_spec.base_config, name, parameter.detach()):
                stored_name = resolve_tensor_name(model_spec, checkpoint, hf_tensor.name)
                checkpoint.copy_tensor(stored_name, hf_tensor.view, hf_tensor.shape)
        for module in modules.values():
            if isinstance(module, TokenEmbedding):
                init_control_embeddings(module, model_spec)
            elif isinstance(module, Norm):
                module.weight.detach().add_(model_spec.family.norm_weight_offset)

    return init_weights


def resolve_tensor_name(model_spec: ModelSpec, checkpoint: CheckpointReader, name: str) -> str:
    """Return the key under which `checkpoint` stores the family's tensor `name`, or its prefixed name if missing."""
    family = model_spec.family
    prefixed_name = family.weight_prefix + name
    candidates = [name, prefixed_name]
    if model_spec.base_config.tied_output and name == family.embedding_weight_name:
        candidates.append(family.output_weight_name)  # a file may store a tied matrix under either name
    return next((candidate for candidate in candidates if candidate in checkpoint.weight_map), prefixed_name)


def _validate_tied_output(model_spec: ModelSpec, checkpoint: CheckpointReader) -> None:
    """Raise `UserError` if a tied config comes with a distinct output matrix, which transformers would use."""
    output_name = model_spec.family.output_weight_name
    if not model_spec.base_config.tied_output or output_name not in checkpoint.weight_map:
        return
    embedding_name = resolve_tensor_name(model_spec, checkpoint, model_spec.family.embedding_weight_name)
    if not torch.equal(checkpoint.read_tensor(embedding_name), checkpoint.read_tensor(output_name)):
        raise UserError(
            f"model: '{model_spec.name}' has tie_word_embeddings=true, but its '{output_name}' differs from "
            f"'{embedding_name}'. Set \"tie_word_embeddings\": false in its config.json (in a local copy, for a "
            "Hub model)."
        )


def make_copy_initializer(source: Decoder) -> WeightInitializer:
    """Return an initializer that copies each parameter from the one of the same name in `source`."""

    def init_weights(modules: Mapping[str, nn.Module]) -> None:
        for name, parameter in _iter_direct_parameters(modules):
            parameter.detach().copy_(source.get_parameter(name))

    return init_weights


def make_random_initializer(config: DecoderConfig) -> WeightInitializer:
    """Return GPT-2's initializer: N(0, 0.02), divided by √(2·layers) for the residual projections if pre-norm."""
    residual_std = INIT_STD / math.sqrt(2 * config.layers) if config.norm_position == "before" else INIT_STD

    def init_weights(modules: Mapping[str, nn.Module]) -> None:
        residual_projections = {module.out for module in modules.values() if isinstance(module, Attention)}
        residual_projections |= {module.down for module in modules.values() if isinstance(module, MLP)}
        for module in modules.values():
            for parameter in module.parameters(recurse=False):
                if isinstance(module, Norm) and parameter is module.weight:
                    nn.init.ones_(parameter)
                elif parameter.ndim == 1:
                    nn.init.zeros_(parameter)
                else:
                    nn.init.normal_(parameter, std=residual_std if module in residual_projections else INIT_STD)

    return init_weights


def validate_override_shapes(model_spec: ModelSpec) -> None:
    """Raise `UserError` if the overrides of `model_spec` need a tensor or a shape that its checkpoint lacks."""
    if not model_spec.overrides:
        return
    if model_spec.config.layers > model_spec.base_config.layers:
        raise UserError(
            f"architecture: the weights of '{model_spec.name}' are incompatible with "
            f"layers={model_spec.config.layers}. The checkpoint has only {model_spec.base_config.layers} layers."
        )
    base_decoder = build_meta_decoder(model_spec.base_config)
    base_shapes = {name: list(parameter.shape) for name, parameter in base_decoder.named_parameters()}
    for name, parameter in build_meta_decoder(model_spec.config).named_parameters():
        if base_shapes.get(name) != list(parameter.shape):
            overrides = ", ".join(f"{field_name}={value}" for field_name, value in model_spec.overrides.items())
            stored_description = f"shape {base_shapes[name]}" if name in base_shapes else "no such tensor"
            raise UserError(
                f"architecture: the weights of '{model_spec.name}' are incompatible with {overrides}. That requires "
                f"'{name}' of shape {list(parameter.shape)}, and the checkpoint has {stored_description}. "
                "Remove the override, or use a preset, which is randomly initialized."
            )


@torch.no_grad()
def init_control_embeddings(module: nn.Module, model_spec: ModelSpec) -> None:
    """Copy the embeddings of BOS, newline and period to the start, delimiter and extract tokens.

    GPT-2's logits are all near −100, so a zero-mean random row would have the highest logit at every position.
    The hidden state at a period already summarizes its sentence, which speeds up training of the head.

    Args:
        module: A `TokenEmbedding`, or a module that contains some.
        model_spec: The model whose tokenizer gives the source token ids.
    """
    source_ids = [model_spec.bos_eos_ids[0], *map(model_spec.tokenizer.get_last_token_id, "\n.")]
    for embedding in module.modules():
        if isinstance(embedding, TokenEmbedding):
            embedding.control.copy_(embedding.weight[source_ids])
            if embedding.bias is not None and embedding.control_bias is not None:
                embedding.control_bias.copy_(embedding.bias[source_ids])
