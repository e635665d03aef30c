"""The CUDA backend: cuBLAS for matmuls, and Triton kernels for everything between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.architecture.config import Activation
from finetune.backends.cuda import functions
from finetune.backends.cuda.kernels.random import DropoutState
from finetune.backends.cuda.lm_loss import LinearCrossEntropy
from finetune.backends.cuda.parameter_store import ParameterStore
from finetune.model.attention import AttentionSpec
from finetune.model.backend import Backend
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.embedding import TokenEmbedding
from finetune.model.lora import split_adapter
from finetune.model.rotary import RotaryEmbedding

SEED_MODULUS = 2**31


class TritonBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.store = ParameterStore(dtype)  # `CUDAGraphStepRunner` sets its own while it computes gradients
        self.seed = torch.zeros(1, dtype=torch.int32, device=device)
        self.dropout_offset = 0

    def seed_dropout(self, seed: int, device: torch.device) -> None:
        self.seed.fill_(seed % SEED_MODULUS)
        self.dropout_offset = 0

    def _advance_dropout_state(self, dropout_p: float) -> DropoutState:
        self.dropout_offset += dropout_p > 0
        return DropoutState(self.seed, self.dropout_offset, dropout_p)

    def run_checkpointed(self, function: Callable[..., Any], *args: Any) -> Any:
        dropout_offset = self.dropout_offset

        def run_from_offset(*args: Any) -> Any:
            self.dropout_offset = dropout_offset
            return function(*args)

        return checkpoint(run_from_offset, *args, use_reentrant=False, preserve_rng_state=False)

    def apply_dropout(self, x: Tensor, dropout_p: float) -> Tensor:
        return self.add_residual(None, x, dropout_p) if dropout_p else x

    def embed_tokens(self, embedding: TokenEmbedding, input_ids: Tensor) -> Tensor:
        return functions.Embedding.apply(embedding.weight, embedding.control, input_ids, embedding, self.store)

    def embed_positions(self, weight: Tensor, position_ids: Tensor) -> Tensor:
        return functions.Embedding.apply(weight, None, position_ids, None, self.store)

    def apply_linear(self, layer: nn.Module, x: Tensor, fp32_bias: bool = False) -> Tensor:
        """Without a bias the output stays in 16 bits: the attention kernel accumulates its scores in fp32 anyway."""
        base_layer, adapter = split_adapter(layer)
        lora_arguments = adapter or (None, None, 0.0)
        weight, bias = base_layer.weight, base_layer.bias
        return functions.Linear.apply(x, weight, bias, *lora_arguments, fp32_bias, base_layer, self.store)

    def compute_mlp_activations(
        self, x: Tensor, up: nn.Module, gate: nn.Module | None, activation: Activation
    ) -> Tensor:
        if gate is None:
            return functions.GatedActivation.apply(self.apply_linear(up, x), None, activation)
        return functions.GatedActivation.apply(self.apply_linear(gate, x), self.apply_linear(up, x), activation)

    def add_residual(self, residual: Tensor | None, update: Tensor, dropout_p: float) -> Tensor:
        dropout = self._advance_dropout_state(dropout_p)
        return functions.AddNorm.apply(residual, update, None, None, 0.0, dropout, self.dtype, self.store)[0]

    def add_and_normalize(
        self,
        residual: Tensor | None,
        update: Tensor | None,
        dropout_p: float,
        norm: nn.Module,
        keep_fp32: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return self._run_add_norm(residual, update, dropout_p, norm, torch.float32 if keep_fp32 else self.dtype)

    def _run_add_norm(
        self, residual: Tensor | None, update: Tensor | None, dropout_p: float, norm: nn.Module, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        bias = norm.bias if isinstance(norm, nn.LayerNorm) else None
        dropout = self._advance_dropout_state(dropout_p)
        return functions.AddNorm.apply(residual, update, norm.weight, bias, norm.eps, dropout, dtype, self.store)

    def apply_norm(self, norm: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        _, normalized = self._run_add_norm(None, x.flatten(0, -2).contiguous(), 0.0, norm, dtype)
        return normalized.view(x.shape)

    def apply_rotary(self, qkv: Tensor, rotary: RotaryEmbedding, spec: AttentionSpec) -> Tensor:
        return functions.Rotary.apply(qkv, rotary, spec.head_count + spec.kv_head_count)

    def compute_attention(self, qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout_p: float) -> Tensor:
        return functions.Attention.apply(qkv, spec, batch, self._advance_dropout_state(dropout_p))

    def compute_lm_loss(
        self, hidden_states: Tensor, embedding: TokenEmbedding, targets: NextTokenTargets, include_control: bool = True
    ) -> Tensor:
        if not len(targets.weights):  # every sequence has a single token
            return hidden_states[:0].sum()
        parameters = embedding.weight, embedding.control, embedding.bias, embedding.control_bias
        options = include_control, torch.is_grad_enabled(), self.store
        with torch.autocast(hidden_states.device.type, enabled=False):
            return LinearCrossEntropy.apply(hidden_states, embedding, targets, *options, *parameters)
