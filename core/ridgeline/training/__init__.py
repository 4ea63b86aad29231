"""The worker process: its supervisor, the training loop, metric logging and checkpoints."""
