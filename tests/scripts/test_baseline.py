"""The transformers baselines compute the same function as finetune, so that their timings are comparable."""

import pytest
import torch
import transformers
from benchmarks import synthetic
from benchmarks.baseline.prediction import PredictionBaseline
from benchmarks.baseline.trainer_script import GPT2WithAuxiliaryLoss, collate_examples, read_examples
from benchmarks.baseline.training import TrainingBaseline
from benchmarks.flops import count_forward_flops
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from finetune.transforms import Example

ROW_COUNT = 4
LENGTHS = tuple(range(8, 44, 3))
OVERRIDES = ["train.device=cpu", "train.precision=fp32", "train.dropout=0", f"train.batch_size={ROW_COUNT}"]


@pytest.fixture
def build_job(tmp_path):
    def build_job(family, task):
        model_directory = synthetic.save_model(synthetic.build_small_config(family), tmp_path / family, "cpu")
        return synthetic.build_job(model_directory, task, ROW_COUNT, LENGTHS, OVERRIDES)

    return build_job


def compute_reference_loss(baseline, job):
    """Run each sequence alone, without padding, through transformers' own attention and LM loss."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(job.recipe.model, vocab_size=baseline.model.config.vocab_size),
        dtype=torch.float32,
    ).eval()
    model.load_state_dict(baseline.model.state_dict())
    lm_losses, task_losses = [], []
    for index, example in enumerate(job.train_examples):
        sequences = [torch.tensor([sequence]) for sequence in example.sequences]
        lm_losses += [model(input_ids, labels=input_ids).loss for input_ids in sequences]
        if job.recipe.task == "language_modelling":
            continue
        hidden_states = torch.stack([model.base_model(input_ids).last_hidden_state[0, -1] for input_ids in sequences])
        target = torch.tensor(job.splits["train"].targets[index])
        logits = (
            baseline.head(hidden_states)[:, 0]
            if job.recipe.task == "multiple_choice"
            else baseline.head(hidden_states.sum(0))
        )
        task_losses.append((logits[0] - target) ** 2 if target.is_floating_point() else F.cross_entropy(logits, target))
    lm_loss = torch.stack(lm_losses).mean()
    return (torch.stack(task_losses).mean() + 0.5 * lm_loss if task_losses else lm_loss).item()


@pytest.mark.parametrize(
    "family, task",
    [
        ("gpt2", "entailment"),
        ("gpt1", "multiple_choice"),
        ("llama", "similarity"),
        ("gpt_neo", "classification"),
        ("pythia", "language_modelling"),
    ],
)
def test_padded_loss_equals_loss_of_unpadded_sequences(build_job, family, task):
    job = build_job(family, task)
    baseline = TrainingBaseline(job, is_tuned=True)
    [[microbatch]] = baseline.collate_epoch(ROW_COUNT)
    assert baseline.compute_loss(*microbatch).item() == pytest.approx(compute_reference_loss(baseline, job), abs=1e-4)


@pytest.mark.parametrize("uses_cuda_graphs", [False, True])
def test_gradients_do_not_depend_on_microbatch_size_or_earlier_steps(build_job, uses_cuda_graphs):
    baseline = TrainingBaseline(build_job("gpt2", "multiple_choice"), is_tuned=True)
    gradients = []
    baseline.uses_cuda_graphs = uses_cuda_graphs
    for microbatch_size in (ROW_COUNT, 3):
        baseline.accumulate_gradients(baseline.collate(range(ROW_COUNT), microbatch_size))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in baseline.parameters]))
    assert gradients[0].norm() > 0.1
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_loss_traces_as_one_graph_for_all_lengths(build_job):
    baseline = TrainingBaseline(build_job("gpt2", "entailment"), is_tuned=True)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    baseline.loss_function = torch.compile(baseline.compute_loss, backend=record_graph, fullgraph=True)
    baseline.run_steps(baseline.collate_epoch(microbatch_size=2))
    assert len(graphs) == 1


def test_trainer_script_has_same_tokens_and_loss_as_training_baseline(build_job):
    job = build_job("gpt2", "entailment")
    baseline = TrainingBaseline(job, is_tuned=True)
    examples = read_examples(
        job.recipe.data.train, job.model_spec.tokenizer.backend, synthetic.SMALL_SIZES["vocab_size"]
    )
    assert [[example["input_ids"]] for example in examples] == [example.sequences for example in job.train_examples]

    model = GPT2WithAuxiliaryLoss(baseline.model.config).train()
    model.transformer = baseline.model.transformer
    model.score = baseline.head
    actual_loss = model(**collate_examples(examples))["loss"].item()
    assert actual_loss == pytest.approx(compute_reference_loss(baseline, job), abs=1e-4)


def test_sorted_prediction_returns_probabilities_in_input_order(trained_run):
    baseline = PredictionBaseline(trained_run().folder, is_tuned=True, precision="fp32")
    texts = ["the cat sat on a mat", "good", "a dog ran far home good", "bad cat", "the mat"]
    actual = torch.tensor([row["probabilities"] for row in baseline.predict_texts(texts, batch_size=2)])
    expected = torch.cat([baseline.compute_probabilities(baseline.transform(text=text).sequences) for text in texts])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_linear_flops_equal_flop_counter_of_transformers_model(build_job, family):
    job = build_job(family, "classification")
    token_count = 20
    model = transformers.AutoModelForCausalLM.from_pretrained(job.recipe.model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, token_count, dtype=torch.long))
    operator_flops = counter.get_flop_counts()["Global"]
    expected = operator_flops[torch.ops.aten.mm] + operator_flops.get(torch.ops.aten.addmm, 0)
    examples = [Example([], [[1] * token_count])]
    assert count_forward_flops(job.model_spec.config, examples, has_lm_loss=True)[0] == expected
