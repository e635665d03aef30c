"""The operations that the model is built from, in plain PyTorch.

`Backend` is both the interface and the reference implementation. The subclasses in `finetune.backends` override
operations with faster equivalents, and tests compare each with this class.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from finetune.architecture.config import Activation
from finetune.model.attention import AttentionSpec, compute_reference_attention
from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.embedding import TokenEmbedding
from finetune.model.lora import split_adapter
from finetune.model.quantization import QuantizedLinear
from finetune.model.rotary import RotaryEmbedding

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the default generators of the CPU and of `device`. `torch.manual_seed` is slower, and seeds every device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Backend:
    def seed_dropout(self, seed: int, device: torch.device) -> None:
        """Make the following dropout masks a function of `seed`."""
        seed_generators(seed, device)

    def apply_dropout(self, x: Tensor, dropout_p: float) -> Tensor:
        return F.dropout(x, dropout_p) if dropout_p else x

    def embed_tokens(self, embedding: TokenEmbedding, input_ids: Tensor) -> Tensor:
        return embedding(input_ids)

    def embed_positions(self, weight: Tensor, position_ids: Tensor) -> Tensor:
        return F.embedding(position_ids, weight)

    def matmul(self, layer: nn.Linear, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ layer.weight.T + bias`."""
        return layer.matmul(x, bias) if isinstance(layer, QuantizedLinear) else F.linear(x, layer.weight, bias)

    def apply_linear(self, layer: nn.Module, x: Tensor, fp32_bias: bool = False) -> Tensor:
        """Apply a linear `layer`, with its LoRA adapter if it has one.

        With `fp32_bias`, the bias is added in fp32: Pythia's query and key biases are so large that a bf16 sum would
        lose the matmul's result to rounding error.
        """
        base_layer, adapter = split_adapter(layer)
        output = self.matmul(base_layer, x, None if fp32_bias else base_layer.bias)
        if fp32_bias:
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            output = output if base_layer.bias is None else output + base_layer.bias
        if adapter:
            lora_update = F.linear(F.linear(x, adapter.lora_a) * adapter.scale, adapter.lora_b)
            output = (output + lora_update).to(output.dtype)
        return output

    def compute_mlp_activations(
        self, x: Tensor, up: nn.Module, gate: nn.Module | None, activation: Activation
    ) -> Tensor:
        """Return `activation(up(x))`, or `activation(gate(x)) * up(x)` in a gated MLP."""
        if gate is None:
            return ACTIVATIONS[activation](self.apply_linear(up, x))
        return ACTIVATIONS[activation](self.apply_linear(gate, x)) * self.apply_linear(up, x)

    def add_residual(self, residual: Tensor | None, update: Tensor, dropout_p: float) -> Tensor:
        """Return `residual + dropout(update)`."""
        update = self.apply_dropout(update, dropout_p)
        return update if residual is None else residual + update

    def add_and_normalize(
        self,
        residual: Tensor | None,
        update: Tensor | None,
        dropout_p: float,
        norm: nn.Module,
        keep_fp32: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return `x = residual + dropout(update)` and `norm(x)`. Either addend may be None.

        Unless `keep_fp32` is set, `norm(x)` is read only by matmuls, so a backend may return it in their dtype.
        """
        x = residual if update is None else self.add_residual(residual, update, dropout_p)
        assert x is not None
        return x, norm(x)

    def apply_norm(self, norm: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Normalize the last dimension of `x` in fp32, and return the result in `dtype`."""
        return norm(x.float()).to(dtype)

    def apply_rotary(self, qkv: Tensor, rotary: RotaryEmbedding, spec: AttentionSpec) -> Tensor:
        """Rotate the query and key heads of `qkv`, of shape [token_count, head_count + 2 * kv_head_count, head_dim]."""
        qk, v = qkv.split([spec.head_count + spec.kv_head_count, spec.kv_head_count], 1)
        return torch.cat([rotary.rotate_heads(qk), v], 1)

    def compute_attention(self, qkv: Tensor, spec: AttentionSpec, batch: PackedBatch, dropout_p: float) -> Tensor:
        """Return the attention output, [token_count, head_count, head_dim], and update the batch's KV cache."""
        return compute_reference_attention(qkv, spec, batch, dropout_p)

    def compute_lm_loss(
        self, hidden_states: Tensor, embedding: TokenEmbedding, targets: NextTokenTargets, include_control: bool = True
    ) -> Tensor:
        """Return the weighted sum of the next-token cross-entropies: equation 1 of the GPT-1 paper.

        Without `include_control`, the softmax is over the text tokens alone.
        """
        weight = embedding.weight if embedding.mean_embedding is None else embedding.weight + embedding.mean_embedding
        weight = torch.cat([weight, embedding.control])
        logits = F.linear(hidden_states[targets.source_indices], weight, embedding.concatenate_biases())
        if not include_control:
            logits = logits[:, : len(embedding.weight)]
        return (F.cross_entropy(logits, targets.target_ids, reduction="none") * targets.weights).sum()

    def run_blocks(
        self, forward: Callable[..., Tensor], embeddings: Tensor, batch: PackedBatch, output_indices: Tensor | None
    ) -> Tensor:
        """Call `Decoder.forward_blocks`, given as `forward`."""
        return forward(embeddings, batch, output_indices)

    def run_checkpointed(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, and recompute its activations in the backward pass with the same dropout masks."""
        return checkpoint(function, *args, use_reentrant=False)
