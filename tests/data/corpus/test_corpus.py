import gzip
import os
import stat

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.data.corpus import documents, examples, token_store
from finetune.data.corpus.documents import iter_document_chunks
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.pretraining import read_corpus
from finetune.recipe import DataConfig
from finetune.transforms import Tokenizer
from tests.support import tiny

TEXT = "\nthe cat\nsat on\n\n \n  a mat\n\nfar home\n"


@pytest.fixture(scope="module")
def model_spec(model_directory):
    return ModelSpec(str(model_directory("gpt2")))


def get_sequences(corpus):
    return [example.sequences[0] for example in corpus]


@pytest.mark.parametrize(
    "unit, expected",
    [
        ("file", ["the cat\nsat on\n\n \n  a mat\n\nfar home"]),
        ("paragraph", ["the cat\nsat on", "  a mat", "far home"]),
        ("line", ["the cat", "sat on", "a mat", "far home"]),
    ],
)
@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", TEXT.encode()),
        ("a.MD", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wiki.raw", TEXT.encode("utf-16")),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
    ],
)
def test_text_file_is_split_by_data_documents(tmp_path, unit, expected, name, content):
    (tmp_path / name).write_bytes(content)
    assert [chunk.text for chunk in iter_document_chunks(tmp_path / name, DataConfig(documents=unit))] == expected


