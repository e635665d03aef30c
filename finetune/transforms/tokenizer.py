"""Tokenizes text as in the model's pre-training, and defines the three control tokens."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import tokenizers

from finetune.errors import UserError
from finetune.hub import ModelFiles

CONTROL_TOKENS = ("<start>", "<delimiter>", "<extract>")

# These tokenizers reserve tokens such as <think> and <unused0> without flagging them as special, so text would match.
_MODEL_TYPES_WITH_RESERVED_TOKENS = ("mistral", "qwen2", "qwen3", "smollm3", "gemma3_text")
_RESERVED_TOKEN_PATTERN = re.compile(r"<\S+>|\[\S+\]")

# GPT-1's corpus was pre-tokenized by spaCy. `_GPT1_WORD_PATTERN` matches the same words, in lowercase text.
_CLITIC_PATTERN = r"(?:s|m|d|ll|re|ve)\b"
_GPT1_WORD_PATTERN = "|".join(
    [
        r"\n",
        r"\p{L}+(?=n't\b)|n't\b",  # do n't
        rf"'{_CLITIC_PATTERN}",  # it 's
        r"can(?=not\b)|gon(?=na\b)|got(?=ta\b)",
        r"(?:mrs?|ms|dr|prof|st|jr|inc|corp|ltd|vs)\.|(?:\p{L}\.){2,}",  # mr.  u.s.
        r"\d+(?:[.:]\d+)+",  # 3.5  10:30
        rf"[\p{{L}}\p{{M}}\p{{N}}]+(?:'(?!{_CLITIC_PATTERN})\p{{L}}+)*",  # o'clock
        r"(\S)\1*",  # ...  --
    ]
)
_GPT1_PUNCTUATION_REPLACEMENTS = {"[—–―]": "-", "…": "...", "´": "'"}


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer. The control ids follow the model's last embedding row, so no text can produce them.

    Args:
        backend: The tokenizer, whose truncation, padding and special-token parsing are disabled in place.
        vocab_size: The number of rows in the model's embedding.
        context: The model's context length.
        fix_text: Whether to clean each text with ftfy first, as GPT-1's corpus was.
        encoding_cache: The token ids of texts that `with_encoding_cache` has tokenized.
    """

    backend: tokenizers.Tokenizer
    vocab_size: int
    context: int
    fix_text: bool
    encoding_cache: Mapping[str, list[int]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.backend.encode_special_tokens = True  # a literal <|endoftext|> stays text
        self.backend.no_truncation()
        self.backend.no_padding()

    def __setstate__(self, state: dict[str, object]) -> None:
        """Configure the backend again, since pickling it loses `encode_special_tokens`."""
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def from_pretrained(cls, model: str | Path | ModelFiles) -> Self:
        """Load the tokenizer of a pretrained model.

        Args:
            model: A Hub id, a model directory, or their resolved files.

        Returns:
            The tokenizer.

        Raises:
            UserError: If the model's config or tokenizer files are missing or invalid.
        """
        files = model if isinstance(model, ModelFiles) else ModelFiles.resolve(model)
        config = files.config
        context_length = config.get("n_positions") or config.get("max_position_embeddings")
        if not context_length or "vocab_size" not in config:
            raise UserError(
                f"model: the config.json of '{files.name}' must have vocab_size, and a context length in "
                "n_positions or max_position_embeddings."
            )
        backend = _load_backend(files)
        is_gpt1 = config.get("model_type") == "openai-gpt"
        if is_gpt1:
            _configure_gpt1_preprocessing(backend)
        if config.get("model_type") in _MODEL_TYPES_WITH_RESERVED_TOKENS:
            backend = _exclude_reserved_tokens(backend)
        return cls(backend, config["vocab_size"], context_length, fix_text=is_gpt1)

    @property
    def control_ids(self) -> range:
        """The ids of start, delimiter and extract."""
        return range(self.vocab_size, self.vocab_size + len(CONTROL_TOKENS))

    def encode(self, text: str) -> list[int]:
        """Tokenize one text.

        Args:
            text: The text.

        Returns:
            Its token ids, without special tokens.

        Raises:
            UserError: If `text` is not a string, or a token id is outside the model's vocabulary.
        """
        if isinstance(text, str) and text in self.encoding_cache:
            return list(self.encoding_cache[text])
        token_ids = self.backend.encode(self._preprocess_text(text), add_special_tokens=False).ids
        self._validate_token_ids(token_ids)
        return token_ids

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """Tokenize texts on all CPU cores, several times faster than `encode` does.

        Args:
            texts: The texts.

        Returns:
            The token ids of each text, without special tokens.

        Raises:
            UserError: If a text is not a string, or a token id is outside the model's vocabulary.
        """
        encodings = self.backend.encode_batch_fast(list(map(self._preprocess_text, texts)), add_special_tokens=False)
        token_lists = [encoding.ids for encoding in encodings]
        self._validate_token_ids(chain.from_iterable(token_lists))
        return token_lists

    def with_encoding_cache(self, texts: Iterable[str]) -> Self:
        """Return a copy whose `encode` looks up `texts`, which are tokenized now in one batch."""
        unique_texts = list(set(texts))
        return replace(self, encoding_cache=dict(zip(unique_texts, self.encode_batch(unique_texts), strict=True)))

    def get_last_token_id(self, text: str) -> int:
        """Return the id of the last token of `text`, or 0 if it has no tokens."""
        token_ids = self.encode(text)
        return token_ids[-1] if token_ids else 0

    def is_special(self, token_id: int) -> bool:
        """Return whether `token_id` is one of the tokenizer's special tokens, such as <|endoftext|>."""
        added_token = self.backend.get_added_tokens_decoder().get(token_id)
        return added_token is not None and added_token.special

    def convert_ids_to_tokens(self, token_ids: list[int]) -> list[str]:
        """Return the vocabulary entry or the control token's name for each of `token_ids`."""
        control_tokens = dict(zip(self.control_ids, CONTROL_TOKENS, strict=True))
        return [control_tokens.get(token_id) or str(self.backend.id_to_token(token_id)) for token_id in token_ids]

    def _validate_token_ids(self, token_ids: Iterable[int]) -> None:
        max_token_id = max(token_ids, default=0)
        if max_token_id >= self.vocab_size:
            raise UserError(
                f"The tokenizer returned token id {max_token_id}, but the model's vocab_size is {self.vocab_size}. "
                "Use the tokenizer files of this model."
            )

    def _preprocess_text(self, text: str) -> str:
        if not isinstance(text, str):
            if isinstance(text, Mapping):
                raise UserError("Expected text, got a row. Use dataset.map(transform.encode_batch, batched=True).")
            raise UserError(f"Expected text as a string, got {text!r}.")
        if not self.fix_text:
            return text
        import ftfy

        return ftfy.fix_text(text)


def read_tokenizer_file(path: Path) -> tokenizers.Tokenizer:
    """Load the tokenizer.json at `path`. Raise `UserError` if it is missing or corrupt."""
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no more specific type
        raise UserError(f"{path} is missing or corrupt: {error}") from error


def _load_backend(files: ModelFiles) -> tokenizers.Tokenizer:
    path = files.fetch_first_file("tokenizer.json", "vocab.json")
    if path and path.name == "tokenizer.json":
        return read_tokenizer_file(path)
    if not (path and files.fetch_file("merges.txt")):
        raise UserError(f"model: '{files.name}' has neither tokenizer.json nor vocab.json with merges.txt.")
    files.fetch_file("tokenizer_config.json")  # defines the special tokens and add_bos_token
    from transformers import AutoTokenizer  # imported lazily, since it takes seconds

    return AutoTokenizer.from_pretrained(files.directory, trust_remote_code=False).backend_tokenizer


def _exclude_reserved_tokens(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy in which bracketed added tokens are special, and no BPE merge produces a special token."""
    state = json.loads(backend.to_str())
    for token in state["added_tokens"]:
        token["special"] |= bool(_RESERVED_TOKEN_PATTERN.fullmatch(token["content"]))
    special_tokens = {token["content"] for token in state["added_tokens"] if token["special"]}
    if state["model"]["type"] == "BPE":
        state["model"]["merges"] = [pair for pair in state["model"]["merges"] if "".join(pair) not in special_tokens]
    return tokenizers.Tokenizer.from_str(json.dumps(state))


def _configure_gpt1_preprocessing(backend: tokenizers.Tokenizer) -> None:
    """Replace the published tokenizer's BERT-style preprocessing, which produces `don ' t` and strips accents."""
    normalizers = tokenizers.normalizers
    replacements = [
        normalizers.Replace(tokenizers.Regex(pattern), replacement)
        for pattern, replacement in _GPT1_PUNCTUATION_REPLACEMENTS.items()
    ]
    backend.normalizer = normalizers.Sequence([*replacements, normalizers.Lowercase()])
    word_regex = tokenizers.Regex(_GPT1_WORD_PATTERN)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(word_regex, "removed", invert=True)
