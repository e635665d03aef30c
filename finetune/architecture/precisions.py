"""The values of the precision options, in a module that the CLI can import without loading any dependency."""

from typing import Literal

Precision = Literal["auto", "fp32", "bf16", "fp16"]
PredictionPrecision = Literal[Precision, "int8"]
