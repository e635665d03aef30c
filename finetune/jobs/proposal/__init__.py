"""Inference of a task and column roles from a data file."""
