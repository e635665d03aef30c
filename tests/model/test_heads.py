import torch
from torch.testing import assert_close

from finetune.jobs.finetuning import prepare_finetuning_job
from finetune.model.batch import PackedBatch
from finetune.model.heads import RETAINED_MEAN_NORM, Standardizer
from finetune.training.builder import build_training_loop


def fit_standardizer(hidden_states):
    standardizer = Standardizer(hidden_states.shape[1], hidden_states.device)
    standardizer.fit(hidden_states)
    return standardizer


def test_standardizer_normalizes_features_and_folds_into_head_weight():
    torch.manual_seed(0)
    hidden_states = torch.randn(200, 64) * torch.logspace(-0.5, 1, 64) + 100 * torch.randn(64)
    standardizer, weight = fit_standardizer(hidden_states), torch.randn(3, 64)
    standardized = standardizer(hidden_states)
    assert_close(standardized.mean(0).norm(), torch.tensor(RETAINED_MEAN_NORM), atol=0.01, rtol=0)
    assert standardized.std(0).max() < 1.1
    assert_close(hidden_states @ standardizer.fold_weight(weight).T, standardized @ weight.T, atol=1e-3, rtol=0)


def test_standardizer_output_is_bounded_for_zero_variance_sample():
    hidden_state = torch.linspace(-1, 1, 64)[None]
    assert fit_standardizer(hidden_state.repeat(5, 1))(hidden_state + 0.01).abs().max() < 2


def test_choices_share_the_head_dropout_mask(make_recipe):
    loop = build_training_loop(
        prepare_finetuning_job(make_recipe("multiple_choice"), ["train.dropout=0.5", "train.head=plain"])
    )
    batch = PackedBatch.from_examples(loop.objective.examples[:4])
    logits = loop.objective.model.train().compute_logits(torch.ones(len(batch.last_token_indices), 32), batch)
    assert_close(logits[:, 0], logits[:, 1])
    assert len(logits[:, 0].unique()) == 4
