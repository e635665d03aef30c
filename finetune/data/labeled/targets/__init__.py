"""Target types: classification, multi-label, regression and multiple choice.

A target encodes labels, decodes logits, and implements the other behavior that depends on the type of the labels. Code
elsewhere calls its methods, or looks up its `kind` in a table, and never tests its class.
"""

from finetune.data.labeled.targets.base import EncodedLabels, ExampleLogits
from finetune.data.labeled.targets.classification import ClassificationTarget
from finetune.data.labeled.targets.multi_label import MultiLabelTarget
from finetune.data.labeled.targets.multiple_choice import MultipleChoiceTarget, get_choice_indices
from finetune.data.labeled.targets.named_labels import NamedLabelTarget, normalize_unicode
from finetune.data.labeled.targets.regression import RegressionTarget, parse_number, parse_scores
from finetune.data.labeled.targets.unions import SingleLabelTarget, Target

__all__ = [
    "ClassificationTarget",
    "EncodedLabels",
    "ExampleLogits",
    "MultiLabelTarget",
    "MultipleChoiceTarget",
    "NamedLabelTarget",
    "RegressionTarget",
    "SingleLabelTarget",
    "Target",
    "get_choice_indices",
    "normalize_unicode",
    "parse_number",
    "parse_scores",
]
