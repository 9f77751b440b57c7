"""Reads training data: prompts, clips, images and Parquet datasets."""
