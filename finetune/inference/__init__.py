"""Loads runs, and predicts, evaluates, scores prompts and samples with them."""
