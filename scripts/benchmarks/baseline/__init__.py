"""The transformers baseline, shared by the CPU and GPU benchmarks."""
