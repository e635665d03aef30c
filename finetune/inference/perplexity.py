"""Evaluates a language model's next-token loss and perplexity on a corpus."""

from collections.abc import Sequence
from functools import partial
from itertools import batched

import torch

from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.memory import retry_on_oom
from finetune.data.corpus.examples import Corpus
from finetune.metrics.builtin import compute_perplexity
from finetune.metrics.evaluation import EvaluationResult
from finetune.model.batch import DUMMY_EXAMPLE, NextTokenTargets, PackedBatch, split_by_token_budget
from finetune.model.heads import LanguageModel
from finetune.transforms import Example

EVALUATION_BATCH_SIZE = 1024  # sequences


@torch.no_grad()
def evaluate_perplexity(
    model: LanguageModel,
    corpus: Corpus,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    token_budget: int,
) -> EvaluationResult:
    """Compute the mean next-token loss of `corpus`. Every process must call this.

    Args:
        model: The language model, which is left in evaluation mode.
        corpus: The sequences to evaluate.
        device_config: The model's device and precision.
        distributed: The processes that divide the sequences.
        token_budget: The maximum token count of one forward pass. It is halved after an out-of-memory error.

    Returns:
        A result with the metrics `perplexity` and `loss`.

    Raises:
        UserError: If one sequence does not fit in memory.
    """
    model.eval()
    total_loss = 0.0
    for chunk in batched(corpus, EVALUATION_BATCH_SIZE):
        compute_local_loss = partial(_compute_local_loss, model, chunk, device_config, distributed)
        local_loss, token_budget = retry_on_oom(compute_local_loss, token_budget, chunk, device_config)
        total_loss += sum(distributed.all_gather(local_loss))
    loss = total_loss / corpus.token_count
    return EvaluationResult(rows=len(corpus), metrics={"perplexity": compute_perplexity(loss), "loss": loss})


def _compute_local_loss(
    model: LanguageModel,
    examples: Sequence[Example],
    device_config: DeviceConfig,
    distributed: DistributedContext,
    token_budget: int,
) -> float:
    """Return the summed token losses of this process's subset of `examples`."""

    def compute_loss(microbatch: Sequence[Example]) -> float:
        batch = PackedBatch.from_examples(microbatch, device_config.device)
        with device_config.autocast():
            return model(batch, NextTokenTargets.from_batch(batch, average_per_sequence=False)).item()

    local_indices = distributed.get_local_indices([example.size for example in examples])
    local_examples = [examples[index] for index in local_indices]
    groups = split_by_token_budget(local_examples, token_budget)
    padding_count = distributed.count_padding_microbatches(len(groups))
    local_loss = 0.0
    for group in groups:
        local_loss += compute_loss([local_examples[index] for index in group])
    for _ in range(padding_count):
        compute_loss([DUMMY_EXAMPLE])
    return local_loss
