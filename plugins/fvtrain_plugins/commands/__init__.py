"""Commands. Each imports torch late, so that `--help` answers at once."""
