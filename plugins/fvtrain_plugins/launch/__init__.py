"""Starting ranks, and ending a job that has stalled."""
