"""Scores a model's videos: `eval`, validation, and the watch for collapse."""
