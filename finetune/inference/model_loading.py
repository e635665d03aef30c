"""Loads the model of a stored run, for inference or as the initial weights of another training run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from finetune.backends.build import build_decoder
from finetune.backends.cpu.inference import optimize_for_inference
from finetune.backends.device import DeviceConfig
from finetune.backends.selection import build_backend
from finetune.console import log_warning
from finetune.errors import UserError
from finetune.inference.run_weights import restore_checkpoint_weights, restore_weights
from finetune.jobs.model_spec import ModelSpec
from finetune.model.decoder import Decoder
from finetune.model.digest import describe_config_changes, matches_stored_digest
from finetune.model.heads import LanguageModel, TaskModel
from finetune.model.trainable import TrainableConfig, merge_adapters
from finetune.model.weights import WeightInitializer, build_meta_decoder, init_control_embeddings, make_copy_initializer
from finetune.runs.folder import RECIPE_FILE, WEIGHTS_FILE, StoredRun


def load_task_model(run: StoredRun, device_config: DeviceConfig) -> TaskModel:
    """Load the decoder and the head of a fine-tuning run.

    Args:
        run: The run. If its training is incomplete, a warning is logged and its best weights so far are loaded.
        device_config: The device and precision to load for.

    Returns:
        The model, in evaluation mode.

    Raises:
        UserError: If the weights are missing or corrupt, or the base model has moved or changed.
    """
    return _load_model(run, device_config, partial(TaskModel, output_size=run.target.output_count))


def load_language_model(run: StoredRun, device_config: DeviceConfig) -> LanguageModel:
    """Load the decoder of any run, without a task head. Arguments and errors are those of `load_task_model`."""
    return _load_model(run, device_config, LanguageModel)


def load_run_initializer(model_spec: ModelSpec) -> WeightInitializer | None:
    """Load the weights of an earlier run as the initial weights of a decoder.

    Args:
        model_spec: The model to start from.

    Returns:
        An initializer that copies the run's decoder, with any LoRA merged; or None if `model_spec` is not a run.

    Raises:
        UserError: If the run cannot be loaded.
    """
    if not model_spec.is_run:
        return None
    run = StoredRun.open(Path(model_spec.name))
    model = load_language_model(run, DeviceConfig.from_options("cpu", "fp32"))
    merge_adapters(model.decoder)
    if run.manifest.target is None:  # pre-training leaves the control embeddings untrained
        init_control_embeddings(model, model_spec)
    return make_copy_initializer(model.decoder)


def load_frozen_decoder(model_spec: ModelSpec, device_config: DeviceConfig) -> Decoder:
    """Load a decoder for inference only.

    Args:
        model_spec: A pretrained model or a run.
        device_config: The device and precision to load for.

    Returns:
        The decoder, in evaluation mode.

    Raises:
        UserError: If the weights cannot be loaded.
    """
    with device_config.fork_rng():
        initializer = load_run_initializer(model_spec)
        decoder = build_decoder(model_spec, device_config, TrainableConfig(freeze="all"), init_weights=initializer)
    return optimize_for_inference(decoder, device_config)


def _load_model[M: (TaskModel, LanguageModel)](
    run: StoredRun, device_config: DeviceConfig, build_model: Callable[[Decoder], M]
) -> M:
    if not (run.manifest.finished or run.checkpoint):
        hint = "To finish it, run the same command with --resume."
        if not (run.folder / WEIGHTS_FILE).exists():
            raise UserError(f"{run.folder} is incomplete: its training has not saved {WEIGHTS_FILE} yet. {hint}")
        log_warning(f"The training of {run.folder} is incomplete; loading its best weights so far. {hint}")
    with device_config.fork_rng():  # all randomly initialized weights are overwritten
        if run.manifest.base_sha256:
            decoder = _load_base_decoder(run, device_config, run.manifest.base_sha256)
        else:
            decoder = build_meta_decoder(run.manifest.switches).to_empty(device=device_config.device)
            decoder.backend = build_backend(device_config, decoder.config)
        model = build_model(decoder).eval()
    if run.checkpoint:
        restore_checkpoint_weights(run.checkpoint, model)
    else:
        restore_weights(run.folder, model)
    return model


def _load_base_decoder(run: StoredRun, device_config: DeviceConfig, base_digest: str) -> Decoder:
    """Load the base model of a run that stores only its trained weights, and verify that it has not changed."""
    recipe = run.recipe
    hint = (
        f"{run.folder} stores only the weights that it trained. If its base model has moved, "
        f"update `model` in {RECIPE_FILE}."
    )
    try:
        model_spec = ModelSpec(recipe.model, recipe.revision, recipe.architecture.get_overrides(), strict=False)
    except UserError as error:
        raise UserError(f"{error}\n{hint}") from error
    if changes := describe_config_changes(run.manifest.switches, model_spec.config):
        raise UserError(f"The config of '{recipe.model}' changed after training: {'; '.join(changes)}.\n{hint}")
    if not matches_stored_digest(model_spec, base_digest, run.manifest.revision):
        raise UserError(f"The weights of '{recipe.model}' differ from those that this run was trained on.\n{hint}")
    trainable_config = TrainableConfig(recipe.lora, recipe.train.freeze)
    return build_decoder(model_spec, device_config, trainable_config, init_weights=load_run_initializer(model_spec))
