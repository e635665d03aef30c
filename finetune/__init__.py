"""GPT-1 style transfer learning. The public names are imported lazily, so `import finetune` does not load torch."""

__lazy_modules__ = [
    "finetune.api.checkpoints",
    "finetune.api.collator",
    "finetune.api.comparison",
    "finetune.api.description",
    "finetune.api.estimator",
    "finetune.api.generation",
    "finetune.api.inspection",
    "finetune.api.model",
    "finetune.api.prompting",
    "finetune.api.proposal",
    "finetune.api.seeds",
    "finetune.api.thresholds",
    "finetune.api.training",
    "finetune.errors",
    "finetune.exporting.exporter",
    "finetune.inference.run",
    "finetune.inference.text_run",
    "finetune.recipe.registry",
    "finetune.reporting.page",
    "finetune.training.callbacks",
]

from finetune.api.checkpoints import checkpoints
from finetune.api.collator import Collator
from finetune.api.comparison import compare
from finetune.api.description import describe
from finetune.api.estimator import Classifier
from finetune.api.generation import generate
from finetune.api.inspection import inspect
from finetune.api.model import Model
from finetune.api.prompting import prompt
from finetune.api.proposal import init
from finetune.api.seeds import train_seeds
from finetune.api.thresholds import threshold
from finetune.api.training import pretrain, train
from finetune.errors import UserError
from finetune.exporting.exporter import export
from finetune.inference.run import Run, evaluate, load, predict
from finetune.inference.text_run import TextRun
from finetune.recipe.registry import copy_recipe, recipes
from finetune.reporting.page import report
from finetune.training.callbacks import Callback
from finetune.version import __version__

__all__ = [
    "Callback",
    "Classifier",
    "Collator",
    "Model",
    "Run",
    "TextRun",
    "UserError",
    "__version__",
    "checkpoints",
    "compare",
    "copy_recipe",
    "describe",
    "evaluate",
    "export",
    "generate",
    "init",
    "inspect",
    "load",
    "predict",
    "pretrain",
    "prompt",
    "recipes",
    "report",
    "threshold",
    "train",
    "train_seeds",
]
