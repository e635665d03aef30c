import torch

from finetune.backends.step_runner import StepInputs


def build_microbatches(objective, indices, token_budget):
    examples = [objective.examples[index] for index in indices]
    return objective.add_model_outputs(objective.build_microbatches(indices, examples, token_budget, seed=0))


def compute_gradients(objective, indices, token_budget=100):
    """Return [task loss, LM loss] and the gradients by parameter name, from plain autograd without a step runner."""
    model = objective.model
    total_losses = torch.zeros(2)
    model.zero_grad()
    for microbatch in build_microbatches(objective, indices, token_budget):
        model.decoder.backend.seed_dropout(microbatch.seed, torch.device("cpu"))
        loss, losses = objective.compute_loss(microbatch)
        loss.backward()
        total_losses += losses
    return total_losses, {name: parameter.grad for name, parameter in model.named_parameters()}


def compute_runner_gradients(loop, indices, token_budget=100):
    """Like `compute_gradients`, through the loop's eager step runner. No weight changes."""
    loop.step_runner.start_step(build_microbatches(loop.objective, indices, token_budget), StepInputs(1, 0.0, 1.0))
    return loop.step_runner.losses, {name: parameter.grad.clone() for name, parameter in loop.parameters.items()}
