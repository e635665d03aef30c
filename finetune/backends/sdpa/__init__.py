"""The portable backend, on scaled_dot_product_attention: for MPS, for CUDA without Triton, and the CPU's base."""
