import json
import shutil

import pytest

from finetune.jobs.pretraining import prepare_pretraining_job
from tests.support import tiny

LINEAR_SCALING = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}


@pytest.mark.parametrize(
    "family, config_changes, overrides, expected_length",
    [
        ("qwen2", {}, [], 2048),
        ("qwen2", {"max_position_embeddings": 64}, [], 64),
        ("qwen2", {}, ["data.max_length=4096"], 4096),
        ("qwen2", {}, ["architecture.context=4096"], 4096),
        ("llama", LINEAR_SCALING, [], 2048),
        ("llama", {}, [], 32768),
    ],
)
def test_default_max_length_is_capped_for_long_context_models(
    model_directory, tmp_path, family, config_changes, overrides, expected_length
):
    directory = shutil.copytree(model_directory(family), tmp_path / "model")
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text()) | {"max_position_embeddings": 32768} | config_changes
    config_path.write_text(json.dumps(config))
    recipe_path = tiny.write_pretraining_recipe(directory, tmp_path)
    job = prepare_pretraining_job(recipe_path, ["data.max_length=null", *overrides])
    assert job.recipe.data.max_length == expected_length
