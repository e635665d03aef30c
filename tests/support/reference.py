"""The GPT-1 paper's equations on transformers' models, with one padded row per sequence."""

import torch
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence


def load_hf_model(model_directory, decoder):
    """Load a checkpoint with transformers, and append the control-token embeddings of `decoder`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32).eval()
    vocab_size = decoder.config.vocab_size
    model.resize_token_embeddings(vocab_size + 3, mean_resizing=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[vocab_size:] = decoder.tokens.control
        model.get_output_embeddings().weight[vocab_size:] = decoder.output_embedding.control
        if decoder.output_embedding.bias is not None:
            model.get_output_embeddings().bias[vocab_size:] = decoder.output_embedding.control_bias
    return model


def compute_states_and_lm_loss(model, examples):
    """Return each sequence's hidden states, and the LM loss averaged within and then across sequences."""
    sequences = [torch.tensor(token_ids) for example in examples for token_ids in example.sequences]
    input_ids = pad_sequence(sequences, batch_first=True)
    attention_mask = pad_sequence([torch.ones_like(sequence) for sequence in sequences], batch_first=True)
    padded_states = model.base_model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
    hidden_states = [row[: len(sequence)] for row, sequence in zip(padded_states, sequences, strict=True)]
    lm_head = model.get_output_embeddings()
    losses = [
        F.cross_entropy(lm_head(row[:-1]), sequence[1:]) for row, sequence in zip(hidden_states, sequences, strict=True)
    ]
    return hidden_states, torch.stack(losses).mean()


def compute_task_loss(task, head, hidden_states, examples, targets):
    """Return the mean squared error for float `targets`, or else the mean cross-entropy."""
    last_token_states = (row[-1] for row in hidden_states)
    losses = []
    for example, target in zip(examples, targets, strict=True):
        branch_states = torch.stack([next(last_token_states) for _ in example.branches])
        logits = head(branch_states)[:, 0] if task == "multiple_choice" else head(branch_states.sum(0))
        losses.append((logits[0] - target) ** 2 if isinstance(target, float) else -logits.log_softmax(0)[target])
    return torch.stack(losses).mean()


def unpack_states(packed_states, examples):
    """Split the decoder's packed hidden states into one tensor per sequence."""
    states_by_example = packed_states.split([example.size for example in examples])
    hidden_states = []
    for example, example_states in zip(examples, states_by_example, strict=True):
        prefix, *branches = example_states.split([len(example.prefix), *map(len, example.branches)])
        hidden_states += [torch.cat([prefix, branch]) for branch in branches]
    return hidden_states


def load_causal_model(model_directory):
    """Return transformers' model and tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32).eval()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_file=str(model_directory / "tokenizer.json"))


def compute_token_log_probabilities(model, token_ids):
    """Return the log-probability of each token after the first, and whether it is the argmax."""
    input_ids = torch.tensor(token_ids)
    log_probabilities = model(input_ids[None, :-1]).logits[0].log_softmax(1)
    return log_probabilities.gather(1, input_ids[1:, None])[:, 0], log_probabilities.argmax(1) == input_ids[1:]
