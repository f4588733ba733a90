"""The training loop that all model kinds share, with its time budget, checkpoints and distributed ranks."""
