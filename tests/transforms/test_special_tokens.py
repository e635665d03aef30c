"""The special-token conventions of the Qwen, Gemma and OPT tokenizers, reproduced on tiny tokenizers."""

import json
import shutil

import pytest
import tokenizers
import transformers

import finetune
from finetune.jobs.model_spec import ModelSpec
from finetune.transforms import Tokenizer
from tests.support import tiny

RESERVED_TOKENS = ["<think>", "<|fim_pad|>", "[multimodal]"]


def copy_model(model_directory, tmp_path, family):
    """Return the directory of a copy of the tiny model, and its tokenizer."""
    directory = shutil.copytree(model_directory(family), tmp_path / "model")
    return directory, tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))


@pytest.mark.parametrize("family, is_excluded", [("qwen3", True), ("gemma3", True), ("gpt2", False)])
def test_text_yields_no_reserved_token(model_directory, tmp_path, family, is_excluded):
    directory, backend = copy_model(model_directory, tmp_path, family)
    backend.add_tokens([*RESERVED_TOKENS, "    "])
    backend.save(str(directory / "tokenizer.json"))
    tokenizer, text = Tokenizer.from_pretrained(directory), "".join(RESERVED_TOKENS) + "    <|endoftext|>"
    token_ids = tokenizer.encode(text)
    assert [backend.token_to_id(token) not in token_ids for token in RESERVED_TOKENS] == [is_excluded] * 3
    assert backend.token_to_id("    ") in token_ids  # added whitespace tokens are ordinary text
    assert tokenizer.backend.decode(token_ids) == text


def test_merges_yield_no_special_token(model_directory, tmp_path):
    directory, _ = copy_model(model_directory, tmp_path, "gemma3")
    vocabulary = {token: index for index, token in enumerate(["<s>", "<", "s", ">", "<s"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("<", "s"), ("<s", ">")]))
    backend.add_special_tokens(["<s>"])
    backend.save(str(directory / "tokenizer.json"))
    assert Tokenizer.from_pretrained(directory).encode("<s>") == [vocabulary["<s"], vocabulary[">"]]


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_export_matches_predict_with_added_tokens_beyond_the_embedding(model_directory, tmp_path, family):
    """Gemma 3's <image_soft_token> has the same id as the start token."""
    directory, backend = copy_model(model_directory, tmp_path, family)
    added_tokens = [f"<unused{token_id}>" for token_id in range(backend.get_vocab_size(), tiny.VOCAB_SIZE + 1)]
    backend.add_tokens(added_tokens)
    backend.save(str(directory / "tokenizer.json"))
    recipe_path = tiny.write_recipe("classification", directory, tmp_path)
    run = finetune.train(recipe_path, ["train.max_steps=2"], out=tmp_path / "run", quiet=True)
    text = f"good {added_tokens[0]}{added_tokens[-1]}"
    pipeline = transformers.pipeline("text-classification", str(finetune.export(run.folder, tmp_path / "export")))
    actual = {entry["label"]: entry["score"] for entry in pipeline(text, top_k=None)}
    assert actual == pytest.approx(finetune.load(run.folder).predict([{"text": text}])[0]["probabilities"], abs=1e-4)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_prompt_starts_with_bos_as_in_tokenizer_config(model_directory, tmp_path, adds_bos):
    """OPT has no tokenizer.json."""
    directory, backend = copy_model(model_directory, tmp_path, "opt")
    (directory / "tokenizer.json").unlink()
    backend.model.save(str(directory))
    (directory / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": adds_bos}))
    model_spec = ModelSpec(str(directory))
    assert model_spec.prompt_prefix_ids == [0] * adds_bos
    expected = transformers.AutoTokenizer.from_pretrained(directory).encode("the cat")
    assert model_spec.prompt_prefix_ids + model_spec.tokenizer.encode("the cat") == expected
