from hypothesis import strategies as st

from finetune.transforms import Example


def example_lists(max_length=20):
    """Return a strategy for lists of examples, whose prefix and branches each have at most `max_length` tokens."""
    token_ids = st.integers(0, 299)
    prefixes = st.lists(token_ids, max_size=max_length)
    branches = st.lists(token_ids, min_size=1, max_size=max_length)
    examples = st.builds(Example, prefixes, st.lists(branches, min_size=1, max_size=4))
    return st.lists(examples, min_size=1, max_size=6)
