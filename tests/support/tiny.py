"""Tiny random models, and small tasks that they can learn."""

import json
import random
from functools import partial

import tokenizers
import torch
import transformers
import yaml

VOCAB_SIZE, CONTEXT_LENGTH = 300, 48
_GPT_SIZES = {"vocab_size": VOCAB_SIZE, "n_positions": CONTEXT_LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 4}
_SPECIAL_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 0}
_NEO_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": CONTEXT_LENGTH,
    "hidden_size": 32,
    **_SPECIAL_TOKEN_IDS,
}
_NEOX_SIZES = {**_NEO_SIZES, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 56}
_GROUPED_HEADS = {"num_key_value_heads": 2, "pad_token_id": None}
_SLIDING_WINDOW = {"sliding_window": 4, "use_sliding_window": True}
_DESCENDANTS = {  # between them, these set every rotary scaling, and windows shorter than the examples
    "opt": {"model_type": "opt", "ffn_dim": 56, "pad_token_id": None},
    "phi": {"model_type": "phi", **_GROUPED_HEADS},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 50.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "mistral": {"model_type": "mistral", **_GROUPED_HEADS, "head_dim": 12, "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", **_GROUPED_HEADS, **_SLIDING_WINDOW, "max_window_layers": 1},
    "qwen3": {
        "model_type": "qwen3",
        **_GROUPED_HEADS,
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50.0,
            "factor": 2.0,
            "beta_fast": 2.0,
            "original_max_position_embeddings": 24,
        },
    },
    "smollm3": {"model_type": "smollm3", **_GROUPED_HEADS, **_SLIDING_WINDOW, "no_rope_layer_interval": 2},
    "gemma3": {
        "model_type": "gemma3_text",
        "pad_token_id": None,  # transformers gives that embedding no gradient, and by default it is BOS here
        "num_key_value_heads": 1,
        "head_dim": 12,
        "query_pre_attn_scalar": 20,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
        },
    },
}
CONFIGS = {
    "gpt1": lambda: transformers.OpenAIGPTConfig(**_GPT_SIZES),
    "gpt2": lambda: transformers.GPT2Config(**_GPT_SIZES, **_SPECIAL_TOKEN_IDS),
    "gpt2_untied": lambda: transformers.GPT2Config(
        **_GPT_SIZES,
        **_SPECIAL_TOKEN_IDS,
        tie_word_embeddings=False,
        n_inner=40,
        activation_function="relu",
        scale_attn_weights=False,
    ),
    "gpt_neo": lambda: transformers.GPTNeoConfig(
        **_NEO_SIZES, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]], window_size=4
    ),
    "gptj": lambda: transformers.GPTJConfig(**_GPT_SIZES, **_SPECIAL_TOKEN_IDS, rotary_dim=4),
    "pythia": lambda: transformers.GPTNeoXConfig(**_NEOX_SIZES, rotary_pct=0.5),
    "neox_sequential": lambda: transformers.GPTNeoXConfig(
        **_NEOX_SIZES, rotary_pct=1.0, use_parallel_residual=False, attention_bias=False, tie_word_embeddings=True
    ),
    "llama": lambda: transformers.LlamaConfig(**_NEOX_SIZES, num_key_value_heads=2, head_dim=12, rope_theta=500.0),
    **{
        name: partial(transformers.AutoConfig.for_model, **_NEOX_SIZES | values)
        for name, values in _DESCENDANTS.items()
    },
}
FAMILIES = ["gpt1", "gpt2", "gpt_neo", "gptj", "pythia", "llama", *_DESCENDANTS]
# The other descendants add no operation and no module type, so the slower tests omit them.
CORE_CONFIGS = [name for name in CONFIGS if name not in _DESCENDANTS or name == "gemma3"]
REAL_MODELS = [
    "openai-community/openai-gpt",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/gpt-neo-125m",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M",
]
TASKS = ["classification", "entailment", "similarity", "multiple_choice"]
NEUTRAL_WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "home"]


def save_model(family, directory, noise=0.1, **save_options):
    """Save a random model of `CONFIGS[family]` and a tokenizer to `directory`, and return `directory`."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    with torch.no_grad():
        for parameter in model.parameters():  # biases of 0 and norms of 1 would hide an incorrect name mapping
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(directory, **save_options)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = " ".join([*NEUTRAL_WORDS, "good", "bad"] * 2)
    tokenizer.train_from_iterator([text], VOCAB_SIZE, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def make_rows(task, row_count, seed=0):
    """Return rows of varying length, whose label (a score, for similarity) depends on the word 'good' or 'bad'."""
    rng = random.Random(seed)

    def make_text(last_word=""):
        return " ".join([*rng.choices(NEUTRAL_WORDS, k=rng.randint(1, 7)), last_word]).strip()

    def make_row():
        word = rng.choice(["good", "bad"])
        label = {"good": "yes", "bad": "no"}[word]
        choices = [make_text("bad") for _ in range(rng.randint(1, 3))]
        answer_index = rng.randint(0, len(choices))
        choices.insert(answer_index, make_text("good"))
        return {
            "classification": {"text": make_text(word), "label": label},
            "entailment": {"premise": make_text(), "hypothesis": make_text(word), "label": label},
            "similarity": {
                "text_a": make_text(word),
                "text_b": make_text(word),
                "label": {"good": 40.5, "bad": 10.5}[word],
            },
            "multiple_choice": {
                "context": make_text(),
                "question": make_text(),
                "choices": choices,
                "label": answer_index,
            },
        }[task]

    return [make_row() for _ in range(row_count)]


def make_multi_label_rows(row_count, seed=0):
    """Return rows whose labels are the words, out of 'good' and 'bad', that their text contains."""
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        labels = rng.sample(["good", "bad"], rng.randint(0, 2))
        words = [*rng.choices(NEUTRAL_WORDS, k=rng.randint(1, 3)), *labels]
        rows.append({"text": " ".join(words), "label": labels})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_recipe(task, model, directory):
    for seed, (name, row_count) in enumerate([("train", 96), ("dev", 24), ("test", 20)]):
        write_rows(directory / f"{name}.jsonl", make_rows(task, row_count, seed))
    recipe = {
        "model": str(model),
        "task": task,
        "data": {"train": "train.jsonl", "validation": "dev.jsonl", "test": "test.jsonl"},
        "train": {"epochs": 5, "batch_size": 8, "lr": 0.005, "precision": "fp32", "device": "cpu"},
    }
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return directory / "recipe.yaml"


def make_documents(document_count, seed=0):
    """Return documents that cycle through `NEUTRAL_WORDS`, some longer than `CONTEXT_LENGTH`."""
    rng = random.Random(seed)
    spans = ((rng.randrange(10), rng.randint(2, 70)) for _ in range(document_count))
    return [" ".join(NEUTRAL_WORDS[index % 10] for index in range(start, start + length)) for start, length in spans]


def write_pretraining_recipe(model, directory):
    write_rows(directory / "corpus.jsonl", [{"text": text} for text in make_documents(60)])
    write_rows(directory / "holdout.jsonl", [{"text": text} for text in make_documents(5, seed=1)])
    recipe = {
        "model": str(model),
        "data": {"train": "corpus.jsonl", "validation": "holdout.jsonl"},
        "train": {"epochs": 2, "batch_size": 8, "lr": 0.01, "precision": "fp32", "device": "cpu"},
    }
    (directory / "text.yaml").write_text(yaml.safe_dump(recipe))
    return directory / "text.yaml"
