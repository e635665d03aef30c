"""Triton kernels, each with the function that launches it. None uses atomics, so all are deterministic."""
