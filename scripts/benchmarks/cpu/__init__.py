"""The CPU benchmarks of scripts/benchmark.py, on real datasets."""
