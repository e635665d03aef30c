"""Token embeddings, for the decoder's input or output."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.architecture.config import DecoderConfig
from finetune.transforms.tokenizer import CONTROL_TOKENS


class TokenEmbedding(nn.Module):
    """Control tokens have a separate parameter, so the pretrained matrix is never resized, and can be frozen."""

    mean_embedding: Tensor | None  # what `cast_centered` subtracted from each row of `weight`

    def __init__(self, config: DecoderConfig, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.control = nn.Parameter(torch.empty(len(CONTROL_TOKENS), config.width))
        self.bias = nn.Parameter(torch.empty(config.vocab_size)) if bias else None
        self.control_bias = nn.Parameter(torch.empty(len(CONTROL_TOKENS))) if bias else None
        self.register_buffer("mean_embedding", None, persistent=False)

    def forward(self, input_ids: Tensor, sparse_grad: bool = False) -> Tensor:
        vocab_size = len(self.weight)
        text_embeddings = F.embedding(input_ids.clamp(max=vocab_size - 1), self.weight, sparse=sparse_grad)
        if self.mean_embedding is not None:
            text_embeddings = text_embeddings + self.mean_embedding
        control_embeddings = F.embedding((input_ids - vocab_size).clamp(min=0), self.control)
        return torch.where((input_ids < vocab_size)[:, None], text_embeddings, control_embeddings)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return fp32 logits of the text tokens. `mean_embedding` is omitted, since it does not affect the softmax."""
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits = F.linear(hidden_states.to(self.weight.dtype), self.weight).float()
        return logits if self.bias is None else logits + self.bias

    def concatenate_biases(self) -> Tensor | None:
        """Return the output bias of the text tokens, followed by that of the control tokens."""
        if self.bias is None or self.control_bias is None:
            return None
        return torch.cat([self.bias, self.control_bias])

    @torch.no_grad()
    def cast_centered(self, dtype: torch.dtype) -> None:
        """Store a frozen `weight` in `dtype`. Its mean row stays in fp32, since rounding it would distort logits."""
        self.mean_embedding = self.weight.mean(0)
        self.weight = nn.Parameter(self.weight.sub_(self.mean_embedding).to(dtype), requires_grad=False)


def get_control_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the control-token parameters of every `TokenEmbedding` in `model`."""
    embeddings = [module for module in model.modules() if isinstance(module, TokenEmbedding)]
    parameters = [parameter for embedding in embeddings for parameter in (embedding.control, embedding.control_bias)]
    return {parameter for parameter in parameters if parameter is not None}
