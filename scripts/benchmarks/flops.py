"""Counts the matmul FLOPs that finetune needs for a set of examples."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.recipes import get_lm_weight
from finetune.architecture.config import DecoderConfig
from finetune.architecture.patterns import compute_mean_key_count
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.pretraining import PretrainingJob
from finetune.transforms import Example


def count_forward_flops(config: DecoderConfig, examples: Sequence[Example], has_lm_loss: bool) -> tuple[float, float]:
    """Return the forward FLOPs of the linear layers and of attention, summed over `examples`.

    Without the LM loss, the last block computes its output projection and MLP only for the pooled tokens.
    Attention is estimated at the token-weighted mean sequence length.
    """
    token_count = sum(example.size for example in examples)
    query_width = config.qkv_widths[0]
    qkv_flops = 2 * config.width * sum(config.qkv_widths)
    after_attention_flops = 2 * config.width * (query_width + (3 if config.gated_mlp else 2) * config.mlp_width)
    linear_flops = token_count * config.layers * (qkv_flops + after_attention_flops)
    if has_lm_loss:
        linear_flops += token_count * 2 * config.width * config.vocab_size
    else:
        pooled_token_count = sum(len(example.branches) for example in examples)
        linear_flops -= (token_count - pooled_token_count) * after_attention_flops

    mean_length = round(
        fmean([example.max_sequence_length for example in examples], [example.size for example in examples])
    )
    key_count = sum(
        compute_mean_key_count(config.get_attention_pattern(layer_index), mean_length)
        for layer_index in range(config.layers)
    )
    return linear_flops, token_count * 4 * query_width * key_count


def count_epoch_flops(job: FinetuningJob | PretrainingJob) -> float:
    """Return the FLOPs of one training epoch. A frozen weight (LoRA) needs two matmuls, a trained weight three."""
    linear_flops, attention_flops = count_forward_flops(
        job.model_spec.config, job.train_examples[:], get_lm_weight(job) > 0
    )
    return (2 if job.recipe.lora else 3) * linear_flops + 3 * attention_flops
