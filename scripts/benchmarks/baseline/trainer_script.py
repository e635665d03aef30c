"""Fine-tunes GPT-2 on an entailment task with transformers' Trainer: the same job as `finetune train` by default.

It optimizes task loss + 0.5 · LM loss, evaluates after each epoch, saves the best weights, and scores them at the end.
It is tuned: bf16, batches grouped by length, fused GELU and AdamW, an aligned vocabulary, no attention mask, and no
optimizer state in checkpoints. It is not compiled, since compilation takes longer than the training.
It imports nothing from finetune, so that its start-up time excludes finetune's imports.
"""

import argparse
import json
from pathlib import Path

import tokenizers
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, EvalPrediction, GPT2ForSequenceClassification, Trainer, TrainingArguments

LM_WEIGHT = 0.5
CONTROL_TOKEN_COUNT = 3


class GPT2WithAuxiliaryLoss(GPT2ForSequenceClassification):
    """Adds the next-token loss to the classification loss in training."""

    def forward(self, input_ids: Tensor, last_token_indices: Tensor, labels: Tensor) -> dict[str, Tensor]:
        hidden_states = self.transformer(input_ids=input_ids, use_cache=False).last_hidden_state
        sequence_indices = torch.arange(len(input_ids), device=input_ids.device)
        logits = self.score(hidden_states[sequence_indices, last_token_indices])
        loss = F.cross_entropy(logits, labels)
        if self.training:
            lm_logits = F.linear(hidden_states[:, :-1], self.transformer.wte.weight)
            token_losses = F.cross_entropy(lm_logits.flatten(0, 1), input_ids[:, 1:].flatten(), reduction="none")
            has_next_token = torch.arange(lm_logits.shape[1], device=input_ids.device) < last_token_indices[:, None]
            sequence_losses = (token_losses.view_as(has_next_token) * has_next_token).sum(1) / last_token_indices
            loss = loss + LM_WEIGHT * sequence_losses.mean()
        return {"loss": loss, "logits": logits}


def read_examples(path: Path, tokenizer: tokenizers.Tokenizer, vocab_size: int) -> list[dict]:
    """Return the rows of a JSON Lines file as token ids and labels. The control tokens follow `vocab_size`."""
    start_id, delimiter_id, extract_id = range(vocab_size, vocab_size + CONTROL_TOKEN_COUNT)
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    premises = tokenizer.encode_batch_fast([row["premise"] for row in rows])
    hypotheses = tokenizer.encode_batch_fast([row["hypothesis"] for row in rows])
    return [
        {"input_ids": [start_id, *premise.ids, delimiter_id, *hypothesis.ids, extract_id], "label": row["label"]}
        for row, premise, hypothesis in zip(rows, premises, hypotheses, strict=True)
    ]


def collate_examples(examples: list[dict]) -> dict[str, Tensor]:
    """Return one right-padded batch."""
    return {
        "input_ids": pad_sequence([torch.tensor(example["input_ids"]) for example in examples], batch_first=True),
        "last_token_indices": torch.tensor([len(example["input_ids"]) - 1 for example in examples]),
        "labels": torch.tensor([example["label"] for example in examples]),
    }


def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
    """Return the accuracy of an evaluation."""
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("data_directory", type=Path, help="contains train.jsonl and validation.jsonl")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()

    config = AutoConfig.from_pretrained(arguments.model_directory, activation_function="gelu_pytorch_tanh")
    tokenizer = tokenizers.Tokenizer.from_file(str(arguments.model_directory / "tokenizer.json"))
    train_examples, validation_examples = (
        read_examples(arguments.data_directory / f"{split}.jsonl", tokenizer, config.vocab_size)
        for split in ("train", "validation")
    )
    has_gpu = torch.cuda.is_available()
    model = GPT2WithAuxiliaryLoss.from_pretrained(arguments.model_directory, config=config, dtype=torch.float32)
    model.to("cuda" if has_gpu else "cpu")
    model.resize_token_embeddings(config.vocab_size + CONTROL_TOKEN_COUNT, pad_to_multiple_of=64, mean_resizing=False)
    training_arguments = TrainingArguments(
        output_dir=str(arguments.output_directory),
        num_train_epochs=3,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        learning_rate=6.25e-5,
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        bf16=has_gpu,
        train_sampling_strategy="group_by_length",
        eval_strategy="epoch",
        save_strategy="best",
        save_only_model=True,
        save_total_limit=1,
        metric_for_best_model="accuracy",
        load_best_model_at_end=True,
        logging_nan_inf_filter=False,  # it would synchronize with the GPU in every step
        remove_unused_columns=False,
        dataloader_pin_memory=has_gpu,
        accelerator_config={"non_blocking": has_gpu},
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        model,
        training_arguments,
        data_collator=collate_examples,
        train_dataset=train_examples,
        eval_dataset=validation_examples,
        compute_metrics=compute_metrics,
    )
    trainer.train()
    trainer.save_state()
    trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    main()
