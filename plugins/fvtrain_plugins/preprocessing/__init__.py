"""Makes Parquet datasets: from clips, from prompts, or from the teacher's videos."""
