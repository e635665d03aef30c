"""The recipe: the configuration of the model, the data and the hyperparameters."""

from finetune.recipe.loading import RecipeLike, load_recipe, read_recipe
from finetune.recipe.overrides import Overrides, list_overrides
from finetune.recipe.schema import (
    AnswerFormat,
    DataConfig,
    DataSource,
    HubSplit,
    InMemorySource,
    PromptConfig,
    Recipe,
    TrainConfig,
)

__all__ = [
    "AnswerFormat",
    "DataConfig",
    "DataSource",
    "HubSplit",
    "InMemorySource",
    "Overrides",
    "PromptConfig",
    "Recipe",
    "RecipeLike",
    "TrainConfig",
    "list_overrides",
    "load_recipe",
    "read_recipe",
]
