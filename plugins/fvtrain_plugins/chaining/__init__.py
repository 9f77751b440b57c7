"""Starts the roles of a run from an earlier run, checkpoint or export."""
