"""Loads a transformers model, with default or tuned settings."""

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

VOCAB_SIZE_MULTIPLE = 64  # cuBLAS's fastest kernels need aligned dimensions
UNMASKED_SDPA = "unmasked_sdpa"

# transformers builds no mask for an attention implementation that has no registered mask function. With "sdpa" it
# builds one under torch.compile, which disables the flash kernel. Right-padded causal batches need no mask.
transformers.AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)


def get_compute_dtype(device: str, precision: str) -> torch.dtype:
    """Return the matmul dtype for a `train.precision` value; `auto` is bf16 where `device` has it natively."""
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def load_model(
    name: str, vocab_size: int, dropout_p: float, is_tuned: bool, device: str, dtype: torch.dtype
) -> transformers.PreTrainedModel:
    """Load a causal language model without a KV cache.

    Args:
        name: A Hub id or a model directory.
        vocab_size: The embedding's row count, control tokens included. On a GPU it is rounded up for alignment.
        dropout_p: The probability of every dropout layer.
        is_tuned: Use fused GELU, and SDPA without a mask where the architecture supports SDPA.
        device: The device of the weights.
        dtype: The dtype of the weights.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    for option in config.to_dict():
        if option.endswith(("pdrop", "dropout")):
            setattr(config, option, dropout_p)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype).to(device)
    model.resize_token_embeddings(vocab_size, VOCAB_SIZE_MULTIPLE if device == "cuda" else None, mean_resizing=False)
    if is_tuned:
        if model.config._attn_implementation == "sdpa":
            model.config._attn_implementation = UNMASKED_SDPA
        for module in model.modules():
            if isinstance(getattr(module, "act", None), transformers.activations.NewGELUActivation):
                module.act = torch.nn.GELU("tanh")
    return model
