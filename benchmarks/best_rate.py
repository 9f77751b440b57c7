"""Prints the student's learning rate that has the least `distance` in a sweep's table."""

import csv
import sys
from pathlib import Path

if __name__ == "__main__":
    rows = csv.DictReader(Path(sys.argv[1]).read_text().splitlines())
    scored = (row for row in rows if row["distance_mean"])
    print(min(scored, key=lambda row: float(row["distance_mean"]))["roles.student.lr"])
