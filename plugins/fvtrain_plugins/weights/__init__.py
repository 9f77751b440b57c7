"""Reads weight files, lays adapters over models, and works out where each role starts."""
