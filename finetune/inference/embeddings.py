"""Computes the hidden states that are the input of a task head."""

from collections.abc import Iterable
from itertools import batched

import numpy as np
from torch import Tensor

from finetune.backends.device import DeviceConfig
from finetune.console import format_omissions, log_warning
from finetune.inference.logits import CHUNK_SIZE, LogitsRunner
from finetune.model.batch import PackedBatch
from finetune.model.heads import TaskModel
from finetune.transforms import Example


class PooledStatesRunner(LogitsRunner):
    """Outputs each branch's last hidden state instead of its logits."""

    def _compute_branch_outputs(self, batch: PackedBatch) -> Tensor:
        return self.model.get_pooled_states(batch)


def compute_embeddings(
    model: TaskModel, examples: Iterable[Example], device_config: DeviceConfig
) -> np.ndarray | list[np.ndarray]:
    """Compute the head's input for each example, and log how many examples were truncated.

    Args:
        model: The model, which is left in evaluation mode.
        examples: The examples.
        device_config: The model's device and precision.

    Returns:
        [example_count, width], with branches summed and windows averaged. For multiple choice, one
        [choice_count, width] array per example.

    Raises:
        UserError: If one example does not fit in memory.
    """
    runner = PooledStatesRunner(model, device_config)
    embeddings: list[np.ndarray] = []
    truncated_count = 0
    for chunk in batched(examples, CHUNK_SIZE):
        branch_states, branch_starts = runner.submit_examples(chunk).wait_for_branch_outputs()
        truncated_count += sum(example.truncated for example in chunk)
        if model.is_multiple_choice:
            embeddings += np.split(branch_states, branch_starts[1:])
        else:
            embeddings += list(np.add.reduceat(branch_states, branch_starts))
    log_warning(format_omissions(len(embeddings), truncated_count))
    if model.is_multiple_choice:
        return embeddings
    return np.array(embeddings, np.float32).reshape(len(embeddings), model.decoder.config.width)
