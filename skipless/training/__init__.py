"""The trainer, its optimisers, checkpoints and devices."""
