"""Every key of a recipe, with its type and default. docs/recipes.md explains them."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_serializer,
    model_validator,
)

from finetune.architecture.config import DecoderConfig
from finetune.architecture.precisions import Precision
from finetune.transforms import Truncation

SPLITS = ("train", "validation", "test")
LANGUAGE_MODELING = "language_modelling"
DEFAULT_LORA_LR = 5e-4
DEFAULT_HEAD_LR = 2e-3
MIN_HEAD_LR_SCALE = 4  # a zero-initialized head must learn faster than its input hidden states change
MAX_SEED = 2**32 - 1

# The members of `DataSource`. Pydantic inserts these tags into error locations.
FILE_TAG, HUB_TAG, MEMORY_TAG = SOURCE_TAGS = ("<file>", "<hub>", "<memory>")


def _parse_bit_count(value: Any) -> Any:
    return {"4": 4, "8": 8}.get(str(value), value)


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _parse_label_names(value: Any) -> Any:
    """Interpret a list as the names of the labels 0, 1, and so on."""
    return dict(enumerate(value)) if isinstance(value, list) else value


def _parse_metric_options(value: Any) -> Any:
    """Interpret a name, or a list of names, as metrics without options."""
    if isinstance(value, str | list):
        return {str(name): {} for name in _wrap_in_list(value)}
    return value


def _make_union_validator(expected: str) -> WrapValidator:
    """Return a validator that reports one error for a union type, instead of one error per member."""

    def validate_union(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"should be {expected}") from error

    return WrapValidator(validate_union)


AnswerFormat = Literal["from_0", "from_1", "letter", "text"]
BitCount = Annotated[Literal[4, 8], BeforeValidator(_parse_bit_count)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Names = Annotated[list[str], BeforeValidator(_wrap_in_list)]
ColumnNames = Annotated[Names, Field(min_length=1)]
LabelNames = Annotated[dict[str, str], BeforeValidator(_parse_label_names)]
MetricOptions = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_metric_options)]


class ConfigSection(BaseModel):
    """An immutable mapping of a recipe that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def replace(self, **changes: Any) -> Self:
        """Return a shallow copy with the field values in `changes`, which are not validated."""
        return self.model_copy(update=changes)


class HubSplit(ConfigSection):
    """A split of a dataset on the Hugging Face Hub."""

    hub: str
    config: str | None = None
    split: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.hub} ({', '.join(filter(None, [self.config, self.split]))})"


class InMemorySource(ConfigSection):
    """Rows passed as a Python object. A stored recipe keeps only the name of their type."""

    model_config = ConfigDict(frozen=False)  # `rows` is replaced to buffer an iterator, or to release the rows

    in_memory: str
    rows: Any = Field(default=None, exclude=True, repr=False)

    def __str__(self) -> str:
        return f"the {self.in_memory}"


def _get_source_tag(source: object) -> str:
    if isinstance(source, InMemorySource) or (isinstance(source, dict) and "in_memory" in source):
        return MEMORY_TAG
    return HUB_TAG if isinstance(source, dict | HubSplit) else FILE_TAG


DataSource = Annotated[
    Annotated[Path, Tag(FILE_TAG)] | Annotated[HubSplit, Tag(HUB_TAG)] | Annotated[InMemorySource, Tag(MEMORY_TAG)],
    Discriminator(_get_source_tag),
]


