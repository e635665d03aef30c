"""Autograd functions for the decoder's operations on CUDA.

Parameters are passed to `apply` so that autograd schedules the backward pass, but are kept on `ctx` as objects: the
`ParameterStore` finds their 16-bit copies and gradients by identity, which activation checkpointing does not preserve
for saved tensors.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.architecture.config import Activation
from finetune.backends.cuda.attention_ranges import get_attention_ranges
from finetune.backends.cuda.kernels.activation import run_activation_backward, run_activation_forward
from finetune.backends.cuda.kernels.add_norm import NormParameters, run_add_norm_backward, run_add_norm_forward
from finetune.backends.cuda.kernels.attention import run_attention_backward, run_attention_forward
from finetune.backends.cuda.kernels.random import DropoutState
from finetune.backends.cuda.kernels.reductions import scatter_add_rows, sort_ids, sum_rows
from finetune.backends.cuda.kernels.rotary import run_rotary
from finetune.backends.cuda.parameter_store import ParameterStore
from finetune.model.attention import AttentionSpec
from finetune.model.batch import PackedBatch
from finetune.model.embedding import TokenEmbedding
from finetune.model.quantization import QuantizedLinear
from finetune.model.rotary import RotaryEmbedding

Gradients = tuple[Tensor | None, ...]


def matmul_to_fp32(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Write or add `a @ b` to the fp32 `out`, without rounding the result to the dtype of the operands."""
    options: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
    if accumulate:
        torch.addmm(out, a, b, out=out, **options)
    else:
        torch.mm(a, b, out=out, **options)


def _get_weight(layer: nn.Linear, store: ParameterStore) -> Tensor:
    return layer.dequantize() if isinstance(layer, QuantizedLinear) else store.get_compute_weight(layer.weight)


class Linear(torch.autograd.Function):
    """A linear layer and its LoRA adapter.

    The low-rank term is written first and the main matmul accumulates onto it, so adding the two costs no extra pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        lora_scale: float,
        fp32_bias: bool,
        layer: nn.Linear,
        store: ParameterStore,
    ) -> Tensor:
        x, low_rank = x.to(store.dtype), None
        fused_bias = None if bias is None or fp32_bias else store.get_compute_weight(bias)
        if lora_a is None or lora_b is None:
            output = F.linear(x, _get_weight(layer, store), fused_bias)
        else:
            low_rank = F.linear(x, store.get_compute_weight(lora_a)).mul_(lora_scale)
            output = F.linear(low_rank, store.get_compute_weight(lora_b), fused_bias)
            output.addmm_(x, _get_weight(layer, store).T)
        ctx.layer, ctx.store, ctx.parameters, ctx.lora_scale = layer, store, (weight, bias, lora_a, lora_b), lora_scale
        ctx.save_for_backward(x if weight.requires_grad or lora_a is not None else None, low_rank)
        return output + bias if fp32_bias and bias is not None else output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        (x, low_rank), (weight, bias, lora_a, lora_b), store = ctx.saved_tensors, ctx.parameters, ctx.store
        grad_output = grad_outputs[0].contiguous()
        grad_bias = store.write_gradient(bias, sum_rows, grad_output)
        grad_output = grad_output.to(store.dtype)
        grad_weight = store.write_gradient(weight, matmul_to_fp32, grad_output.T, x)
        grad_x = grad_lora_a = grad_lora_b = None
        if lora_a is not None:
            grad_low_rank = (grad_output @ store.get_compute_weight(lora_b)).mul_(ctx.lora_scale)
            grad_lora_a = store.write_gradient(lora_a, matmul_to_fp32, grad_low_rank.T, x)
            grad_lora_b = store.write_gradient(lora_b, matmul_to_fp32, grad_output.T, low_rank)
            if ctx.needs_input_grad[0]:
                grad_x = grad_low_rank @ store.get_compute_weight(lora_a)
                grad_x.addmm_(grad_output, _get_weight(ctx.layer, store))
        elif ctx.needs_input_grad[0]:
            grad_x = grad_output @ _get_weight(ctx.layer, store)
        return grad_x, grad_weight, grad_bias, grad_lora_a, grad_lora_b, None, None, None, None


class AddNorm(torch.autograd.Function):
    """Returns `x = residual + dropout(update)`, and `norm(x)` or None."""

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor | None,
        update: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dropout: DropoutState,
        normalized_dtype: torch.dtype,
        store: ParameterStore,
    ) -> tuple[Tensor, Tensor | None]:
        norm = None if weight is None else NormParameters(weight, bias, eps)
        x, normalized = run_add_norm_forward(residual, update, dropout, norm, normalized_dtype)
        ctx.norm, ctx.dropout, ctx.store = norm, dropout, store
        ctx.update_dtype = None if update is None else update.dtype
        ctx.save_for_backward(x if norm else None)
        ctx.set_materialize_grads(False)
        return x, normalized

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Gradients:
        (x,), norm, store = ctx.saved_tensors, ctx.norm, ctx.store
        grad_x, grad_normalized = (None if grad is None else grad.contiguous() for grad in grad_outputs)
        template = x if norm else grad_x
        assert template is not None
        needs_grad_residual, needs_grad_update = ctx.needs_input_grad[:2]
        grad_residual = torch.empty_like(template) if needs_grad_residual and norm else None
        grad_update = torch.empty_like(template, dtype=ctx.update_dtype) if needs_grad_update else None
        partial_sums = run_add_norm_backward(x, grad_x, grad_normalized, ctx.dropout, norm, grad_residual, grad_update)
        grad_weight = grad_bias = None
        if partial_sums is not None:
            grad_weight = store.write_gradient(norm.weight, sum_rows, partial_sums[:, 0])
            grad_bias = store.write_gradient(norm.bias, sum_rows, partial_sums[:, 1])
        if needs_grad_residual and not norm:
            grad_residual = grad_x
        return grad_residual, grad_update, grad_weight, grad_bias, None, None, None, None


class GatedActivation(torch.autograd.Function):
    """Returns `activation(x) * factor`, where `factor` may be None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x, factor)
        return run_activation_forward(x, factor, activation)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        x, factor = ctx.saved_tensors
        return *run_activation_backward(grad_outputs[0].contiguous(), x, factor, ctx.activation), None


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotary: RotaryEmbedding, rotated_head_count: int) -> Tensor:
        ctx.rotary, ctx.rotated_head_count = rotary, rotated_head_count
        return run_rotary(qkv, rotary, rotated_head_count)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        return run_rotary(grad_outputs[0].contiguous(), ctx.rotary, ctx.rotated_head_count, inverse=True), None, None


