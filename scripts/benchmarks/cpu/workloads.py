"""The workloads that are timed on a CPU."""

from dataclasses import dataclass
from typing import Literal

GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark's tables."""

    title: str
    kind: Literal["train", "pretrain", "predict", "predict-one", "start-train", "start-predict", "scaling"]
    recipe: str  # the name of a built-in recipe, followed by its overrides
    data_subdirectory: str
    row_count: int = 32
    baseline_batch_sizes: tuple[int, ...] = (8, 16)  # the tuned baseline takes the fastest (micro-)batch size
    precision: str = "auto"


_RTE = "gpt2/rte train.lm_weight=0.5"
_COLA = f"cola model={GPT2} train.lm_weight=0"
_BANKING = f"banking77 model={GPT2} train.lm_weight=0"
_STSB = f"stsb model={GPT2} train.lm_weight=0.5 train.batch_size=32"
_RACE = f"race model={GPT2} train.lm_weight=0.5 train.batch_size=4"
WORKLOADS = {
    "rte": Workload("RTE, λ 0.5", "train", _RTE, "rte"),
    "rte-0": Workload("RTE, λ 0", "train", f"{_RTE} train.lm_weight=0", "rte"),
    "cola": Workload("CoLA, λ 0", "train", _COLA, "cola", 128, (16, 32)),
    "banking77": Workload("BANKING77, λ 0", "train", _BANKING, "banking77", 128, (16, 32)),
    "stsb": Workload("STS-B, λ 0.5", "train", _STSB, "stsb"),
    "story": Workload("Story Cloze, GPT-1, λ 0.5", "train", "gpt1/story_cloze", "rocstories", 32, (4, 8)),
    "race": Workload("RACE, λ 0.5", "train", _RACE, "race", 4, (1, 2)),
    "neo": Workload("RTE, GPT-Neo, λ 0.5", "train", f"{_RTE} model=EleutherAI/gpt-neo-125m", "rte"),
    "pythia": Workload("RTE, Pythia 160M, λ 0.5", "train", f"{_RTE} model=EleutherAI/pythia-160m", "rte"),
    "lora": Workload("RTE, LoRA, λ 0.5", "train", f"{_RTE} lora.rank=16", "rte"),
    "pretrain": Workload("pre-training at 1,024 tokens", "pretrain", _RACE, "race", 2, (1, 2)),
    "rte-fp32": Workload("RTE, λ 0.5, fp32", "train", f"{_RTE} train.batch_size=16", "rte", 16, (8, 16), "fp32"),
    "predict": Workload("predicting 10,000 texts", "predict", _BANKING, "banking77", 10_000, (32, 128)),
    "predict-race": Workload("predicting RACE", "predict", _RACE, "race", 96, (1, 4)),
    "predict-fp32": Workload("predicting 1,500 texts, fp32", "predict", _BANKING, "banking77", 1500, (32, 128), "fp32"),
    "one": Workload("predicting one text", "predict-one", _BANKING, "banking77", 100, (1,)),
    "start-train": Workload("start to the first step", "start-train", _BANKING, "banking77"),
    "start-predict": Workload("start to the first prediction", "start-predict", _BANKING, "banking77"),
    "growth": Workload("scaling with input size", "scaling", _BANKING, "banking77"),
}
