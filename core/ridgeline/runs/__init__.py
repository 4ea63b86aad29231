"""The run directory: its format, state, checkpoints, code snapshot and identity."""
