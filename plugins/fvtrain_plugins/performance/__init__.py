"""Where time and memory go: measured during a run, or planned before it."""
