"""The hyperparameters of a decoder's architecture. docs/models.md describes each field."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from finetune.architecture.patterns import AttentionPattern, parse_pattern
from finetune.errors import UserError


def _validate_pattern(pattern: str) -> str:
    parse_pattern(pattern)
    return pattern


Activation = Literal["gelu_tanh", "gelu", "relu", "silu"]
RotaryType = Literal["global", "local", "none"]
PatternNames = Annotated[
    tuple[Annotated[str, AfterValidator(_validate_pattern)], ...],
    Field(min_length=1),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder architecture. The defaults are GPT-2's, and a size of 0 is derived from the other sizes.

    Raises:
        UserError: If the fields are inconsistent.
    """

    vocab_size: PositiveInt  # without the control tokens
    context: PositiveInt
    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: NonNegativeInt = 0  # grouped-query attention if less than `heads`
    head_width: NonNegativeInt = 0
    mlp_width: NonNegativeInt = 0

    positions: Literal["learned", "rotary"] = "learned"
    position_offset: NonNegativeInt = 0  # the row of the learned embedding that position 0 uses
    scale_embeddings: bool = False  # multiply the input token embeddings by √width
    rotary_layout: Literal["halves", "interleaved"] = "halves"
    rotary_width: NonNegativeInt = 0  # the number of rotated dimensions per head
    rotary_base: PositiveFloat = 10000.0
    rotary_layers: Annotated[tuple[RotaryType, ...], Field(min_length=1)] = ("global",)  # cycled over the layers
    rotary_local_base: PositiveFloat = 10000.0  # of the "local" layers, to which no scaling applies

    rotary_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    rotary_factor: PositiveFloat = 1.0  # divides the low frequencies, or all if the scaling is linear
    rotary_original_context: NonNegativeInt = 0
    # The low and the high frequency threshold, in rotations per `rotary_original_context` tokens.
    rotary_thresholds: tuple[PositiveFloat, PositiveFloat] = (1.0, 32.0)
    rotary_amplitude: PositiveFloat = 1.0  # multiplies the rotated features: YaRN's attention factor

    block: Literal["sequential", "parallel", "parallel_one_norm"] = "sequential"
    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["before", "after"] = "before"  # pre-norm, which has a final norm, or post-norm
    norm_eps: PositiveFloat = 1e-5
    sandwich_norm: bool = False  # also normalize each sublayer's output, before the residual addition
    qk_norm: bool = False  # normalize each query and key head, before the rotary embedding

    attention: PatternNames = ("dense",)  # cycled over the layers
    scale_attention: bool = True  # by 1/√head_width
    attention_scale_width: NonNegativeInt = 0  # if set, replaces head_width in that scale
    fp32_attention: bool = False  # for models whose queries and keys are too large for bf16
    activation: Activation = "gelu_tanh"
    gated_mlp: bool = False

    qkv_bias: bool = True
    attention_out_bias: bool = True
    mlp_bias: bool = True
    output_bias: bool = False
    tied_output: bool = True

    def __post_init__(self) -> None:
        if not self.head_width and self.width % self.heads:
            raise UserError(f"architecture: width ({self.width}) must be divisible by heads ({self.heads}).")
        head_width = self.head_width or self.width // self.heads
        derived_sizes = {
            "kv_heads": self.heads,
            "head_width": head_width,
            "mlp_width": 4 * self.width,
            "rotary_width": head_width,
        }
        for name, derived_size in derived_sizes.items():
            object.__setattr__(self, name, getattr(self, name) or derived_size)
        if self.heads % self.kv_heads:
            raise UserError(f"architecture: heads ({self.heads}) must be divisible by kv_heads ({self.kv_heads}).")
        if self.positions == "rotary" and (self.rotary_width % 2 or self.rotary_width > head_width):
            raise UserError(
                f"architecture: rotary_width must be even and at most head_width ({head_width}), "
                f"got {self.rotary_width}."
            )
        low_threshold, high_threshold = self.rotary_thresholds
        if low_threshold > high_threshold:
            raise UserError(f"architecture: rotary_thresholds must be ascending, got {list(self.rotary_thresholds)}.")
        if self.rotary_scaling in ("llama3", "yarn") and not self.rotary_original_context:
            raise UserError(f"architecture: rotary_scaling={self.rotary_scaling} requires rotary_original_context.")
        if self.block != "sequential" and self.norm_position == "after":
            raise UserError(f"architecture: block={self.block} requires norm_position=before, got after.")

    def get_attention_pattern_name(self, layer_index: int) -> str:
        """Return the entry of `attention` that applies to the layer `layer_index`."""
        return self.attention[layer_index % len(self.attention)]

    def get_attention_pattern(self, layer_index: int) -> AttentionPattern:
        """Return the parsed attention pattern of the layer `layer_index`."""
        return parse_pattern(self.get_attention_pattern_name(layer_index))

    def get_rotary_type(self, layer_index: int) -> RotaryType:
        """Return the entry of `rotary_layers` that applies to the layer `layer_index`, or "none" without rotary."""
        return self.rotary_layers[layer_index % len(self.rotary_layers)] if self.positions == "rotary" else "none"

    @property
    def attention_scale(self) -> float:
        """The factor of the attention scores."""
        return (self.attention_scale_width or self.head_width) ** -0.5 if self.scale_attention else 1.0

    @property
    def qkv_widths(self) -> list[int]:
        """The output widths of the query, key and value projections."""
        return [head_count * self.head_width for head_count in (self.heads, self.kv_heads, self.kv_heads)]

    def get_changed_fields(self, other: "DecoderConfig") -> list[str]:
        """Return the names of the fields that differ in `other` and affect the decoder's output."""
        skipped_fields = {"context", "fp32_attention", "attention", "rotary_layers"}  # the last two: see below
        if "learned" in (self.positions, other.positions):
            skipped_fields |= {name for name in vars(self) if name.startswith("rotary_")}
        changed_fields = [
            name for name, value in vars(self).items() if name not in skipped_fields and value != getattr(other, name)
        ]
        if any(self.get_attention_pattern(index) != other.get_attention_pattern(index) for index in range(self.layers)):
            changed_fields.append("attention")
        if self.positions == other.positions and any(
            self.get_rotary_type(index) != other.get_rotary_type(index) for index in range(self.layers)
        ):
            changed_fields.append("rotary_layers")
        return changed_fields
