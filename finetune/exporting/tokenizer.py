"""Conversion of a run's tokenizer to a transformers tokenizer."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers
from tokenizers.processors import TemplateProcessing

from finetune.jobs.model_spec import ModelSpec
from finetune.transforms import Tokenizer, Transform
from finetune.transforms.tokenizer import CONTROL_TOKENS

_BOS_PLACEHOLDER = "<bos>"
_MODEL_INPUT_NAMES = ["input_ids", "attention_mask"]
_QUOTE_REPLACEMENTS = {"[\u02bc\u2018-\u201b]": "'", "[\u201c-\u201f]": '"'}


def build_classifier_tokenizer(transform: Transform) -> Any:
    """Return a `PreTrainedTokenizerFast` that inserts the control ids of `transform`.

    The control tokens are not in its vocabulary, so no input text can produce them.
    """
    from transformers import PreTrainedTokenizerFast

    backend = _copy_backend(transform.tokenizer)
    start_token, delimiter_token, extract_token = CONTROL_TOKENS
    backend.post_processor = TemplateProcessing(
        single=[start_token, "$A", extract_token],
        pair=[start_token, "$A", delimiter_token, "$B", extract_token],
        special_tokens=list(zip(CONTROL_TOKENS, transform.tokenizer.control_ids, strict=True)),
    )
    # transformers pools at the last non-padding token, which is the extract token for any choice of pad token.
    special_tokens = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special_tokens[0] if special_tokens else backend.id_to_token(0),
        model_max_length=transform.max_length,
        truncation_side="left" if transform.truncation == "tail" else "right",
        model_input_names=_MODEL_INPUT_NAMES,
        split_special_tokens=True,
    )


def build_language_model_tokenizer(model_spec: ModelSpec) -> Any:
    """Return a `PreTrainedTokenizerFast` that prepends the BOS id of `model_spec`, as pre-training did."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = model_spec.tokenizer
    bos_id, eos_id = model_spec.bos_eos_ids
    backend = _copy_backend(tokenizer)
    backend.post_processor = TemplateProcessing(f"{_BOS_PLACEHOLDER} $A", special_tokens=[(_BOS_PLACEHOLDER, bos_id)])
    token_ids = {"bos_token": bos_id, "eos_token": eos_id, "pad_token": eos_id}
    special_tokens = {
        name: backend.id_to_token(token_id) for name, token_id in token_ids.items() if tokenizer.is_special(token_id)
    }
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=tokenizer.context,
        model_input_names=_MODEL_INPUT_NAMES,
        **special_tokens,
    )


def save_tokenizer(hf_tokenizer: Any, output_directory: Path) -> None:
    """Write the files of `hf_tokenizer` into `output_directory`. Raise `OSError` if that fails."""
    try:
        hf_tokenizer.save_pretrained(output_directory)
    except Exception as error:
        if type(error) is Exception:  # tokenizers raises the base class for I/O errors
            raise OSError(str(error)) from error
        raise


def _copy_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if tokenizer.fix_text:  # approximate `ftfy.fix_text` with NFC normalization and ASCII quotes
        quote_normalizers = [
            normalizers.Replace(tokenizers.Regex(pattern), replacement)
            for pattern, replacement in _QUOTE_REPLACEMENTS.items()
        ]
        backend.normalizer = normalizers.Sequence([normalizers.NFC(), *quote_normalizers, backend.normalizer])
    return backend
