"""The models and workloads that are timed on a GPU."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import synthetic
from finetune.recipe.schema import LANGUAGE_MODELING


def _build_config_options(
    model_type: str, layers: int, width: int, heads: int, vocab_size: int, context: int, **options: object
) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, "vocab_size": vocab_size, "max_position_embeddings": context, **options}


MODELS = {  # name → the options of its transformers config
    "gpt2": _build_config_options("gpt2", 12, 768, 12, 50257, 1024),
    "gpt3-125m": _build_config_options("gpt2", 12, 768, 12, 50257, 2048),
    "smollm2-135m": _build_config_options(
        "llama", 30, 576, 9, 49152, 8192, num_key_value_heads=3, intermediate_size=1536, tie_word_embeddings=True
    ),
    "gpt-neo-125m": _build_config_options(
        "gpt_neo", 12, 768, 12, 50257, 2048, num_layers=12, attention_types=[[["global", "local"], 6]]
    ),
    "pythia-160m": _build_config_options("gpt_neox", 12, 768, 12, 50304, 2048, intermediate_size=3072),
    "gptj-6b": _build_config_options("gptj", 28, 4096, 16, 50400, 2048, rotary_dim=64),
    # Four layers of GPT-J's sizes. GPT-NeoX has the two norms that a sequential block needs, and GPT-J has one.
    "neox-4096": _build_config_options("gpt_neox", 4, 4096, 16, 50400, 2048, intermediate_size=16384),
}
LARGE_MODELS = ("gptj-6b", "neox-4096")  # only one process at a time has these in GPU memory
TINY_OPTIONS = {  # replace the options of the same name, to test the benchmarks on a CPU
    "num_hidden_layers": 2,
    "num_layers": 2,
    "attention_types": [[["global", "local"], 1]],
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "rotary_dim": 8,
    "vocab_size": 300,
}

FINETUNE, UNCOMPILED, COMPILED, CUDA_GRAPHS = "finetune", "uncompiled", "compiled", "cuda-graphs"
BASELINES = (UNCOMPILED, COMPILED, CUDA_GRAPHS)


def save_model(name: str, work_directory: Path, device: str) -> Path:
    """Return the directory of MODELS[name] in `work_directory`, creating it if needed. On a CPU the model is tiny."""
    options = MODELS[name]
    if device == "cpu":
        options = {key: TINY_OPTIONS.get(key, value) for key, value in options.items()}
    config = synthetic.build_config(**options)
    return synthetic.save_model(config, work_directory / f"{name}-{device}", device, repeat_block=name in LARGE_MODELS)


@dataclass(frozen=True)
class TrainingWorkload:
    """Optimizer steps on synthetic rows."""

    model: str = "gpt2"
    task: str = "entailment"
    length_quantiles: tuple[int, ...] = synthetic.RTE_LENGTHS
    overrides: tuple[str, ...] = ()
    batch_size: int = 32
    steps_per_epoch: int = 24  # also bounds the number of shapes that the baseline captures as CUDA graphs
    baselines: tuple[str, ...] = BASELINES
    baseline_microbatch_size: int = 32
    compile_by_block: bool = False  # for the baseline without CUDA graphs
    memory_limit_gb: int | None = None
    group: str = "small"  # the workloads of a group warm up in parallel, and must fit in GPU memory together

    @property
    def has_large_model(self) -> bool:
        return self.model in LARGE_MODELS

    def scale_down_for_cpu(self) -> "TrainingWorkload":
        """Return the workload at a size that only tests the benchmark."""
        lengths = tuple(min(length, 64) for length in self.length_quantiles)
        microbatch_size = 4 if self.baseline_microbatch_size >= self.batch_size else 2
        sizes = {"batch_size": 4, "steps_per_epoch": 2, "baseline_microbatch_size": microbatch_size}
        return replace(self, length_quantiles=lengths, memory_limit_gb=None, **sizes)


def _get_constant_lengths(length: int) -> tuple[int, ...]:
    return (length,) * len(synthetic.QUANTILES)


_GPTJ_FULL = TrainingWorkload("gptj-6b", steps_per_epoch=4, baselines=(), group="large")
_GPTJ_LORA = replace(_GPTJ_FULL, overrides=("lora={}",))
_GPTJ_MEMORY_LIMITED = replace(_GPTJ_LORA, length_quantiles=_get_constant_lengths(512), batch_size=2, steps_per_epoch=2)
_BLOCK_COMPARISON = replace(
    _GPTJ_FULL, model="neox-4096", steps_per_epoch=6, overrides=("architecture.fp32_attention=false",)
)
TRAINING_WORKLOADS = {
    "rte": TrainingWorkload(),
    "short": TrainingWorkload(
        task="classification",
        length_quantiles=synthetic.SHORT_LENGTHS,
        overrides=("train.lm_weight=0",),
        steps_per_epoch=40,
    ),
    "smollm2": TrainingWorkload("smollm2-135m", compile_by_block=True),
    "neo": TrainingWorkload("gpt-neo-125m"),
    "pythia": TrainingWorkload("pythia-160m"),
    "race": TrainingWorkload(
        task="multiple_choice",
        length_quantiles=synthetic.RACE_CONTEXT_LENGTHS,
        steps_per_epoch=8,
        baseline_microbatch_size=8,
    ),
    "pretrain": TrainingWorkload(
        "gpt3-125m",
        LANGUAGE_MODELING,
        _get_constant_lengths(2048),
        ("architecture.attention=[dense, 'band:256']", "train.dropout=0"),  # the baseline's layers stay dense
        steps_per_epoch=3,
        baseline_microbatch_size=8,
        group="pretrain",
    ),
    # No CUDA graphs: each of GPT-J's kernels runs for longer than it takes to launch.
    "gptj-lora": replace(_GPTJ_LORA, baselines=(UNCOMPILED, COMPILED), compile_by_block=True),
    "gptj-24gb": replace(_GPTJ_MEMORY_LIMITED, memory_limit_gb=24),
    "gptj-8-bit": replace(_GPTJ_MEMORY_LIMITED, overrides=("lora.base_bits=8",), memory_limit_gb=12),
    "gptj-4-bit": replace(_GPTJ_MEMORY_LIMITED, overrides=("lora.base_bits=4",), memory_limit_gb=12),
    "gptj-full": _GPTJ_FULL,
    "parallel-block": _BLOCK_COMPARISON,
    "sequential-block": replace(
        _BLOCK_COMPARISON, overrides=(*_BLOCK_COMPARISON.overrides, "architecture.block=sequential")
    ),
}
