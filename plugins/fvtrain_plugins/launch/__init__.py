"""Starts ranks, queues jobs on Slurm, and ends a job that has stalled."""
