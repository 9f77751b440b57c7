"""Argument parsing. Each command imports torch late, so that `--help` answers at once."""
