"""Parity with transformers on pretrained weights."""

import copy

import pytest
import torch

from finetune.backends.build import build_decoder
from finetune.backends.cpu.backend import CPUBackend
from finetune.backends.device import DeviceConfig
from finetune.jobs.model_spec import ModelSpec
from finetune.model.batch import PackedBatch
from finetune.model.heads import TaskModel
from finetune.model.trainable import TrainableConfig
from finetune.training.finetuning_objective import compute_mean_lm_loss
from finetune.transforms import Entailment, MultipleChoice
from tests.support import reference, tiny

pytestmark = pytest.mark.pretrained
CPU = torch.device("cpu")
STORY = "Mara missed the last train home. She didn't have money for a taxi, and it had started to rain."


@pytest.fixture(scope="module", params=tiny.REAL_MODELS)
def pretrained_case(request):
    model_spec = ModelSpec(request.param)
    tokenizer = model_spec.tokenizer
    examples = [
        MultipleChoice(tokenizer)(STORY, "What did she do?", ["She called her brother.", "She baked a cake."]),
        Entailment(tokenizer)("The council voted on Tuesday to close the old bridge for repairs.", "It is safe."),
    ]
    torch.manual_seed(0)
    return request.param, build_decoder(model_spec, DeviceConfig(CPU, "fp32")).eval(), examples


def compute_lm_loss(decoder, examples, precision):
    decoder.backend = CPUBackend(DeviceConfig(CPU, precision).dtype)
    return compute_mean_lm_loss(decoder, PackedBatch.from_examples(examples, CPU), DeviceConfig(CPU, precision))


@torch.no_grad()
def test_states_and_lm_loss_equal_transformers(pretrained_case):
    name, decoder, examples = pretrained_case
    # In float64, because Pythia's large queries and keys amplify fp32 rounding error to 0.01 in either implementation.
    expected_states, expected_loss = reference.compute_states_and_lm_loss(
        reference.load_hf_model(name, decoder).double(), examples
    )
    actual_states = copy.deepcopy(decoder).double()(PackedBatch.from_examples(examples, CPU))
    torch.testing.assert_close(reference.unpack_states(actual_states, examples), expected_states, atol=2e-4, rtol=1e-4)
    assert compute_lm_loss(decoder, examples, "fp32") == pytest.approx(expected_loss.item(), abs=2e-4)


def test_initial_lm_loss_is_low_and_matches_in_bf16(pretrained_case, monkeypatch):
    name, decoder, examples = pretrained_case
    fp32_loss = compute_lm_loss(decoder, examples, "fp32")
    bf16_loss = compute_lm_loss(decoder, examples, "bf16")
    bf16_config = DeviceConfig(CPU, "bf16")
    torch.manual_seed(0)
    frozen_loss = compute_lm_loss(
        build_decoder(ModelSpec(name), bf16_config, TrainableConfig(freeze="all")), examples, "bf16"
    )
    compute_attention = CPUBackend.compute_attention  # a negligible dropout selects the code path of training
    monkeypatch.setattr(CPUBackend, "compute_attention", lambda *args: compute_attention(*args[:-1], 1e-9))
    training_loss = compute_lm_loss(decoder, examples, "bf16")
    print(
        f"{name}: fp32 {fp32_loss:.4f}; bf16 {bf16_loss:.4f}, in training {training_loss:.4f}, frozen {frozen_loss:.4f}"
    )
    assert fp32_loss < 7
    assert [bf16_loss, training_loss, frozen_loss] == pytest.approx([fp32_loss] * 3, abs=0.02)


@torch.no_grad()
def test_initial_task_loss_is_near_log_of_class_count(pretrained_case):
    _, decoder, examples = pretrained_case
    model, batch = TaskModel(decoder, 6).eval(), PackedBatch.from_examples(examples[1:], CPU)
    model.init_head(model.get_pooled_states(PackedBatch.from_examples(examples[:1], CPU)), standardize=False)
    assert -model(batch).log_softmax(1).mean().item() == pytest.approx(torch.tensor(6).log().item(), abs=0.3)
