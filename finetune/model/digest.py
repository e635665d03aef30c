"""Identifies a base model: a digest of its weights, and a comparison of its config."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from finetune.architecture.config import DecoderConfig
from finetune.jobs.model_spec import ModelSpec
from finetune.model.checkpoint import CheckpointReader
from finetune.model.weights import build_meta_decoder, get_hf_tensor_views, resolve_tensor_name

FULL_DIGEST_PREFIX = "full:"  # a stored digest without it is a sampled one, written by release 0.3.0 or earlier
THREAD_COUNT = 4  # each loads one tensor; hashlib releases the GIL
CHUNK_ELEMENT_COUNT = 2**20


def compute_weights_digest(model_spec: ModelSpec) -> str:
    """Return a digest of every value that the decoder loads from `model_spec`, or a preset's name.

    The result is independent of the file format, the sharding, the name prefix, lossless changes of dtype, and
    tensors that the decoder does not load (attention masks, the second copy of a tied matrix, removed layers).

    Raises:
        UserError: If a tensor is missing or corrupt.
    """
    if model_spec.preset:
        return model_spec.name
    checkpoint = CheckpointReader.from_model_files(model_spec.files, model_spec.is_tensor_needed)
    tensor_names = _map_tensor_names(model_spec, checkpoint)
    # A run with frozen weights stores only part of its model.
    digest = hashlib.sha256((model_spec.base_digest or "").encode())
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        tensor_digests = pool.map(partial(_hash_tensor, checkpoint), tensor_names.values())
        for name, tensor_digest in zip(tensor_names, tensor_digests, strict=True):
            digest.update(name.encode() + tensor_digest)
    return FULL_DIGEST_PREFIX + digest.hexdigest()


def matches_stored_digest(model_spec: ModelSpec, stored_digest: str, stored_revision: str | None) -> bool:
    """Compare a model's weights with those that a run recorded.

    Args:
        model_spec: The model.
        stored_digest: The digest in the run's manifest.
        stored_revision: The Hub commit in the run's manifest, if any.

    Returns:
        Whether the weights are the same.
    """
    if model_spec.preset or stored_digest.startswith(FULL_DIGEST_PREFIX):
        return compute_weights_digest(model_spec) == stored_digest
    # A sampled digest depends on which file format was cached. A Hub commit identifies the weights in any format.
    if stored_revision is not None and stored_revision == model_spec.revision:
        return True
    return _compute_sampled_digest(CheckpointReader.from_model_files(model_spec.files)) == stored_digest


def describe_config_changes(stored_config: DecoderConfig, config: DecoderConfig) -> list[str]:
    """Return one "FIELD was A and is B" for each field of `config` that differs from `stored_config`."""
    return [
        f"{name} was {stored_value} and is {getattr(config, name)}"
        for name, stored_value in vars(stored_config).items()
        if stored_value != getattr(config, name)
    ]


def _map_tensor_names(model_spec: ModelSpec, checkpoint: CheckpointReader) -> dict[str, str]:
    """Return canonical name → name in `checkpoint`, sorted by canonical name."""
    if model_spec.is_run:
        return {name: name for name in sorted(checkpoint.weight_map)}
    config = replace(model_spec.base_config, layers=model_spec.loaded_layer_count)
    names = sorted(
        hf_tensor.name
        for name, parameter in build_meta_decoder(config).named_parameters()
        for hf_tensor in get_hf_tensor_views(model_spec.family, config, name, parameter.detach())
    )
    return {name: resolve_tensor_name(model_spec, checkpoint, name) for name in names}


def _hash_tensor(checkpoint: CheckpointReader, name: str) -> bytes:
    tensor = checkpoint.read_tensor(name)
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    for chunk in tensor.flatten().split(CHUNK_ELEMENT_COUNT):
        digest.update(chunk.float().contiguous().numpy().data)
    return digest.digest()


def _compute_sampled_digest(checkpoint: CheckpointReader) -> str:
    """Return the digest that releases up to 0.3.0 stored: up to 64 values of each tensor in the files."""
    digest = hashlib.sha256()
    for name in sorted(checkpoint.weight_map):
        tensor = checkpoint.read_tensor(name)
        stride = tensor.numel() // 64 + 1
        digest.update(tensor.flatten()[::stride].float().numpy().tobytes())
    return digest.hexdigest()
