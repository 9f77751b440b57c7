"""Prints the student's learning rate that has the least `distance` in a sweep's table."""

import csv
import sys
from pathlib import Path

if __name__ == "__main__":
    rows = csv.DictReader(Path(sys.argv[1]).read_text().splitlines())
    # A long video has rows for its start, its end and its drift. Its end is what counts.
    distances = {
        row["roles.student.lr"]: float(row["distance_mean"])
        for row in rows
        if row["distance_mean"] and not row["schedule"].endswith("drift")
    }
    print(min(distances, key=distances.__getitem__))
