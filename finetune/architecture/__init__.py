"""Decoder configs, attention patterns, model families and presets. Imports no torch."""
