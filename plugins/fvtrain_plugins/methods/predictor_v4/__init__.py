"""Predictor-v4: a small network that takes over a causal generator's later steps."""
