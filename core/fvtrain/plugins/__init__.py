"""Loads the plugins of a recipe, and connects their hooks and services."""
