"""Denoisers, the sampler and its caches, for any model family."""
