"""Benchmarks of finetune against transformers, for scripts/benchmark.py (CPU) and scripts/check_gpu.py (GPU)."""
