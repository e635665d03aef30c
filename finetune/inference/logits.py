"""Computes a task model's logits for any number of examples."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.memory import retry_on_oom
from finetune.data.labeled.targets import ExampleLogits
from finetune.errors import UserError
from finetune.model.batch import DUMMY_EXAMPLE, PackedBatch, split_by_token_budget
from finetune.model.costs import compute_forward_flops
from finetune.model.decoder import Decoder
from finetune.model.heads import TaskModel
from finetune.transforms import Example
from finetune.transforms.prefix_sharing import group_by_prefix

CHUNK_SIZE = 4096  # the number of examples that `compute_logits` deserializes at once
# The approximate FLOPs of a GPU in the time that `group_by_prefix` takes per sequence: 60 tokens of GPT-2.
PREFIX_SEARCH_FLOPS_PER_SEQUENCE = 1e10
_SINGLE_PROCESS = DistributedContext()

AttachStates = Callable[[Decoder, PackedBatch], PackedBatch]


@dataclass(frozen=True)
class PendingLogits:
    """The logits of some examples, which the device may still be computing."""

    branch_logits: Tensor  # [branch_count, output_size], on the host; valid after `copy_event`
    copy_event: torch.cuda.Event | None
    branch_indices: list[int] | slice  # selects the row of `branch_logits` for each sequence of each example
    branch_counts: np.ndarray  # [example_count], in each of the example's windows
    window_counts: np.ndarray  # [example_count]
    is_multiple_choice: bool

    def wait_for_logits(self) -> ExampleLogits:
        """Wait for the device, and return each example's float32 logits."""
        if not len(self.branch_counts):
            return []
        mean_logits, branch_starts = self.wait_for_branch_outputs()
        if self.is_multiple_choice:
            return np.split(mean_logits[:, 0], branch_starts[1:])
        return np.add.reduceat(mean_logits, branch_starts)

    def wait_for_branch_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Wait for the device. Return each branch's mean over its windows, and each example's first branch index."""
        if self.copy_event is not None:
            self.copy_event.synchronize()
        sequence_logits = self.branch_logits.numpy()[self.branch_indices]
        branch_starts = self.branch_counts.cumsum() - self.branch_counts
        return self._average_windows(sequence_logits, branch_starts), branch_starts

    def _average_windows(self, sequence_logits: np.ndarray, branch_starts: np.ndarray) -> np.ndarray:
        """Map one row for each branch of each window to one row for each branch."""
        if self.window_counts.max() == 1:
            return sequence_logits
        sequence_counts = self.window_counts * self.branch_counts
        sequence_starts = sequence_counts.cumsum() - sequence_counts
        example_indices = np.arange(len(sequence_counts)).repeat(sequence_counts)
        offsets = np.arange(len(sequence_logits)) - sequence_starts[example_indices]
        output_indices = branch_starts[example_indices] + offsets % self.branch_counts[example_indices]
        logit_sums = np.zeros((self.branch_counts.sum(), sequence_logits.shape[1]), np.float32)
        np.add.at(logit_sums, output_indices, sequence_logits)
        return logit_sums / self.window_counts.repeat(self.branch_counts)[:, None].astype(np.float32)


class LogitsRunner:
    """Runs a model on successive chunks of examples, without waiting for a CUDA device.

    Args:
        model: The model, which is put in evaluation mode.
        device_config: The model's device and precision.
        distributed: With FSDP, the processes that must run the same number of forward passes.
        token_budget: The maximum token count of one forward pass; by default, as many as fit in memory.
        attach_states: Returns a batch with its `frozen_states`, from a cache.
    """

    def __init__(
        self,
        model: TaskModel,
        device_config: DeviceConfig,
        distributed: DistributedContext = _SINGLE_PROCESS,
        token_budget: int | None = None,
        attach_states: AttachStates | None = None,
    ) -> None:
        self.model = model.eval()
        self.device_config = device_config
        self.distributed = distributed
        self.token_budget = token_budget or device_config.compute_token_budget(model.decoder)
        self.attach_states = attach_states

    @property
    def is_asynchronous(self) -> bool:
        """Whether the host is unblocked between `submit_examples` and `wait_for_logits`."""
        return self.device_config.device.type == "cuda"

    def submit_examples(self, examples: Sequence[Example]) -> PendingLogits:
        """Start the forward passes, and one copy of their results to the host.

        Args:
            examples: This process's examples. `token_budget` is halved after each out-of-memory error.

        Returns:
            The pending result.

        Raises:
            UserError: If one example does not fit in memory.
        """
        run_model = partial(self._run_model, examples)
        (branch_logits, branch_indices), self.token_budget = retry_on_oom(
            run_model, self.token_budget, examples, self.device_config
        )
        copy_event = None
        host_logits = branch_logits.to("cpu", non_blocking=branch_logits.is_cuda)
        if branch_logits.is_cuda:
            copy_event = torch.cuda.current_stream().record_event()
        return PendingLogits(
            host_logits,
            copy_event,
            branch_indices,
            branch_counts=np.array([len(example.branches) for example in examples]),
            window_counts=np.array([len(example.extra_windows) + 1 for example in examples]),
            is_multiple_choice=self.model.is_multiple_choice,
        )

    @torch.no_grad()
    def _run_model(self, examples: Sequence[Example], token_budget: int) -> tuple[Tensor, list[int] | slice]:
        """Return the logits of all branches on the device, and the index into them of each example's sequences."""
        branch_indices: list[int] | slice = slice(None)
        trees = [window for example in examples for window in example.windows]
        if self._should_search_prefixes(trees, token_budget):
            sequences = [sequence for tree in trees for sequence in tree.sequences]
            trees, branch_indices = group_by_prefix(sequences, token_budget)
        microbatches = [[trees[index] for index in group] for group in split_by_token_budget(trees, token_budget)]
        microbatches += [[DUMMY_EXAMPLE]] * self.distributed.count_padding_microbatches(len(microbatches))
        outputs = []
        with self.device_config.autocast():  # outside the loop, so that each weight is cast once
            for microbatch in microbatches:
                batch = PackedBatch.from_examples(microbatch, self.device_config.device)
                if self.attach_states:
                    batch = self.attach_states(self.model.decoder, batch)
                outputs.append(self._compute_branch_outputs(batch).float())
        if not outputs:
            return torch.empty(0, 1), branch_indices
        branch_count = sum([len(tree.branches) for tree in trees])  # excludes the dummy micro-batches
        return torch.cat(outputs)[:branch_count], branch_indices

    def _compute_branch_outputs(self, batch: PackedBatch) -> Tensor:
        return self.model.compute_branch_logits(batch)

    def _should_search_prefixes(self, trees: Sequence[Example], token_budget: int) -> bool:
        """Return false if the host time of `group_by_prefix` would exceed the device time of all `trees`."""
        if not self.is_asynchronous:
            return True
        tree_sizes = [tree.size for tree in trees]
        if max(tree_sizes, default=0) > token_budget:  # `group_by_prefix` splits such a tree
            return True
        sequence_count = sum([len(tree.branches) for tree in trees])
        return sum(tree_sizes) * self._flops_per_token > sequence_count * PREFIX_SEARCH_FLOPS_PER_SEQUENCE

    @cached_property
    def _flops_per_token(self) -> int:
        return compute_forward_flops(self.model.decoder, 1)["matrices"]


