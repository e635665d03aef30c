"""The CUDA backend. Importing its modules requires Triton."""
