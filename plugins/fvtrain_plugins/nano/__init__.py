"""A tiny real Wan, the world that it was trained on, and a judge of its videos."""
