"""Converts labeled text to token trees. Does not import torch."""

from finetune.transforms.base import Example, Transform
from finetune.transforms.tasks import TASKS, Classification, Entailment, MultipleChoice, Similarity
from finetune.transforms.tokenizer import Tokenizer
from finetune.transforms.truncation import Truncation

__all__ = [
    "TASKS",
    "Classification",
    "Entailment",
    "Example",
    "MultipleChoice",
    "Similarity",
    "Tokenizer",
    "Transform",
    "Truncation",
]
