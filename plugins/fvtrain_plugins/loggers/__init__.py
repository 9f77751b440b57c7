"""Plugins that log metrics and videos."""
