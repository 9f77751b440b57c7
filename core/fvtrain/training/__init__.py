"""The training loop, with saving and resuming."""
