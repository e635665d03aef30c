"""finetune's training step, on transformers' models and padded batches."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.baseline.model import get_compute_dtype, load_model
from benchmarks.recipes import get_lm_weight
from finetune.jobs.finetuning import FinetuningJob
from finetune.jobs.pretraining import PretrainingJob


class MicroBatch(NamedTuple):
    """Right-padded sequences, one for each branch of each example."""

    input_ids: Tensor  # [sequence_count, max_seq_len]
    last_token_indices: Tensor  # [sequence_count]
    targets: Tensor  # [example_count]; zeros in pre-training


class TrainingBaseline:
    """A transformers model with a linear head and AdamW, set up from a job's recipe.

    Args:
        job: Supplies the model, the examples and the hyperparameters.
        is_tuned: Use 16-bit autocast where `device` has it, 16-bit frozen weights, and fused GELU and AdamW.
        device: `cpu` or `cuda`.
    """

    def __init__(self, job: FinetuningJob | PretrainingJob, is_tuned: bool, device: str = "cpu") -> None:
        self.job = job
        self.settings = job.recipe.train
        self.device = device
        self.lm_weight = get_lm_weight(job)
        self.has_task_loss = isinstance(job, FinetuningJob)
        self.output_count = job.target.output_count if self.has_task_loss else None  # None: one score for each choice
        self.compute_dtype = get_compute_dtype(device, self.settings.precision if is_tuned else "fp32")
        weight_dtype = self.compute_dtype if job.recipe.lora else torch.float32
        vocab_size = job.model_spec.tokenizer.control_ids.stop
        self.model = load_model(job.recipe.model, vocab_size, self.settings.dropout, is_tuned, device, weight_dtype)
        if job.recipe.lora:
            self._add_lora(job.recipe.lora.rank)
        self.model.train()
        self.head = nn.Linear(self.model.config.hidden_size, self.output_count or 1, device=device)
        parameters = [*self.model.parameters(), *self.head.parameters()]
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, self.settings.lr, fused=is_tuned or None)
        self.loss_function: Callable[..., Tensor] = self.compute_loss
        self.uses_cuda_graphs = False

    def _add_lora(self, rank: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=rank, target_modules="all-linear", fan_in_fan_out=self.model.config.model_type == "gpt2")
        inject_adapter_in_model(config, self.model)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        for module in self.model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):  # autocast would immediately undo peft's cast to fp32
                module.cast_input_dtype_enabled = False

    def compile_model(self, use_cuda_graphs: bool = False) -> None:
        """Compile the model and both losses as one graph, and optionally replay it as CUDA graphs."""
        self.uses_cuda_graphs = use_cuda_graphs
        # "triton.cudagraphs" is mode="reduce-overhead". Mix-order reduction guards on the token count, and would
        # recompile the whole model for the longest batches.
        options = {"triton.cudagraphs": use_cuda_graphs, "triton.mix_order_reduction": False}
        self.loss_function = torch.compile(self.compute_loss, options=options)

    def compile_blocks(self) -> None:
        """Compile one block for all layers, and the LM loss. For a deep model, this compiles much faster."""
        self.compute_lm_loss = torch.compile(self.compute_lm_loss, dynamic=True)
        for block in next(module for module in self.model.base_model.children() if isinstance(module, nn.ModuleList)):
            block.compile(dynamic=True)

    def collate(self, indices: Sequence[int], microbatch_size: int) -> list[MicroBatch]:
        """Return the training examples at `indices` as micro-batches on the device.

        Raises:
            ValueError: If the examples of a micro-batch differ in their number of sequences.
        """
        microbatches = []
        for microbatch_indices in batched(indices, microbatch_size):
            example_sequences = [self.job.train_examples[index].sequences for index in microbatch_indices]
            if len(sequence_counts := set(map(len, example_sequences))) > 1:
                raise ValueError(f"Examples must have equal sequence counts, got {sorted(sequence_counts)}.")
            sequences = [torch.tensor(input_ids) for example in example_sequences for input_ids in example]
            targets = [
                self.job.splits["train"].targets[index] if self.has_task_loss else 0 for index in microbatch_indices
            ]
            microbatch = MicroBatch(
                pad_sequence(sequences, batch_first=True).to(self.device),
                torch.tensor([len(sequence) - 1 for sequence in sequences], device=self.device),
                torch.tensor(targets, device=self.device),
            )
            microbatches.append(microbatch)
        return microbatches

    def collate_epoch(self, microbatch_size: int) -> list[list[MicroBatch]]:
        """Return the micro-batches of each step of one epoch, with the examples sorted by length."""
        sorted_indices = sorted(
            range(len(self.job.train_examples)), key=lambda index: self.job.train_examples[index].max_sequence_length
        )
        steps = [self.collate(batch, microbatch_size) for batch in batched(sorted_indices, self.settings.batch_size)]
        input_ids = [microbatch.input_ids for step in steps for microbatch in step]
        if len({tensor.shape[1] for tensor in input_ids}) > 1:  # so that one compilation serves every length
            for tensor in input_ids:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return steps

    def compute_loss(self, input_ids: Tensor, last_token_indices: Tensor, targets: Tensor) -> Tensor:
        """Return the mean of task loss + λ · LM loss over the examples of a micro-batch."""
        with torch.autocast(self.device, self.compute_dtype, enabled=self.compute_dtype != torch.float32):
            # Padding follows every token that a loss reads, so an attention mask would change nothing.
            hidden_states = self.model.base_model(input_ids=input_ids).last_hidden_state
            loss = 0.0
            if self.has_task_loss:
                sequence_indices = torch.arange(input_ids.shape[0], device=input_ids.device)
                loss += self.compute_task_loss(hidden_states[sequence_indices, last_token_indices], targets)
            if self.lm_weight:
                loss = loss + self.lm_weight * self.compute_lm_loss(hidden_states, input_ids, last_token_indices)
        return loss

    def compute_task_loss(self, pooled_states: Tensor, targets: Tensor) -> Tensor:
        """Return the head's mean loss, from each sequence's last hidden state."""
        branch_states = pooled_states.unflatten(0, (targets.shape[0], -1))  # [example_count, branch_count, width]
        if self.output_count is None:
            logits = self.head(F.dropout(branch_states, self.settings.dropout))[..., 0]
        else:
            logits = self.head(F.dropout(branch_states.sum(1), self.settings.dropout))
        if targets.is_floating_point():
            return F.mse_loss(logits[:, 0].float(), targets)
        return F.cross_entropy(logits.float(), targets)

    def compute_lm_loss(self, hidden_states: Tensor, input_ids: Tensor, last_token_indices: Tensor) -> Tensor:
        """Return the next-token loss, averaged within each sequence and then over sequences."""
        logits = self.model.get_output_embeddings()(hidden_states[:, :-1])
        token_losses = F.cross_entropy(logits.flatten(0, 1), input_ids[:, 1:].flatten(), reduction="none")
        has_next_token = torch.arange(logits.shape[1], device=logits.device) < last_token_indices[:, None]
        return ((token_losses.view_as(has_next_token) * has_next_token).sum(1) / last_token_indices).mean()

    def accumulate_gradients(self, microbatches: Sequence[MicroBatch]) -> None:
        """Set each parameter's gradient to that of the mean loss over `microbatches`."""
        # A CUDA graph overwrites its outputs at the next replay, so accumulation needs buffers outside its pool.
        needs_buffers = self.uses_cuda_graphs and len(microbatches) > 1
        self.optimizer.zero_grad(set_to_none=not needs_buffers)
        if needs_buffers:
            for parameter in self.parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        example_count = sum(len(microbatch.targets) for microbatch in microbatches)
        for microbatch in microbatches:
            torch.compiler.cudagraph_mark_step_begin()
            (self.loss_function(*microbatch) * (len(microbatch.targets) / example_count)).backward()

    def run_steps(self, steps: Sequence[Sequence[MicroBatch]]) -> None:
        """Take one optimizer step on each list of micro-batches. The host never synchronizes with the device."""
        for microbatches in steps:
            self.accumulate_gradients(microbatches)
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
            self.optimizer.step()
