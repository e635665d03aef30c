"""The correctness checks and benchmarks of scripts/check_gpu.py, on synthetic models and data."""
