"""Unions of the target classes, for annotations and for the schema of run.json."""

from finetune.data.labeled.targets.classification import ClassificationTarget
from finetune.data.labeled.targets.multi_label import MultiLabelTarget
from finetune.data.labeled.targets.multiple_choice import MultipleChoiceTarget
from finetune.data.labeled.targets.regression import RegressionTarget

Target = ClassificationTarget | MultiLabelTarget | RegressionTarget | MultipleChoiceTarget
SingleLabelTarget = ClassificationTarget | MultipleChoiceTarget
