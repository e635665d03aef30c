"""`Run.embed` returns the hidden states that are the input of the head."""

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax

import finetune
from tests.support import tiny


def test_embeddings_equal_hidden_states_of_transformers(trained_run, tmp_path):
    run, rows = trained_run("similarity"), tiny.make_rows("similarity", 5, seed=3)
    reference = transformers.AutoModel.from_pretrained(finetune.export(run.folder, tmp_path / "exported"))
    for row, embedding in zip(rows, run.embed(rows), strict=True):
        input_ids = torch.tensor(run.transform(row["text_a"], row["text_b"]).sequences)
        expected = reference(input_ids).last_hidden_state[:, -1].sum(0)
        np.testing.assert_allclose(embedding, expected.detach(), atol=1e-4)
    assert run.embed([]).shape == (0, 32)


def test_head_maps_choice_embeddings_to_predicted_probabilities(trained_run):
    run, rows = trained_run("multiple_choice"), tiny.make_rows("multiple_choice", 5, seed=3)
    head_weight = run.model.head.weight.detach().numpy()[0]
    for embeddings, row in zip(run.embed(rows), run.predict(rows), strict=True):
        assert softmax(embeddings @ head_weight) == pytest.approx(row["probabilities"], abs=1e-4)
