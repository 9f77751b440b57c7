"""Ways to make the student's sample, and objectives."""
