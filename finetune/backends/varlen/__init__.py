"""A CUDA backend on torch's variable-length FlashAttention, with CUDA graphs of the blocks and torch.compile."""