class Attention(torch.autograd.Function):
    """The backward pass does not support a KV cache."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout: DropoutState) -> Tensor:
        q, k, v = spec.split_qkv(qkv)
        all_ranges, kv_cache = get_attention_ranges(batch, spec.pattern), batch.kv_cache
        past_k, past_v = kv_cache.layers.get(spec.layer_index, (k, v)) if kv_cache else (k, v)
        key_sets = [(past_k, past_v, ranges) if ranges.reads_kv_cache else (k, v, ranges) for ranges in all_ranges]
        output, logsumexp = run_attention_forward(q, key_sets, spec.scale, dropout)
        if kv_cache and not kv_cache.is_frozen:
            kv_cache.update(spec.layer_index, k, v)
        ctx.all_ranges, ctx.scale, ctx.dropout = all_ranges, spec.scale, dropout
        ctx.save_for_backward(qkv, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        qkv, output, logsumexp = ctx.saved_tensors
        grad_output = grad_outputs[0].contiguous()
        grad_qkv = run_attention_backward(grad_output, qkv, output, logsumexp, ctx.all_ranges, ctx.scale, ctx.dropout)
        return grad_qkv, None, None, None


class Embedding(torch.autograd.Function):
    """A lookup in `weight`, or through a `TokenEmbedding`, whose backward pass is deterministic."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        control: Tensor | None,
        ids: Tensor,
        embedding: TokenEmbedding | None,
        store: ParameterStore,
    ) -> Tensor:
        ctx.weight, ctx.control, ctx.ids, ctx.store = weight, control, ids, store
        return embedding(ids) if embedding else F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Gradients:
        inputs = grad_outputs[0].contiguous(), *sort_ids(ctx.ids)
        grad_weight = ctx.store.write_gradient(ctx.weight, scatter_add_rows, *inputs)
        scatter_control_rows = partial(scatter_add_rows, first_id=len(ctx.weight))
        return grad_weight, ctx.store.write_gradient(ctx.control, scatter_control_rows, *inputs), None, None, None
