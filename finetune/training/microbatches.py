"""Splits a step's examples into the micro-batches that this process runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.backends.distributed import DistributedContext
from finetune.model.batch import DUMMY_EXAMPLE, split_by_token_budget
from finetune.transforms import Example


@dataclass(frozen=True)
class ExampleGroup:
    """The trees of one micro-batch: whole examples, or some of the windows of one long example."""

    trees: list[Example]
    example_indices: list[int]  # within the step; empty for a dummy micro-batch
    window_count: int = 1  # of the whole example


def group_examples(
    examples: Sequence[Example], distributed: DistributedContext, token_budget: int
) -> list[ExampleGroup]:
    """Return this process's subset of `examples`, in groups of at most `token_budget` tokens."""
    local_indices = distributed.get_local_indices([example.size for example in examples])
    single_window_indices = [index for index in local_indices if not examples[index].extra_windows]
    groups = []
    for group_indices in split_by_token_budget([examples[index] for index in single_window_indices], token_budget):
        example_indices = [single_window_indices[group_index] for group_index in group_indices]
        groups.append(ExampleGroup([examples[index] for index in example_indices], example_indices))
    for index in local_indices:
        if examples[index].extra_windows:
            windows = examples[index].windows
            for group_indices in split_by_token_budget(windows, token_budget):
                groups.append(
                    ExampleGroup([windows[group_index] for group_index in group_indices], [index], len(windows))
                )
    return groups


def pad_groups(groups: list[ExampleGroup], distributed: DistributedContext) -> list[ExampleGroup]:
    """Append dummy groups, since with FSDP every process must run the same number of forward passes."""
    return groups + [ExampleGroup([DUMMY_EXAMPLE], [])] * distributed.count_padding_microbatches(len(groups))