class LocalFilesConfig(ConfigSection):
    """The `data.makers` section: the dataset's original files, which --data-dir reads."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None
    columns: dict[str, ColumnNames] = {}


class DataConfig(ConfigSection):
    """The `data` section: the source of each split, and how its rows are read."""

    train: DataSource | None = None
    validation: DataSource | None = None
    test: DataSource | None = None
    columns: dict[str, ColumnNames] = {}
    makers: LocalFilesConfig | None = None
    encoding: str | None = None
    header: ColumnNames | None = None
    sheet: str | None = None
    layout: Literal["auto", "table", "prefixed_lines", "class_directories"] = "auto"
    quoting: Literal["auto", "csv", "none"] = "auto"
    filter: dict[str, ColumnNames] = {}
    ragged: bool = False
    explode: Names = []
    label_file: str | None = None
    tidy: Literal["hellaswag"] | None = None
    strip: bool = True
    documents: Literal["file", "paragraph", "line"] = "file"
    holdout: float = Field(default=0.1, gt=0)
    seed: Seed = 0
    target: Literal["auto", "class", "multi_label", "score"] = "auto"
    label_names: LabelNames = {}
    label_format: Literal["auto", "names", "multi_hot", "verbatim"] = "auto"
    label_separators: str | None = Field(default=None, min_length=1)
    no_label: Names | None = None
    positive: str | None = None
    answers: Literal["auto", AnswerFormat] = "auto"
    max_length: PositiveInt | None = None
    truncation: Truncation = "head"


class TrainConfig(ConfigSection):
    """The `train` section: optimization, evaluation, checkpointing and devices."""

    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 32
    lr: float = Field(default=6.25e-5, gt=0)
    head: Literal["standardised", "plain"] = "standardised"
    head_lr: PositiveFloat | None = None
    fresh_head: bool = False
    class_weights: Annotated[
        Literal["balanced"] | dict[str, PositiveFloat] | None,
        _make_union_validator("'balanced', or labels with positive weights"),
    ] = None
    lm_weight: float = Field(default=0.5, ge=0)
    lm_fraction: float = Field(default=1.0, gt=0, le=1)
    warmup: float = Field(default=0.1, ge=0, le=1)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    weight_decay: float = Field(default=0.01, ge=0)
    clip: float = Field(default=1.0, ge=0)
    dropout: float | None = Field(default=None, ge=0, lt=1)
    seed: Seed = 0
    metric: str | None = None
    metrics: MetricOptions = {}
    tune_thresholds: bool = False
    eval_every: PositiveInt | None = None
    patience: PositiveInt | None = None
    save_every: PositiveInt | None = None
    save_minutes: PositiveFloat = 10
    keep_checkpoints: bool = False
    tensorboard: bool = False
    wandb: bool = False
    mlflow: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    precision: Precision = "auto"
    compile: Annotated[Literal["auto"] | bool, _make_union_validator("auto, true or false")] = "auto"
    token_budget: PositiveInt | None = None
    freeze: Annotated[NonNegativeInt | Literal["all"], _make_union_validator("a number of layers, or 'all'")] = 0
    frozen_dropout: bool | None = None
    cache_frozen: bool = True
    checkpoint_activations: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_null_lr(cls, values: Any) -> Any:
        """Treat `lr: null` as unset, so that a recipe can reset the learning rate of the recipe that it extends."""
        if isinstance(values, dict) and values.get("lr") is None:
            return {key: value for key, value in values.items() if key != "lr"}
        return values


class LoraConfig(ConfigSection):
    """The `lora` section: low-rank adapters, and quantization of the base model."""

    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    targets: Literal["attention", "all"] = "all"
    base_bits: BitCount | None = None


class PromptConfig(ConfigSection):
    """The `prompt` section: zero-shot and few-shot evaluation."""

    template: str | None = None
    words: LabelNames = {}
    instruction: str = ""
    shots: NonNegativeInt = 0
    seed: Seed = 0
    length: Literal["characters", "tokens"] = "characters"
    blank: str | None = Field(default=None, min_length=1)
    fluent: str | None = None


class _ArchitectureOverrides(ConfigSection):
    @model_serializer
    def get_overrides(self) -> dict[str, Any]:
        """Return the decoder config fields that the recipe sets."""
        return {name: value for name, value in self if value is not None}


if TYPE_CHECKING:
    ArchitectureConfig = _ArchitectureOverrides
else:  # the fields of DecoderConfig, each optional
    ArchitectureConfig = create_model(
        "ArchitectureConfig",
        __base__=_ArchitectureOverrides,
        **{field.name: (field.type, None) for field in fields(DecoderConfig)},
    )


class Recipe(ConfigSection):
    """A validated, immutable recipe. Preparing a job returns a copy with the data-dependent defaults resolved."""

    description: str = ""
    model: str = Field(min_length=1)
    revision: str | None = None
    task: Literal["classification", "entailment", "similarity", "multiple_choice", "language_modelling"]
    data: DataConfig
    train: TrainConfig = TrainConfig()
    prompt: PromptConfig = PromptConfig()
    lora: LoraConfig | None = None
    architecture: ArchitectureConfig = ArchitectureConfig()

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.lora and self.train.freeze == "all":
            raise ValueError("lora adapts the decoder, and train.freeze=all freezes it: choose one")
        if self.train.parallel == "fsdp" and self.has_frozen_weights:
            raise ValueError("train.parallel=fsdp trains every weight: with lora or train.freeze, use ddp")
        return self

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        """Set the defaults that depend on other keys. As in a frozen dataclass, this is part of construction."""
        train_config = self.train
        is_head_only = train_config.freeze == "all"
        if "lr" not in train_config.model_fields_set and (self.lora or is_head_only):
            train_config = train_config.replace(lr=DEFAULT_LORA_LR if self.lora else DEFAULT_HEAD_LR)
        if is_head_only:
            train_config = train_config.replace(lm_weight=0)  # no trainable parameter affects the LM loss
        elif train_config.head_lr is None and train_config.head == "standardised":
            train_config = train_config.replace(head_lr=max(DEFAULT_HEAD_LR, MIN_HEAD_LR_SCALE * train_config.lr))
        # An explicit dropout applies to every layer. Stored recipes have one, so those without this key are unchanged.
        has_frozen_layers = train_config.freeze and self.task != LANGUAGE_MODELING
        if has_frozen_layers and train_config.frozen_dropout is None and train_config.dropout is not None:
            train_config = train_config.replace(frozen_dropout=True)
        object.__setattr__(self, "train", train_config)
        if self.lora and self.lora.alpha is None:
            object.__setattr__(self, "lora", self.lora.replace(alpha=2 * self.lora.rank))
        return self

    @property
    def has_frozen_weights(self) -> bool:
        """Whether LoRA or `train.freeze` excludes pretrained weights from training."""
        return bool(self.lora or self.train.freeze)

    def iter_flat_items(self) -> Iterator[tuple[str, Any]]:
        """Yield each dotted key, such as `train.lr`, with its JSON value."""
        for name, value in self.model_dump(mode="json").items():
            if isinstance(value, dict):
                for key, nested_value in value.items():
                    yield f"{name}.{key}", nested_value
            else:
                yield name, value

    def to_yaml(self) -> str:
        """Serialize every key, including those with default values."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
