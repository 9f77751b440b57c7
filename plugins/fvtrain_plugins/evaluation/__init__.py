"""Looks at a model's videos: scores, validation and the watch for collapse."""
