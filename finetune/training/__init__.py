"""Training objectives, the optimizer and the training loop."""
