"""The interface between the training loop and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.step_runner import MicroBatch
from finetune.model.batch import PackedBatch
from finetune.model.heads import Model
from finetune.training.frozen_cache import FrozenLayerCache
from finetune.training.microbatches import ExampleGroup, group_examples, pad_groups
from finetune.transforms import Example

MAX_DROPOUT_SEED = 2**62
TOKEN_SAMPLE_SIZE = 256  # examples


class Objective(ABC):
    """A model, its training examples, and the loss on them."""

    model: Model
    examples: Sequence[Example]
    device_config: DeviceConfig
    distributed: DistributedContext
    lm_weight: float
    has_task_loss: bool
    frozen_cache: FrozenLayerCache | None = None

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the loss depends on and that are not frozen."""
        untied_output = self.model.decoder.untied_output
        unused_parameters = set(untied_output.parameters()) if untied_output and not self.lm_weight else set()
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and parameter not in unused_parameters
        }

    def estimate_epoch_tokens(self) -> float:
        sample = self.examples[:: max(1, len(self.examples) // TOKEN_SAMPLE_SIZE)]
        return sum(example.size for example in sample) / len(sample) * len(self.examples)

    def build_microbatches(
        self,
        indices: Sequence[int],
        examples: Sequence[Example],
        token_budget: int,
        seed: int,
        get_padded_token_count: Callable[[int], int | None] = lambda token_count: None,
    ) -> list[MicroBatch]:
        """Pack this process's subset of a step on the host. `examples` are the training examples at `indices`.

        Each micro-batch's loss is normalized by the whole step's counts, so the gradient does not depend on the split.
        """
        generator = torch.Generator().manual_seed(seed)
        microbatches = []
        for group in pad_groups(group_examples(examples, self.distributed, token_budget), self.distributed):
            token_count = get_padded_token_count(sum(tree.size for tree in group.trees))
            batch = PackedBatch.from_examples(group.trees, token_count=token_count)
            dropout_seed = int(torch.randint(MAX_DROPOUT_SEED, (), generator=generator))
            microbatches.append(self.add_targets(MicroBatch(batch, dropout_seed), group, indices, examples))
        return microbatches

    @abstractmethod
    def add_targets(
        self, inputs: MicroBatch, group: ExampleGroup, indices: Sequence[int], examples: Sequence[Example]
    ) -> MicroBatch:
        """Return `inputs` with the targets of `compute_loss`. `indices` and `examples` are the whole step's."""

    def add_model_outputs(self, microbatches: list[Any]) -> list[Any]:
        """Add any inputs that the model computes. Called immediately before the step."""
        return microbatches

    @abstractmethod
    def compute_loss(self, microbatch: Any) -> tuple[Tensor, Tensor]:
        """Return a micro-batch's loss on the device, and its detached terms of the step's [task loss, LM loss]."""
