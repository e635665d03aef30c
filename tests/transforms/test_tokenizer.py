"""Tokenization with the published GPT-1 and GPT-2 vocabularies."""

import shutil

import pytest
import transformers

from finetune.hub import ModelFiles
from finetune.transforms import Tokenizer

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def gpt1_tokenizer():
    return Tokenizer.from_pretrained("openai-community/openai-gpt")


@pytest.mark.parametrize(
    "text, expected",
    [
        ("I don't think it's Tom's.", "i do n't think it 's tom 's ."),
        ("“We can’t,” she said—twice…", '" we ca n\'t , " she said - twice ...'),
        ("Mr. Lee cannot come at 5 o'clock.", "mr. lee can not come at 5 o'clock ."),
        ("'Well-known' cafÃ©, 3.5 stars", "' well - known ' café , 3.5 stars"),
        ("they 'll do n't", "they 'll do n't"),
    ],
)
def test_gpt1_splits_words_as_in_pretraining(gpt1_tokenizer, text, expected):
    tokens = gpt1_tokenizer.convert_ids_to_tokens(gpt1_tokenizer.encode(text))
    assert "".join(tokens).replace("</w>", " ").strip() == expected


def test_gpt2_equals_transformers_with_or_without_tokenizer_json(tmp_path):
    model_id, text = "openai-community/gpt2", " It's  naïve 🙂\n<|endoftext|>"
    for filename in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(ModelFiles.resolve(model_id).fetch_file(filename), tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(model_id, split_special_tokens=True).encode(text)
    assert Tokenizer.from_pretrained(model_id).encode(text) == expected
    assert Tokenizer.from_pretrained(tmp_path).encode(text) == expected
