"""Generates text from a pretrained model or a run."""

import os
from collections.abc import Iterator
from itertools import islice

from tokenizers.decoders import DecodeStream

from finetune.architecture.precisions import Precision
from finetune.backends.device import DeviceConfig
from finetune.console import log_warning
from finetune.data.labeled import cells
from finetune.errors import UserError
from finetune.inference.model_loading import load_frozen_decoder
from finetune.inference.sampling import Sampler, generate_tokens
from finetune.jobs.model_spec import ModelSpec


def generate(
    model: str | os.PathLike[str],
    prompt: str = "",
    *,
    tokens: int = 100,
    temperature: float = 1.0,
    top_p: float = 0.95,
    seed: int = 0,
    device: str = "auto",
    precision: Precision = "auto",
) -> str:
    """Sample a continuation of `prompt`.

    Args:
        model: A Hub id, a model directory or a run directory.
        prompt: The text to continue.
        tokens: The maximum number of new tokens. Generation also stops at the end-of-sequence token.
        temperature: The softmax temperature; 0 selects greedy decoding.
        top_p: The probability mass kept by nucleus sampling, in (0, 1].
        seed: The sampling seed.
        device: `auto`, `cuda`, `mps` or `cpu`.
        precision: The precision of matrix multiplications.

    Returns:
        The generated text, without the prompt.

    Raises:
        UserError: If an argument is out of range, or the model is not found or has no pretrained weights.
    """
    text_chunks = stream_generation(
        model,
        prompt,
        max_new_tokens=tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        device=device,
        precision=precision,
    )
    return "".join(text_chunks)


def stream_generation(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int,
    device: str,
    precision: Precision,
) -> Iterator[str]:
    """Return an iterator over the text that `generate` returns, one chunk per token.

    The arguments are validated and the model is loaded by this call, not on the first iteration.
    """
    sampler = Sampler(temperature, top_p, seed)
    device_config = DeviceConfig.from_options(device, precision)
    model_spec = ModelSpec(os.fspath(model))
    model_spec.reject_preset()
    if device_config.int8:
        raise UserError("precision=int8 supports only label prediction, not generation. Use precision=auto.")
    if max_new_tokens < 0:
        raise UserError(f"tokens must be at least 0, got {max_new_tokens}.")

    tokenizer = model_spec.tokenizer
    bos_id, eos_id = model_spec.bos_eos_ids
    prompt_ids = tokenizer.encode(cells.parse_text(prompt, "prompt", "The input", strip=False))
    input_ids = (model_spec.prompt_prefix_ids + prompt_ids) or [bos_id]
    if len(input_ids) > tokenizer.context:
        log_warning(f"The prompt has {len(input_ids):,} tokens, and is truncated to the last {tokenizer.context:,}.")
    decoder = load_frozen_decoder(model_spec, device_config)
    generated_ids = generate_tokens(decoder, device_config, input_ids, tokenizer.backend.get_vocab_size(), sampler)

    def decode_tokens() -> Iterator[str]:
        decode_stream = DecodeStream(prompt_ids)  # the prompt determines whether the first chunk starts with a space
        for token_id in islice(generated_ids, max_new_tokens):
            if token_id == eos_id and tokenizer.is_special(eos_id):
                return
            yield decode_stream.step(tokenizer.backend, token_id) or ""

    return decode_tokens()
