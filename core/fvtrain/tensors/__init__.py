"""Reads, writes and fingerprints tensors without holding a whole model in memory."""
