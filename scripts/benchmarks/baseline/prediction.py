"""A prediction loop over transformers' padded batches."""

from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path

import numpy as np
import tokenizers
import torch
from torch import Tensor

import finetune
from benchmarks.baseline.model import get_compute_dtype, load_model


class PredictionBaseline:
    """The base model of a finetune run, with an untrained head of the same shape.

    Args:
        run_directory: Supplies the model's name, the tokenizer and the number of outputs.
        is_tuned: Store the weights in the dtype of `precision`, and fuse GELU. Otherwise the weights are fp32.
        device: `cpu` or `cuda`.
        precision: A value of `train.precision`.
    """

    def __init__(self, run_directory: Path, is_tuned: bool, device: str = "cpu", precision: str = "auto") -> None:
        run = finetune.load(run_directory, device="cpu")
        dtype = get_compute_dtype(device, precision if is_tuned else "fp32")
        self.device = device
        self.transform = run.transform
        self.tokenizer = tokenizers.Tokenizer.from_file(str(run_directory / "tokenizer.json"))
        self.model = load_model(run.recipe.model, run.transform.extract + 1, 0.0, is_tuned, device, dtype).base_model
        self.head = torch.nn.Linear(
            self.model.config.hidden_size, run.target.output_count or 1, device=device, dtype=dtype
        )

    @torch.inference_mode()
    def compute_probabilities(self, sequences: Sequence[list[int]]) -> Tensor:
        """Return [sequence_count, output_count] probabilities for one batch, without synchronizing with the device."""
        lengths = np.fromiter(map(len, sequences), np.int64)
        padded_ids = np.zeros((len(sequences), lengths.max()), np.int64)
        padded_ids[np.arange(padded_ids.shape[1]) < lengths[:, None]] = np.fromiter(
            chain.from_iterable(sequences), np.int64
        )
        input_ids = self._copy_to_device(padded_ids)
        last_token_indices = self._copy_to_device(lengths - 1)
        hidden_states = self.model(input_ids=input_ids).last_hidden_state  # right padding needs no mask
        pooled_states = hidden_states[torch.arange(len(sequences), device=self.device), last_token_indices]
        return self.head(pooled_states).float().softmax(1)

    def _copy_to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device == "cuda" else tensor

    def predict_texts(self, texts: Sequence[str], batch_size: int) -> list[dict]:
        """Tokenize `texts`, run length-sorted batches, and return each text's prediction in the original order."""
        start_id = self.transform.start
        extract_id = self.transform.extract
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        sequences = [[start_id, *encoding.ids, extract_id] for encoding in encodings]
        sorted_indices = np.argsort([len(sequence) for sequence in sequences])
        batches = batched((sequences[index] for index in sorted_indices.tolist()), batch_size)
        sorted_probabilities = torch.cat([self.compute_probabilities(batch) for batch in batches]).cpu().numpy()
        probabilities = sorted_probabilities[np.argsort(sorted_indices)]
        return [
            {"prediction": prediction, "probabilities": row_probabilities}
            for prediction, row_probabilities in zip(
                probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True
            )
        ]
