"""The pre-training loss: only L1, averaged over tokens instead of over sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.step_runner import MicroBatch
from finetune.data.corpus.examples import Corpus
from finetune.inference.perplexity import evaluate_perplexity
from finetune.metrics.evaluation import EvaluationResult
from finetune.model.batch import NextTokenTargets
from finetune.model.heads import LanguageModel
from finetune.training.microbatches import ExampleGroup
from finetune.training.objective import Objective
from finetune.transforms import Example


@dataclass(frozen=True)
class PretrainingMicroBatch(MicroBatch):
    lm_targets: NextTokenTargets
    loss_divisor: Tensor  # the step's prediction count; infinite in a dummy micro-batch


@dataclass
class PretrainingObjective(Objective):
    model: LanguageModel
    examples: Sequence[Example]
    device_config: DeviceConfig
    distributed: DistributedContext = field(default_factory=DistributedContext)
    lm_weight = 1.0
    has_task_loss = False

    def add_targets(
        self, inputs: MicroBatch, group: ExampleGroup, indices: Sequence[int], examples: Sequence[Example]
    ) -> PretrainingMicroBatch:
        lm_targets = NextTokenTargets.from_batch(inputs.batch, average_per_sequence=False)
        loss_divisor = float(sum(example.size - 1 for example in examples)) if group.example_indices else math.inf
        return PretrainingMicroBatch(inputs.batch, inputs.seed, lm_targets, torch.tensor(loss_divisor))

    def compute_loss(self, microbatch: PretrainingMicroBatch) -> tuple[Tensor, Tensor]:
        with self.device_config.autocast():
            loss = self.model(microbatch.batch, microbatch.lm_targets) / microbatch.loss_divisor
        return loss, torch.stack([torch.zeros_like(loss), loss]).detach()

    def evaluate(self, corpus: Corpus, token_budget: int) -> EvaluationResult:
        """Return the mean next-token loss and the perplexity of `corpus`. Every process must call this."""
        return evaluate_perplexity(self.model, corpus, self.device_config, self.distributed, token_budget)
