"""The command-line interface."""

from finetune.cli.entry_point import main

__all__ = ["main"]
