"""Compares the CPU time of `train`'s steps with that of a plain loop over `finetune.Model`, on the same batches."""

import argparse
import statistics
import time

import torch

import finetune
from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.training.builder import build_training_loop

WARMUP_STEP_COUNT = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", help="a classification recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--unfused", action="store_true", help="use torch's default AdamW in the plain loop")
    arguments = parser.parse_args()

    overrides = [*arguments.overrides, "train.device=cpu", f"train.max_steps={WARMUP_STEP_COUNT + arguments.steps}"]
    job = prepare_finetuning_job(arguments.recipe, overrides)
    settings = job.recipe.train
    split = job.splits["train"]
    loop = build_training_loop(job)
    model = finetune.Model.from_pretrained(
        job.recipe.model,
        job.transform,
        job.target.output_count,
        settings.lm_weight,
        device="cpu",
        precision=settings.precision,
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, fused=not arguments.unfused)
    collator = finetune.Collator(job.transform)

    train_steps = iter(loop)
    train_seconds = []
    own_seconds = []
    for batch in list(loop.iter_batches()):  # alternate, so that both loops run under the same load
        rows = [split.split.records[index].inputs | {"label": split.targets[index]} for index in batch.indices]
        start_time = time.process_time()
        next(train_steps)
        train_seconds.append(time.process_time() - start_time)

        start_time = time.process_time()
        model(**collator(rows)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        own_seconds.append(time.process_time() - start_time)

    train_mean, own_mean = (statistics.fmean(seconds[WARMUP_STEP_COUNT:]) for seconds in (train_seconds, own_seconds))
    print(f"CPU seconds per step: train {train_mean:.2f}, own loop {own_mean:.2f}; speed {train_mean / own_mean:.1%}")


if __name__ == "__main__":
    main()
