"""Builds a job's model on its device, with the loop that trains it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

from finetune.backends.build import build_decoder
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.device import DeviceConfig
from finetune.backends.distributed import DistributedContext
from finetune.backends.memory import check_memory
from finetune.backends.parallel import shard_module
from finetune.inference.model_loading import load_frozen_decoder, load_run_initializer
from finetune.jobs.base import JobKind, TrainingJob
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.model_spec import ModelSpec
from finetune.jobs.pretraining import PretrainingJob
from finetune.model.batch import PackedBatch, split_by_token_budget
from finetune.model.checkpoint import CheckpointReader
from finetune.model.decoder import Decoder
from finetune.model.heads import LanguageModel, TaskModel
from finetune.model.trainable import TrainableConfig
from finetune.recipe import TrainConfig
from finetune.runs.folder import StoredRun
from finetune.training.finetuning_objective import TASK_LOSSES, FinetuningObjective, compute_mean_lm_loss
from finetune.training.frozen_cache import FrozenLayerCache
from finetune.training.loop import TrainingLoop
from finetune.training.objective import Objective
from finetune.training.pretraining_objective import PretrainingObjective
from finetune.transforms import Example

HEAD_SAMPLE_EXAMPLE_COUNT = 64
HEAD_SAMPLE_TOKEN_COUNT = 8192
COMPARISON_EXAMPLE_COUNT = 4


def setup_devices(train_config: TrainConfig) -> tuple[DeviceConfig, DistributedContext]:
    """Select this process's device and precision, and join the process group if there is one. Idempotent.

    Raises:
        UserError: If the device or the precision in `train_config` is not available.
    """
    device_config = DeviceConfig.from_options(train_config.device, train_config.precision)
    distributed = DistributedContext.initialize(device_config.device, train_config.parallel == "fsdp")
    shard_count = distributed.world_size if distributed.is_sharded else 1
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if distributed.world_size > 1 else 1
    return replace(device_config, shard_count=shard_count, local_world_size=local_world_size), distributed


def build_training_loop(job: TrainingJob) -> TrainingLoop:
    """Load or initialize the model of `job`, and return the loop over its training split.

    Raises:
        UserError: If the weights cannot be loaded, or training would not fit in the device's memory.
    """
    train_config, model_spec = job.recipe.train, job.model_spec
    device_config, distributed = setup_devices(train_config)
    trainable_config = TrainableConfig(job.recipe.lora, train_config.freeze)
    distributed.run_on_all(
        lambda: check_memory(
            model_spec.config,
            device_config,
            trainable_config,
            train_config.checkpoint_activations,
            job.max_tree_size,
            job.has_lm_loss,
        )
    )
    device_config.set_seed(train_config.seed)
    shard_fn = partial(_shard_if_enabled, device_config=device_config, distributed=distributed)
    decoder = build_decoder(
        model_spec,
        device_config,
        trainable_config,
        train_config.dropout or 0.0,
        shard_fn,
        load_run_initializer(model_spec),
    )
    local_token_budget = train_config.token_budget or device_config.compute_token_budget(decoder, job.has_lm_loss)
    token_budget = min(distributed.all_gather(local_token_budget))
    decoder.checkpoint_activations = train_config.checkpoint_activations
    objective = _OBJECTIVE_BUILDERS[job.kind](job, decoder, device_config, distributed, token_budget)
    return TrainingLoop(objective, train_config, token_budget)


def _shard_if_enabled(
    module: nn.Module, device_config: DeviceConfig, distributed: DistributedContext, **options: Any
) -> None:
    if distributed.is_sharded:
        shard_module(module, device_config=device_config, **options)


def _build_pretraining_objective(
    job: PretrainingJob,
    decoder: Decoder,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    token_budget: int,
) -> Objective:
    model = LanguageModel(decoder)
    _shard_if_enabled(model, device_config, distributed)
    return PretrainingObjective(model, job.train_examples, device_config, distributed)


def _build_finetuning_objective(
    job: FinetuningJob,
    decoder: Decoder,
    device_config: DeviceConfig,
    distributed: DistributedContext,
    token_budget: int,
) -> Objective:
    train_config = job.recipe.train
    if not (train_config.frozen_dropout and decoder.dropout_p):
        decoder.frozen_layer_count = len(decoder.blocks) if train_config.freeze == "all" else train_config.freeze
    # With DDP, each process gets different examples in each epoch. The CUDA backends capture all blocks in one graph.
    is_cacheable = (
        decoder.frozen_layer_count and isinstance(decoder.backend, CPUBackend) and distributed.world_size == 1
    )
    model = TaskModel(decoder, job.target.output_count).eval()
    _shard_if_enabled(model, device_config, distributed, forward_methods=TaskModel.FORWARD_METHODS)
    _init_head(model, job, device_config, token_budget)
    return FinetuningObjective(
        model=model,
        examples=job.train_examples,
        labels=torch.tensor(job.splits["train"].targets),
        task_loss=TASK_LOSSES[job.target.kind],
        lm_weight=train_config.lm_weight,
        device_config=device_config,
        class_weights=torch.tensor(job.class_weights, device=device_config.device) if job.class_weights else None,
        distributed=distributed,
        lm_fraction=train_config.lm_fraction,
        frozen_cache=FrozenLayerCache(decoder, device_config) if is_cacheable and train_config.cache_frozen else None,
    )


_OBJECTIVE_BUILDERS: dict[JobKind, Callable[..., Objective]] = {
    "finetuning": _build_finetuning_objective,
    "pretraining": _build_pretraining_objective,
}


def _init_head(model: TaskModel, job: FinetuningJob, device_config: DeviceConfig, token_budget: int) -> None:
    examples = _sample_examples(job.train_examples)
    pooled_states = []
    with torch.no_grad(), device_config.autocast():
        for indices in split_by_token_budget(examples, token_budget):
            batch = PackedBatch.from_examples([examples[index] for index in indices], device_config.device)
            pooled_states.append(model.get_pooled_states(batch))
    initial_weight = None
    if should_reuse_head(job):
        initial_weight = torch.empty(model.head.weight.shape)
        CheckpointReader.from_model_files(job.model_spec.files).copy_tensor("head.weight", initial_weight)
    model.init_head(torch.cat(pooled_states), job.recipe.train.head == "standardised", initial_weight)


def should_reuse_head(job: FinetuningJob) -> bool:
    """Return whether the model of `job` is an earlier run whose head predicts the same target."""
    if not job.model_spec.is_run or job.recipe.train.fresh_head:
        return False
    previous_run = StoredRun.open(job.model_spec.files.directory)
    previous_target = previous_run.manifest.target
    is_same_task = previous_run.recipe.task == job.recipe.task
    return previous_target is not None and job.target.can_reuse_head(previous_target, is_same_task)


def _sample_examples(examples: Sequence[Example]) -> list[Example]:
    """Sample at a fixed stride, since the split may be sorted by class."""
    stride = math.ceil(len(examples) / HEAD_SAMPLE_EXAMPLE_COUNT)
    sample = [example.windows[0] for example in examples[::stride]]
    token_count = sum(example.size for example in sample)
    return sample[:: math.ceil(token_count / HEAD_SAMPLE_TOKEN_COUNT)]


def compare_architectures(job: TrainingJob, device_config: DeviceConfig) -> str:
    """Describe how the recipe's `architecture` overrides change the pretrained model.

    Returns:
        One line, or an empty string if the model is a preset or its config is unchanged.
    """
    if job.model_spec.preset:
        return ""
    return "; ".join(filter(None, [_describe_depth(job), _compare_lm_losses(job, device_config)]))


def _describe_depth(job: TrainingJob) -> str:
    layer_count, base_layer_count = job.model_spec.config.layers, job.model_spec.base_config.layers
    if layer_count >= base_layer_count:
        return ""
    summary = f"using the lowest {layer_count} of {base_layer_count} layers"
    if job.kind == "finetuning" and job.has_lm_loss:
        summary += " (the LM head was trained on the last layer, so consider train.lm_weight=0)"
    return summary


def _compare_lm_losses(job: TrainingJob, device_config: DeviceConfig) -> str:
    """Compare with the base model at the same depth, so that removed layers are never loaded."""
    model_spec, examples = job.model_spec, job.train_examples
    changed_fields = [name for name in model_spec.config.get_changed_fields(model_spec.base_config) if name != "layers"]
    if not changed_fields:
        return ""
    summary = f"architecture changes {', '.join(changed_fields)}"
    # Use the longest examples, since a sparse attention pattern may not affect short ones.
    indices = [index for index, length in enumerate(examples.lengths) if length <= model_spec.base_config.context]
    indices.sort(key=lambda index: -examples.lengths[index])
    sample = [examples[index].windows[0] for index in indices[:COMPARISON_EXAMPLE_COUNT]]
    if not sample:
        return f"{summary}; no example is short enough to compare the LM loss on"
    loss = _compute_initial_lm_loss(model_spec, sample, device_config)
    base_model_spec = ModelSpec(model_spec.name, model_spec.revision, {"layers": model_spec.loaded_layer_count})
    base_loss = _compute_initial_lm_loss(base_model_spec, sample, device_config)
    return f"{summary}: LM loss {base_loss:.3f} before, {loss:.3f} after"


def _compute_initial_lm_loss(model_spec: ModelSpec, examples: Sequence[Example], device_config: DeviceConfig) -> float:
    decoder = load_frozen_decoder(model_spec, device_config)
    batches = (PackedBatch.from_examples([example], device_config.device) for example in examples)
    return fmean(compute_mean_lm_loss(decoder, batch, device_config) for batch in batches)
