"""Tokenization of log-likelihood requests, and their trees."""

from hypothesis import given
from hypothesis import strategies as st

from finetune.transforms import Tokenizer
from finetune.transforms.requests import Candidate, RequestEncoder, TokenizedRequest

TOKEN_LISTS = st.lists(st.integers(1, 3), min_size=1, max_size=5)  # few ids, so that common prefixes are frequent


@given(pairs=st.lists(st.tuples(TOKEN_LISTS, TOKEN_LISTS), min_size=1, max_size=5))
def test_source_indices_point_to_the_token_before_each_target(pairs):
    contexts, continuations = map(list, zip(*pairs, strict=True))
    tree, source_indices = TokenizedRequest(contexts, continuations).build_tree()
    # For each token of the tree, the sequence that ends with it.
    sequences = [tree.prefix[: index + 1] for index in range(len(tree.prefix))]
    sequences += [tree.prefix + branch[: index + 1] for branch in tree.branches for index in range(len(branch))]
    for (context, continuation), indices in zip(pairs, source_indices, strict=True):
        expected = [context + continuation[:length] for length in range(len(continuation))]
        assert [sequences[index] for index in indices] == expected


def test_single_token_continuations_add_no_tokens_to_the_tree():
    request = TokenizedRequest([[1, 2, 3]] * 50, [[token_id] for token_id in range(50)])
    tree, _ = request.build_tree(past_length=1)
    assert tree.size == 2


def test_encoder_splits_at_the_continuation_and_truncates_from_the_left(model_directory):
    tokenizer = Tokenizer.from_pretrained(model_directory("gpt2"))
    encode = tokenizer.encode
    expected_requests = {
        Candidate("the ", "cat"): TokenizedRequest([encode("the")], [encode(" cat")]),
        Candidate("the ca", "t"): TokenizedRequest([encode("the ca")], [encode("t")]),
        Candidate("", "the"): TokenizedRequest([[0]], [encode("the")]),
        Candidate("a a a a a", " cat sat"): TokenizedRequest([encode(" a a a")], [encode(" cat sat")], truncated=True),
        Candidate("", ""): TokenizedRequest([[0]], [[0]]),
        Candidate("", " a" * 9): TokenizedRequest([[0]], [encode(" a" * 4)], truncated=True),
    }
    encoder = RequestEncoder(tokenizer, fewshot_prefix="", prompt_prefix_ids=[], empty_token_id=0, max_length=4)
    actual = encoder.encode([[candidate] for candidate in expected_requests])
    assert list(actual) == list(expected_requests.values())
