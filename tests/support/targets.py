"""One target of each kind."""

from finetune.data.labeled.targets import ClassificationTarget, MultiLabelTarget, MultipleChoiceTarget, RegressionTarget

FOUR_CLASS_TARGET = ClassificationTarget(list("abcd"), {}, positive="b", majority=1)
FOUR_LABEL_TARGET = MultiLabelTarget(list("abcd"), {}, majority=(0.0, 1.0, 0.0, 0.0))
CHOICE_TARGET = MultipleChoiceTarget("from_0", majority=0)
REGRESSION_TARGET = RegressionTarget(mean=10, deviation=2)
