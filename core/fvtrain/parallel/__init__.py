"""A job's processes and their devices."""
