"""The sequences that the four built-in transforms produce."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.transforms import Classification, Entailment, MultipleChoice, Similarity, Tokenizer

START, DELIMITER, EXTRACT = 300, 301, 302
TEXTS = st.text(max_size=30)
MAX_LENGTHS = st.integers(5, 48)
TRUNCATIONS = st.sampled_from(["head", "tail", "head+tail"])


@pytest.fixture(scope="module")
def tokenizer(model_directory):
    return Tokenizer.from_pretrained(model_directory("gpt2"))


def format_sequences(tokenizer, example):
    """Return each sequence as text, with one character for each control token."""
    symbols = {"<start>": "[", "<delimiter>": "|", "<extract>": "]"}
    token_lists = map(tokenizer.convert_ids_to_tokens, example.sequences)
    return ["".join(symbols.get(token, token) for token in tokens).replace("Ġ", " ") for tokens in token_lists]


def test_sequences_match_figure_1_of_the_paper(tokenizer):
    assert format_sequences(tokenizer, Classification(tokenizer)("a cat")) == ["[a cat]"]
    assert format_sequences(tokenizer, Entailment(tokenizer)(premise="p", hypothesis="h")) == ["[p|h]"]
    assert format_sequences(tokenizer, Similarity(tokenizer)(text_a="a", text_b="b")) == ["[a|b]", "[b|a]"]
    example = MultipleChoice(tokenizer)(context="c", question="q?", choices=["1", "2", "3"])
    assert format_sequences(tokenizer, example) == ["[c q?|1]", "[c q?|2]", "[c q?|3]"]
    assert example.prefix[-1] == DELIMITER
    assert not example.truncated


@pytest.mark.parametrize("truncation, expected", [("head", "[01234]"), ("tail", "[56789]"), ("head+tail", "[01289]")])
def test_truncation_keeps_the_selected_end(tokenizer, truncation, expected):
    example = Classification(tokenizer, 7, truncation)("0123456789")
    assert format_sequences(tokenizer, example) == [expected]
    assert example.truncated


def test_longer_text_is_truncated_first(tokenizer):
    assert format_sequences(tokenizer, Entailment(tokenizer, 10)("0123456789", "XY")) == ["[01234|XY]"]


def test_context_is_truncated_before_question_and_choices(tokenizer):
    def format_truncated_sequences(max_length):
        return format_sequences(tokenizer, MultipleChoice(tokenizer, max_length)("0123456789", "Q?", ["X", "XYZ"]))

    assert format_truncated_sequences(11) == ["[01 Q?|X]", "[01 Q?|XYZ]"]
    assert format_truncated_sequences(7) == ["[ Q|X]", "[ Q|XY]"]


@given(TEXTS, TEXTS, TEXTS, MAX_LENGTHS, TRUNCATIONS)
def test_sequences_fit_and_keep_their_control_tokens(tokenizer, text_a, text_b, text_c, max_length, truncation):
    for transform_class, inputs, control_ids in [
        (Classification, [text_a], [START, EXTRACT]),
        (Entailment, [text_a, text_b], [START, DELIMITER, EXTRACT]),
        (Similarity, [text_a, text_b], [START, DELIMITER, EXTRACT]),
        (MultipleChoice, [text_a, text_b, [text_c, text_a, "x"]], [START, DELIMITER, EXTRACT]),
    ]:
        example = transform_class(tokenizer, max_length, truncation)(*inputs)
        full_example = transform_class(Tokenizer(tokenizer.backend, 300, 1000, False))(*inputs)
        assert example.truncated == (example.sequences != full_example.sequences)
        assert example.truncated == (max(map(len, full_example.sequences)) > max_length)
        for token_ids in example.sequences:
            assert len(token_ids) <= max_length
            assert [token_id for token_id in token_ids if token_id >= START] == control_ids
            assert (token_ids[0], token_ids[-1]) == (START, EXTRACT)


@given(TEXTS, TEXTS, MAX_LENGTHS, TRUNCATIONS)
def test_similarity_truncation_is_symmetric(tokenizer, text_a, text_b, max_length, truncation):
    transform = Similarity(tokenizer, max_length, truncation)
    assert transform(text_a, text_b).sequences == transform(text_b, text_a).sequences[::-1]


def test_text_never_becomes_a_special_token(tokenizer):
    token_ids = tokenizer.encode("<|endoftext|> <start> <extract>")
    assert min(token_ids) > 0
    assert max(token_ids) < START


def test_invalid_arguments_raise_user_error(tokenizer):
    with pytest.raises(UserError, match="5 to 48"):
        Classification(tokenizer, max_length=49)
    with pytest.raises(UserError, match="truncation"):
        Classification(tokenizer, truncation="middle")
    with pytest.raises(UserError, match="two choices"):
        MultipleChoice(tokenizer)("context", "question", "abc")
    with pytest.raises(UserError, match="Expected text"):
        Classification(tokenizer)(None)
    with pytest.raises(UserError, match="Expected text"):
        list(Classification(tokenizer).encode_all([{"text": None}]))


def test_transforms_work_without_torch(model_directory):
    script = (
        "import sys; sys.modules['torch'] = None; from finetune.transforms import Entailment;"
        f"print(Entailment.from_pretrained({str(model_directory('gpt1'))!r})('a', 'b').sequences[0][::2])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[300, 301, 302]\n"
