"""Attention through torch's variable-length FlashAttention, on tensors of [token_count, head_count, head_dim].

The kernel is called through its operators, since `torch.nn.attention.varlen` has no dropout.
"""

from collections.abc import Sequence
from functools import cache, reduce
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from finetune.backends.varlen.metadata import VarlenMetadata

HEAD_DIM_ALIGNMENT = 8


@cache
def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int, dropout_p: float) -> bool:
    """The kernel needs fp16 or bf16 and a recent NVIDIA GPU. Some GPUs lack it for a large `head_dim` with dropout."""
    if device.type != "cuda" or torch.version.hip or head_dim % HEAD_DIM_ALIGNMENT:
        return False
    with torch.inference_mode(False), torch.enable_grad():
        q = torch.empty(1, 1, 2, head_dim, device=device, dtype=dtype, requires_grad=True)
        return can_use_flash_attention(SDPAParams(q, q, q, None, dropout_p, True, False))


def _gather_queries(x: Tensor, metadata: VarlenMetadata, dim: int = 0) -> Tensor:
    return x if metadata.query_order is None else x.index_select(dim, metadata.query_order[0])


def _scatter_queries(x: Tensor, metadata: VarlenMetadata, dim: int = 0) -> Tensor:
    return x if metadata.query_order is None else x.index_select(dim, metadata.query_order[1])


def _gather_keys(x: Tensor, metadata: VarlenMetadata) -> Tensor:
    return _gather_queries(x, metadata) if metadata.key_indices is None else x.index_select(0, metadata.key_indices)


def _scatter_add_keys(x: Tensor, metadata: VarlenMetadata, template: Tensor) -> Tensor:
    if metadata.key_indices is None:
        return _scatter_queries(x, metadata)
    return torch.zeros_like(template).index_add_(0, metadata.key_indices, x)


def _get_operator_arguments(metadata: VarlenMetadata, scale: float, dropout_p: float) -> tuple[tuple, dict[str, Any]]:
    kwargs: dict[str, Any] = {"scale": scale}
    if metadata.window_size is not None:
        kwargs |= {"window_size_left": metadata.window_size - 1, "window_size_right": 0}
    return (*metadata.cu_seqlens, metadata.max_seqlen, metadata.max_seqlen, dropout_p, metadata.is_causal), kwargs


def _merge_outputs(first_result: tuple[Tensor, Tensor], second_result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge two pairs of output and logsumexp. The kernel gives a logsumexp of +∞ to a query without keys."""
    (first_output, first_logsumexp), (second_output, second_logsumexp) = first_result, second_result
    second_logsumexp = second_logsumexp.nan_to_num(torch.nan, -torch.inf, -torch.inf)
    second_weight = (second_logsumexp - first_logsumexp).sigmoid().T[..., None].to(first_output.dtype)
    return first_output.lerp_(second_output, second_weight), torch.logaddexp(first_logsumexp, second_logsumexp)


class VarlenAttention(torch.autograd.Function):
    """One softmax over the keys of one or two kernel calls, one for each item of `metadata_list`.

    Given the merged output and logsumexp, the backward kernel computes each call's exact contribution to the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        metadata_list: Sequence[VarlenMetadata],
        scale: float,
        dropout_p: float,
    ) -> Tensor:
        results, call_tensors = [], []
        for metadata in metadata_list:
            inputs = _gather_queries(q, metadata), _gather_keys(k, metadata), _gather_keys(v, metadata)
            args, kwargs = _get_operator_arguments(metadata, scale, dropout_p)
            output, logsumexp, *rng_state, _ = torch.ops.aten._flash_attention_forward(*inputs, *args, False, **kwargs)
            results.append((_scatter_queries(output, metadata), _scatter_queries(logsumexp, metadata, 1)))
            call_tensors += [*inputs, *rng_state]
        ctx.metadata_list, ctx.scale, ctx.dropout_p = metadata_list, scale, dropout_p
        output, logsumexp = reduce(_merge_outputs, results)
        ctx.save_for_backward(output, logsumexp, *call_tensors)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        output, logsumexp, *call_tensors = ctx.saved_tensors
        grads_by_call, tensors_by_call = [], batched(call_tensors, len(call_tensors) // len(ctx.metadata_list))
        for metadata, (q, k, v, *rng_state) in zip(ctx.metadata_list, tensors_by_call, strict=True):
            grad_output = _gather_queries(grad_outputs[0], metadata)
            outputs = _gather_queries(output, metadata), _gather_queries(logsumexp, metadata, 1)
            args, kwargs = _get_operator_arguments(metadata, ctx.scale, ctx.dropout_p)
            grad_q, grad_k, grad_v = torch.ops.aten._flash_attention_backward(
                grad_output, q, k, v, *outputs, *args, *rng_state, **kwargs
            )
            grad_k, grad_v = _scatter_add_keys(grad_k, metadata, output), _scatter_add_keys(grad_v, metadata, output)
            grads_by_call.append((_scatter_queries(grad_q, metadata), grad_k, grad_v))
        return *(reduce(Tensor.add_, grads) for grads in zip(*grads_by_call, strict=True)), None, None, None
