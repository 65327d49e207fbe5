"""Ways to remove skips, in plain PyTorch."""
