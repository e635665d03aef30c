"""The decoder with its task head (equation 3 of the GPT-1 paper), or with its language-model head alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from finetune.model.batch import NextTokenTargets, PackedBatch
from finetune.model.decoder import Decoder
from finetune.model.sharding import copy_local_shard

RETAINED_MEAN_NORM = 4.0  # the part of the mean hidden state that is kept, to act as the head's bias
MIN_RELATIVE_STD = 0.05  # of the mean absolute feature; bounds the scale when the sampled texts are near-identical
HEAD_INIT_STD = 0.02


class Standardizer(nn.Module):
    """A fixed linear map that equalizes the features' variances and projects out most of their mean.

    The mean of GPT-2's hidden states is about thirty times larger than their variation. A head on the raw states
    needs a low learning rate, and dropout on them is mostly noise.
    """

    scale: Tensor  # [width]
    common: Tensor  # [width], the direction of the scaled mean

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(width, device=device))
        self.register_buffer("common", torch.zeros(width, device=device))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._project_out_mean(hidden_states * self.scale)

    def fold_weight(self, weight: Tensor) -> Tensor:
        """Return the head weight for raw hidden states that is equivalent to `weight` on standardized ones."""
        return self._project_out_mean(weight) * self.scale

    def unfold_weight(self, weight: Tensor) -> Tensor:
        """The inverse of `fold_weight`."""
        unscaled_weight = weight / self.scale
        return unscaled_weight + (unscaled_weight @ self.common)[:, None] * self.common / (
            1 - self.common @ self.common
        )

    def _project_out_mean(self, x: Tensor) -> Tensor:
        return x - (x * self.common).sum(1, keepdim=True) * self.common

    def fit(self, hidden_states: Tensor) -> None:
        std = hidden_states.std(0, correction=0)
        min_std = torch.maximum(std.median(), MIN_RELATIVE_STD * hidden_states.abs().mean())
        self.scale.copy_(1 / std.clamp(min=min_std))
        mean = hidden_states.mean(0) * self.scale
        removed_fraction = (1 - RETAINED_MEAN_NORM / mean.norm()).clamp(min=0)
        self.common.copy_(F.normalize(mean, dim=0) * removed_fraction.sqrt())

    def reset(self) -> None:
        self.scale.fill_(1)
        self.common.zero_()


class LanguageModel(nn.Module):
    """A decoder without a task head."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, batch: PackedBatch, targets: NextTokenTargets) -> Tensor:
        """Return the weighted sum of the next-token losses, over the text tokens alone."""
        decoder = self.decoder
        return decoder.backend.compute_lm_loss(decoder(batch), decoder.output_embedding, targets, include_control=False)


class TaskModel(nn.Module):
    """`output_size` is the number of classes, 1 for regression, or None for one score per choice."""

    # FSDP gathers and frees the weights around each of these methods and `forward`, so none may call another.
    FORWARD_METHODS = ("get_pooled_states", "compute_branch_logits", "forward_with_lm_loss")

    def __init__(self, decoder: Decoder, output_size: int | None) -> None:
        super().__init__()
        self.decoder = decoder
        self.is_multiple_choice = output_size is None
        width, device = decoder.config.width, decoder.tokens.weight.device
        self.standardiser = Standardizer(width, device)
        # No bias: transformers' classification heads have none, so a bias could not be exported.
        self.head = nn.Linear(width, output_size or 1, bias=False, device=device)

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.compute_logits(self.decoder(batch, batch.last_token_indices), batch)

    def forward_with_lm_loss(self, batch: PackedBatch, targets: NextTokenTargets) -> tuple[Tensor, Tensor]:
        """Return the logits, and the weighted sum of the next-token losses."""
        hidden_states = self.decoder(batch)
        logits = self.compute_logits(hidden_states.index_select(0, batch.last_token_indices), batch)
        return logits, self.decoder.backend.compute_lm_loss(hidden_states, self.decoder.output_embedding, targets)

    def get_pooled_states(self, batch: PackedBatch) -> Tensor:
        """Return the hidden state at each branch's extract token, [branch_count, width]."""
        return self.decoder(batch, batch.last_token_indices)

    def compute_branch_logits(self, batch: PackedBatch) -> Tensor:
        """Return [branch_count, output_size]. The head is linear, so an example's logits are its branches' sum."""
        features = self.standardiser(self.decoder(batch, batch.last_token_indices))
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features)

    def compute_logits(self, pooled_states: Tensor, batch: PackedBatch) -> Tensor:
        """Map [branch_count, width] to [example_count, output_size], or to [example_count, max_branch_count]."""
        example_ids = batch.example_ids[batch.last_token_indices]
        branch_indices = batch.branch_ids[batch.last_token_indices] - 1
        width, padded_shape = pooled_states.shape[1], (batch.example_count, batch.max_branch_count)
        features = self.standardiser(pooled_states)
        if (
            self.training and self.decoder.dropout_p
        ):  # an example's choices share a mask, so dropout does not bias their ranking
            ones = features.new_ones(batch.example_count, width)
            features = features * self.decoder.backend.apply_dropout(ones, self.decoder.dropout_p)[example_ids]
        with torch.autocast(features.device.type, enabled=False):  # too small to benefit from 16 bits
            if self.is_multiple_choice:
                logits = features.new_full(padded_shape, -torch.inf)
                return logits.index_put((example_ids, branch_indices), self.head(features)[:, 0])
            padded_features = features.new_zeros(*padded_shape, width)
            return self.head(padded_features.index_put((example_ids, branch_indices), features).sum(1))

    @torch.no_grad()
    def init_head(self, pooled_states: Tensor, standardize: bool, initial_weight: Tensor | None = None) -> None:
        """Initialize the head from a sample of `pooled_states`, or from an earlier run's `initial_weight`.

        A standardized head starts at zero. A plain head is the paper's N(0, 0.02), divided by the RMS of each feature
        where that exceeds 1, since a few of GPT-2's features exceed 100 in magnitude.
        """
        weight = torch.zeros(self.head.weight.shape, device=pooled_states.device)
        if standardize:
            self.standardiser.fit(pooled_states)
        else:
            feature_rms = pooled_states.square().mean(0).sqrt()
            weight += HEAD_INIT_STD * torch.randn(weight.shape).to(weight.device) / feature_rms.clamp(min=1)
        if initial_weight is not None:
            weight = self.standardiser.unfold_weight(initial_weight.to(weight))
        copy_local_shard(self.head.weight, weight)


Model = TaskModel | LanguageModel