def test_directory_yields_text_files_and_table_rows(tmp_path):
    (tmp_path / "a.txt").write_text("one, two\nthree")
    (tmp_path / "b.csv").write_text("id;Text\n1;four\n2;\n3;five\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    texts = [chunk.text for chunk in iter_document_chunks(tmp_path, DataConfig())]
    assert texts == ["one, two\nthree", "four", "five"]
    (tmp_path / "c.pdf").write_bytes(b"%PDF")
    with pytest.raises(UserError, match=r"may not be text: 'c\.pdf'"):
        list(iter_document_chunks(tmp_path, DataConfig()))


@pytest.mark.parametrize(
    "content, columns",
    [
        ("one\n<|endoftext|>\ntwo\n <|endoftext|>\n", {}),
        ('{"text": "one"}\n{"text": "two"}\n', {}),
        ("My notes\nid\tBody\n1\tone\n2\ttwo\n", {"text": "body"}),
        ("one\n<|endoftext|>\ntwo", {"text": "body"}),
    ],
)
def test_txt_file_is_read_as_separated_documents_or_as_table(tmp_path, content, columns):
    (tmp_path / "a.txt").write_text(content)
    texts = [chunk.text for chunk in iter_document_chunks(tmp_path / "a.txt", DataConfig(columns=columns))]
    assert texts == ["one", "two"]


@pytest.mark.parametrize(
    "container_type", [list, iter, np.array, pd.Series, lambda texts: pd.DataFrame({"text": texts})]
)
def test_strings_in_memory_are_documents(container_type):
    texts = [chunk.text for chunk in iter_document_chunks(container_type(["one", " ", "two"]), DataConfig())]
    assert texts == ["one", "two"]


def test_symlinked_directories_are_read_once_and_pipe_is_rejected(tmp_path):
    for name in ("corpus", "external"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
        (tmp_path / name / "loop").symlink_to(tmp_path / "corpus")
    (tmp_path / "corpus" / "more").symlink_to(tmp_path / "external")
    texts = [chunk.text for chunk in iter_document_chunks(tmp_path / "corpus", DataConfig())]
    assert texts == ["corpus", "external"]
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        list(iter_document_chunks(tmp_path / "pipe", DataConfig()))


def test_source_modified_between_reads_is_not_cached(model_spec):
    versions = iter(["a first draft", "a second draft"])
    with pytest.raises(UserError, match="changed while"):
        token_store.TokenStore.load_or_build(
            lambda: [documents.DocumentChunk(next(versions))], "corpus", model_spec.tokenizer, (0, 0)
        )


@pytest.mark.pretrained
def test_chunked_file_has_same_tokens_as_unchunked_text(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARACTERS", 50)
    monkeypatch.setattr(token_store, "TOKENIZER_BATCH_CHARACTERS", 300)
    text = "\n\n".join("\n".join(tiny.make_documents(3, seed)) + " é." for seed in range(9))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    gpt2 = ModelSpec("openai-community/gpt2")
    token_ids = read_corpus(tmp_path / "book.txt", DataConfig(), gpt2).store.tokens
    assert token_ids.tolist() == [50256, *gpt2.tokenizer.encode(text), 50256]


@given(document_count=st.integers(1, 9), seed=st.integers(0, 9), length=st.integers(2, tiny.CONTEXT_LENGTH))
def test_each_token_is_predicted_once_from_its_own_document(model_spec, document_count, seed, length):
    texts = tiny.make_documents(document_count, seed)
    corpus = read_corpus(texts, DataConfig(max_length=length), model_spec)
    expected = []
    for ids in ([0, *model_spec.tokenizer.encode(text), 0] for text in texts):
        expected += [ids[start : start + length] for start in range(0, len(ids) - 1, length - 1)]
    assert get_sequences(corpus) == expected
    assert (corpus.document_count, corpus.token_count) == (document_count, sum(len(ids) - 1 for ids in expected))


@given(seed=st.integers(0, 99), size=st.sampled_from([0.1, 0.3, 5]))
def test_holdout_is_disjoint_from_training_with_duplicate_documents(model_spec, seed, size):
    corpus = read_corpus(
        [f"{index} {text}" for index, text in enumerate(tiny.make_documents(40))] * 2, DataConfig(), model_spec
    )
    train, validation = corpus.split_train_validation(size, seed)
    assert sorted(get_sequences(train) + get_sequences(validation)) == sorted(get_sequences(corpus))
    assert {*train.document_indices % 40}.isdisjoint(validation.document_indices % 40)
    if size < 1:
        assert size <= validation.token_count / corpus.token_count < size + 0.1
    else:
        assert size <= len(validation) <= 2 * size
    assert validation.compute_fingerprint() != corpus.split_train_validation(size, seed + 1)[1].compute_fingerprint()


def test_holdout_of_single_document_is_its_end_and_respects_token_limit(model_spec, monkeypatch):
    corpus = read_corpus([" ".join(tiny.make_documents(50))], DataConfig(max_length=11), model_spec)
    assert get_sequences(corpus.split_train_validation(3, 0)[1]) == get_sequences(corpus)[-3:]
    monkeypatch.setattr(examples, "MAX_HOLDOUT_TOKENS", 40)
    assert 40 <= corpus.split_train_validation(0.5, 0)[1].token_count < 50
    with pytest.raises(UserError, match="Cannot hold out"):
        read_corpus(["the cat"], DataConfig(), model_spec).split_train_validation(0.1, 0)


def test_token_cache_is_reused_until_text_or_cache_changes(model_spec, tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    calls = []
    encode = Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda *arguments: calls.append(1) or encode(*arguments))

    def read_sequences(text):
        (tmp_path / "a.txt").write_text(text)
        return get_sequences(read_corpus(tmp_path / "a.txt", DataConfig(), model_spec))

    cat_sequences = read_sequences("the cat")
    assert read_sequences("the cat") == cat_sequences and len(calls) == 1
    (tokens_path,) = (tmp_path / "cache").glob("*/tokens.bin")
    assert stat.S_IMODE(tokens_path.parent.stat().st_mode) == 0o700
    tokens_path.write_bytes(tokens_path.read_bytes()[:2])
    assert read_sequences("the cat") == cat_sequences and len(calls) == 2
    assert read_sequences("the dog") != cat_sequences
    with pytest.raises(UserError, match="contains no text"):
        read_sequences(" \n")
