"""AdamW's parameter groups and learning-rate schedule."""

import math

from finetune.backends.step_runner import ParameterGroup
from finetune.recipe import TrainConfig
from finetune.training.objective import Objective


def build_parameter_groups(objective: Objective, train_config: TrainConfig) -> list[ParameterGroup]:
    """As in the paper, weight decay applies only to matrices. The head has its own learning rate."""
    decoder_parameters = set(objective.model.decoder.parameters())
    matrices, vectors, head_parameters = [], [], []
    for parameter in objective.get_trainable_parameters().values():
        if parameter not in decoder_parameters:
            head_parameters.append(parameter)
        elif parameter.ndim > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    head_lr = train_config.head_lr or train_config.lr
    return [
        ParameterGroup(matrices, train_config.weight_decay),
        ParameterGroup(vectors, weight_decay=0.0),
        ParameterGroup(head_parameters, train_config.weight_decay, lr_scale=head_lr / train_config.lr),
    ]


def get_learning_rate(step: int, total_steps: int, train_config: TrainConfig) -> float:
    """Return the learning rate of `step`, counted from 1. It is not zero at the first step or the last."""
    warmup_steps = round(train_config.warmup * total_steps)
    if step <= warmup_steps:
        return train_config.lr * step / warmup_steps
    progress = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return train_config.lr * factors[train_config.schedule]
