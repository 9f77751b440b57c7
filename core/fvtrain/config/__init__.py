"""Recipes: how they are read, merged and validated, and how they name files."""
