"""Checkpoints as they lie on disk, and the migrations of older ones."""
