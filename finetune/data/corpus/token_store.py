"""A memory-mapped, content-addressed disk cache of tokenized documents."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from filelock import FileLock

from finetune.data.corpus.documents import DocumentChunk
from finetune.errors import UserError
from finetune.transforms import Tokenizer

TOKENIZER_BATCH_CHARACTERS = 2**20
_TOKENS_FILE = "tokens.bin"
_DOCUMENTS_FILE = "documents.bin"
_DOCUMENT_DTYPE = np.dtype([("end", "<i8"), ("digest", "<u8")])

_TokenizedChunk = tuple[list[int], DocumentChunk]


def get_cache_directory() -> Path:
    """Return the directory of the token cache, which `FINETUNE_CACHE` overrides."""
    return Path(os.environ.get("FINETUNE_CACHE") or Path.home() / ".cache" / "gpt-finetune")


@dataclass(frozen=True)
class TokenStore:
    """The token ids of a corpus."""

    tokens: np.ndarray  # all documents concatenated, each between its BOS and EOS ids
    documents: np.ndarray  # for each document, its `end` offset in `tokens` and a `digest` of its ids

    @classmethod
    def load_or_build(
        cls,
        read_chunks: Callable[[], Iterable[DocumentChunk]],
        source_name: str,
        tokenizer: Tokenizer,
        bos_eos_ids: tuple[int, int],
    ) -> Self:
        """Load a corpus from the cache, tokenizing it first on a cache miss.

        Args:
            read_chunks: Called once to compute the cache key, and again on a cache miss.
            source_name: The source's name in error messages.
            tokenizer: The tokenizer, which is part of the cache key.
            bos_eos_ids: The ids written before and after each document.

        Raises:
            UserError: If the source is empty or changes between reads, or the cache is not writable.
        """
        dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
        tokenizer_settings = (
            f"{tokenizer.backend.to_str()} {tokenizer.fix_text} {tokenizer.vocab_size} {bos_eos_ids}".encode()
        )
        cache_keys = []

        def read_and_hash() -> Iterator[DocumentChunk]:
            digest = hashlib.sha256(tokenizer_settings)
            for chunk in read_chunks():
                digest.update(f"{len(chunk.text)} {chunk.is_last} {chunk.text}".encode())
                yield chunk
            cache_keys.append(digest.hexdigest())
            if cache_keys[-1] != cache_keys[0]:
                raise UserError(f"{source_name} changed while it was being read. Try again.")

        chunk_count = sum(1 for _ in read_and_hash())
        if not chunk_count:
            raise UserError(f"{source_name} contains no text.")
        directory = get_cache_directory() / cache_keys[0]
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_suffix(".lock")):  # only one process tokenizes
                if not _is_complete(directory, dtype):
                    _write_store(directory, _tokenize_chunks(read_and_hash(), tokenizer), dtype, bos_eos_ids)
        except OSError as error:
            raise UserError(
                f"Cannot tokenize {source_name} into {directory.parent}: {error}. "
                "Set FINETUNE_CACHE to another directory."
            ) from error
        tokens = np.memmap(directory / _TOKENS_FILE, dtype, "r")
        return cls(tokens, np.fromfile(directory / _DOCUMENTS_FILE, _DOCUMENT_DTYPE))


def _is_complete(directory: Path, dtype: np.dtype) -> bool:
    try:
        token_count = int(np.fromfile(directory / _DOCUMENTS_FILE, _DOCUMENT_DTYPE)["end"][-1])
        return token_count * dtype.itemsize == (directory / _TOKENS_FILE).stat().st_size
    except (FileNotFoundError, IndexError):
        return False


def _tokenize_chunks(chunks: Iterable[DocumentChunk], tokenizer: Tokenizer) -> Iterator[_TokenizedChunk]:
    def tokenize_batch(batch: list[DocumentChunk]) -> Iterator[_TokenizedChunk]:
        return zip(tokenizer.encode_batch(chunk.text for chunk in batch), batch, strict=True)

    batch = []
    character_count = 0
    for chunk in chunks:
        batch.append(chunk)
        character_count += len(chunk.text)
        if character_count >= TOKENIZER_BATCH_CHARACTERS:
            yield from tokenize_batch(batch)
            batch, character_count = [], 0
    yield from tokenize_batch(batch)


def _write_store(
    directory: Path, tokenized_chunks: Iterable[_TokenizedChunk], dtype: np.dtype, bos_eos_ids: tuple[int, int]
) -> None:
    bos_id, eos_id = bos_eos_ids
    for stale_directory in directory.parent.glob(f"{directory.name}*/"):  # corrupt, or left by a killed process
        shutil.rmtree(stale_directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=directory.name, dir=directory.parent) as temporary_directory:
        # mkdtemp sets mode 0700, which matters because the text can be decoded from its token ids.
        staging_directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        with (
            (staging_directory / _TOKENS_FILE).open("wb") as tokens_file,
            (staging_directory / _DOCUMENTS_FILE).open("wb") as documents_file,
        ):
            token_count = 0
            starts_document = True
            digest = hashlib.blake2b(digest_size=8)
            for token_ids, chunk in tokenized_chunks:
                prefix_ids = [bos_id] if starts_document else []
                suffix_ids = [eos_id] if chunk.is_last else []
                token_array = np.array([*prefix_ids, *token_ids, *suffix_ids], dtype)
                tokens_file.write(token_array.data)
                digest.update(token_array.data)
                token_count += len(token_array)
                starts_document = chunk.is_last
                if chunk.is_last:
                    documents_file.write(token_count.to_bytes(8, "little") + digest.digest())
                    digest = hashlib.blake2b(digest_size=8)
            for file in (tokens_file, documents_file):
                file.flush()
                os.fsync(file.fileno())
        staging_directory.rename(directory)
