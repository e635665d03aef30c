"""The transformer decoder: equation 2 of the GPT-1 paper.

Activations have shape [token_count, width], with no batch dimension. A sublayer's output remains a pending `update`
until the next norm, so that a backend can fuse the dropout, the residual addition and the norm.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from finetune.architecture.config import DecoderConfig, RotaryType
from finetune.model.attention import AttentionSpec
from finetune.model.backend import Backend
from finetune.model.batch import PackedBatch
from finetune.model.embedding import TokenEmbedding
from finetune.model.rotary import RotaryEmbedding, build_rotary_embeddings

Norm = nn.LayerNorm | nn.RMSNorm


@dataclass(frozen=True)
class ForwardContext:
    """The inputs that all blocks of one forward pass share."""

    backend: Backend
    batch: PackedBatch
    rotary_embeddings: dict[RotaryType, RotaryEmbedding]
    dropout_p: float
    checkpoint_activations: bool


def build_norm(config: DecoderConfig, width: int | None = None) -> nn.Module:
    norm_class = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return norm_class(width or config.width, config.norm_eps)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer_index: int) -> None:
        super().__init__()
        self.config, self.rotary_type = config, config.get_rotary_type(layer_index)
        pattern = config.get_attention_pattern(layer_index)
        self.spec = AttentionSpec(config.heads, config.kv_heads, config.attention_scale, pattern, layer_index)
        self.qkv = nn.Linear(config.width, sum(config.qkv_widths), config.qkv_bias)
        self.out = nn.Linear(config.qkv_widths[0], config.width, config.attention_out_bias)
        self.query_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.key_norm = build_norm(config, config.head_width) if config.qk_norm else None
        self.output_norm = build_norm(config) if config.sandwich_norm else None

    def forward(self, x: Tensor, context: ForwardContext, output_indices: Tensor | None) -> Tensor:
        backend = context.backend
        qkv = backend.apply_linear(self.qkv, x, fp32_bias=self.config.fp32_attention)
        qkv = qkv.unflatten(1, (-1, self.config.head_width))
        if self.query_norm and self.key_norm:
            q, k, v = self.spec.split_qkv(qkv)
            q, k = backend.apply_norm(self.query_norm, q, v.dtype), backend.apply_norm(self.key_norm, k, v.dtype)
            qkv = torch.cat([q, k, v], 1)
        if self.rotary_type != "none":
            qkv = backend.apply_rotary(qkv, context.rotary_embeddings[self.rotary_type], self.spec)
        with torch.autocast(x.device.type, enabled=False):  # attention runs in the dtype of qkv
            attention_output = backend.compute_attention(qkv, self.spec, context.batch, context.dropout_p)
        output = backend.apply_linear(self.out, _select_tokens(attention_output.flatten(1), output_indices))
        return backend.apply_norm(self.output_norm, output) if self.output_norm else output


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = nn.Linear(config.width, config.mlp_width, config.mlp_bias)
        self.gate = nn.Linear(config.width, config.mlp_width, config.mlp_bias) if config.gated_mlp else None
        self.down = nn.Linear(config.mlp_width, config.width, config.mlp_bias)
        self.output_norm = build_norm(config) if config.sandwich_norm else None

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        backend = context.backend
        activations = backend.compute_mlp_activations(x, self.up, self.gate, self.activation)
        output = backend.apply_linear(self.down, activations)
        return backend.apply_norm(self.output_norm, output) if self.output_norm else output


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, layer_index: int) -> None:
        super().__init__()
        self.config = config
        self.attention = Attention(config, layer_index)
        self.attention_norm = build_norm(config)
        self.mlp = MLP(config)
        self.mlp_norm = nn.Identity() if config.block == "parallel_one_norm" else build_norm(config)

    def forward(
        self, residual: Tensor | None, update: Tensor | None, context: ForwardContext, output_indices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Map the hidden states `residual + dropout(update)` to the next block's, in the same form."""
        forward = self._forward_post_norm if self.config.norm_position == "after" else self._forward_pre_norm
        if context.checkpoint_activations:
            return context.backend.run_checkpointed(forward, residual, update, context, output_indices)
        return forward(residual, update, context, output_indices)

    def _forward_post_norm(
        self, residual: Tensor | None, update: Tensor | None, context: ForwardContext, output_indices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """GPT-1: x = norm(x + attention(x)), then x = norm(x + mlp(x))."""
        backend, dropout_p = context.backend, context.dropout_p
        x = residual if update is None else backend.add_residual(residual, update, dropout_p)
        assert x is not None
        update = self.attention(x, context, output_indices)
        x = _select_tokens(x, output_indices)
        _, x = backend.add_and_normalize(x, update, dropout_p, self.attention_norm, keep_fp32=True)
        _, x = backend.add_and_normalize(x, self.mlp(x, context), dropout_p, self.mlp_norm, keep_fp32=True)
        return x, None

    def _forward_pre_norm(
        self, residual: Tensor | None, update: Tensor | None, context: ForwardContext, output_indices: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Sequential: x += attention(norm(x)), then x += mlp(norm(x)). Parallel: both sublayers read the same x."""
        backend, dropout_p = context.backend, context.dropout_p
        x, normalized = backend.add_and_normalize(residual, update, dropout_p, self.attention_norm)
        update = self.attention(normalized, context, output_indices)
        x = _select_tokens(x, output_indices)
        if self.config.block == "sequential":
            x, normalized = backend.add_and_normalize(x, update, dropout_p, self.mlp_norm)
            return x, self.mlp(normalized, context)
        if self.config.block == "parallel":
            x, normalized = backend.add_and_normalize(x, None, dropout_p, self.mlp_norm)
        else:
            normalized = _select_tokens(normalized, output_indices)
        return backend.add_residual(x, update, dropout_p), self.mlp(normalized, context)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, dropout_p: float = 0.0, backend: Backend | None = None) -> None:
        super().__init__()
        self.config, self.dropout_p, self.backend = config, dropout_p, backend or Backend()
        self.checkpoint_activations = False
        # The lowest layers that are frozen and run without dropout, so that their output can be cached.
        self.frozen_layer_count = 0
        self.tokens = TokenEmbedding(config, bias=config.output_bias and config.tied_output)
        position_shape = config.position_offset + config.context, config.width
        self.positions = nn.Parameter(torch.empty(position_shape)) if config.positions == "learned" else None
        self.blocks = nn.ModuleList(Block(config, layer_index) for layer_index in range(config.layers))
        self.final_norm = build_norm(config) if config.norm_position == "before" else None
        self.untied_output = None if config.tied_output else TokenEmbedding(config, config.output_bias)

    @property
    def output_embedding(self) -> TokenEmbedding:
        return self.untied_output or self.tokens

    @property
    def is_frozen(self) -> bool:
        return self.frozen_layer_count == len(self.blocks)

    def forward(self, batch: PackedBatch, output_indices: Tensor | None = None) -> Tensor:
        """Return the final hidden states. With `output_indices`, the last block computes only those tokens."""
        if batch.frozen_states is None:
            return self.backend.run_blocks(self.forward_blocks, self._embed_batch(batch), batch, output_indices)
        if self.is_frozen:
            assert output_indices is batch.last_token_indices
            return batch.frozen_states
        context = self._build_context(batch, self.training)
        return self._forward_from_layer(self.frozen_layer_count, batch.frozen_states, None, context, output_indices)

    def compute_frozen_states(self, batch: PackedBatch) -> Tensor:
        """Return the output of the frozen layers: for each token, or for each branch's last token if all are frozen."""
        if self.is_frozen:
            return self.forward(batch, batch.last_token_indices)
        return self._forward_frozen_layers(self._embed_batch(batch), self._build_context(batch, False))

    def forward_blocks(self, embeddings: Tensor, batch: PackedBatch, output_indices: Tensor | None) -> Tensor:
        context = self._build_context(batch, self.training and not self.is_frozen)
        if self.is_frozen or not self.frozen_layer_count:
            return self._forward_from_layer(0, None, embeddings, context, output_indices)
        frozen_states = self._forward_frozen_layers(embeddings, context)
        return self._forward_from_layer(self.frozen_layer_count, frozen_states, None, context, output_indices)

    def _embed_batch(self, batch: PackedBatch) -> Tensor:
        embeddings = self.backend.embed_tokens(self.tokens, batch.input_ids)
        if self.config.scale_embeddings:
            embeddings = embeddings * self.config.width**0.5
        if self.positions is not None:
            position_ids = batch.position_ids + self.config.position_offset
            embeddings = embeddings + self.backend.embed_positions(self.positions, position_ids)
        return embeddings

    def _build_context(self, batch: PackedBatch, is_training: bool) -> ForwardContext:
        rotary_embeddings = build_rotary_embeddings(batch.position_ids, self.config)
        dropout_p = self.dropout_p if is_training else 0.0
        return ForwardContext(
            self.backend, batch, rotary_embeddings, dropout_p, self.checkpoint_activations and is_training
        )

    def _forward_frozen_layers(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        context = replace(context, dropout_p=0.0, checkpoint_activations=False)
        residual, update = self.blocks[0](None, embeddings, context, None)
        for block in list(self.blocks)[1 : self.frozen_layer_count]:
            residual, update = block(residual, update, context, None)
        return residual if update is None else self.backend.add_residual(residual, update, 0.0)

    def _forward_from_layer(
        self,
        layer_index: int,
        residual: Tensor | None,
        update: Tensor | None,
        context: ForwardContext,
        output_indices: Tensor | None,
    ) -> Tensor:
        backend, dropout_p = context.backend, context.dropout_p
        *lower_blocks, last_block = list(self.blocks)[layer_index:]
        for block in lower_blocks:
            residual, update = block(residual, update, context, None)
        residual, update = last_block(residual, update, context, output_indices)
        if self.final_norm is None:
            assert residual is not None
            return residual
        _, hidden_states = backend.add_and_normalize(residual, update, dropout_p, self.final_norm, keep_fp32=True)
        return hidden_states


def _select_tokens(x: Tensor, indices: Tensor | None) -> Tensor:
    return x if indices is None else x.index_select(0, indices)