def validate_logits(logits: ExampleLogits) -> None:
    """Raise `UserError` if any of `logits` is infinite or NaN."""
    arrays = logits if isinstance(logits, list) else [logits]
    if not all(np.isfinite(values).all() for values in arrays):
        raise UserError("The model's logits are not finite, so its training diverged. Train with a lower train.lr.")


def compute_logits(
    model: TaskModel,
    examples: Sequence[Example],
    device_config: DeviceConfig,
    distributed: DistributedContext = _SINGLE_PROCESS,
    token_budget: int | None = None,
    attach_states: AttachStates | None = None,
) -> list[Sequence[float]]:
    """Compute the logits of `examples`. Each is computed by one process, and every process gets all results.

    Args:
        model: The model, which is left in evaluation mode.
        examples: The same examples in every process.
        device_config: The model's device and precision.
        distributed: The processes that divide the examples.
        token_budget: The maximum token count of one forward pass; by default, as many as fit in memory.
        attach_states: Returns a batch with its `frozen_states`, from a cache.

    Returns:
        For each example, one logit per class or choice, or its standardized score. Each row is a float32 `array`,
        which yields Python floats and takes an eighth of the memory of a list.

    Raises:
        UserError: If a logit is not finite, or one example does not fit in memory.
    """
    runner = LogitsRunner(model, device_config, distributed, token_budget, attach_states)
    logits: list[Sequence[float]] = []
    for chunk in batched(examples, CHUNK_SIZE):
        local_indices = distributed.get_local_indices([example.size for example in chunk])
        local_logits = runner.submit_examples([chunk[index] for index in local_indices]).wait_for_logits()
        rows_by_index: dict[int, np.ndarray] = {}
        for indices, process_logits in distributed.all_gather((local_indices, local_logits)):
            validate_logits(process_logits)  # after the gather, so that every process raises
            rows_by_index.update(zip(indices, process_logits, strict=True))
        logits += [array("f", rows_by_index[index].tobytes()) for index in range(len(chunk))]
    return logits
