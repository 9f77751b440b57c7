"""Measures a run's time and memory."""
