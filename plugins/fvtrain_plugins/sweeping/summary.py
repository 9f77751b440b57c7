"""How a sweep has ended, for its caller and on the terminal."""

import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from fvtrain_plugins.sweeping.record import CONSOLE, Outcome


class SweepResult(NamedTuple):
    folder: Path
    outcomes: dict[Path, Outcome]  # by the folder of each run that was asked for
    status: int = 0  # the command's


def summarise(folder: Path, outcomes: dict[Path, Outcome], stop_signal: int) -> SweepResult:
    """Print the end of a local sweep. Diverging is a result, unless every run has."""
    counts = Counter(outcome.state for outcome in outcomes.values())
    print(f"{folder}: " + ", ".join(f"{count} {state}" for state, count in counts.items()))
    for run, (state, message) in outcomes.items():
        if message:
            print(f"  {run.name}: {state}: {message.splitlines()[0]}")
    if counts["failed"] or counts["diverged"]:
        print(f"each run's output is in its {CONSOLE}")
    if counts["diverged"]:
        print("a diverged run is not tried again, unless its folder is deleted")
    is_complete = not counts.keys() - {"finished", "diverged"}
    if not is_complete:
        print("repeat the command to go on with the runs that are not finished")
    if counts["finished"]:
        print(f"for the table: {report_command(folder)}")
    if stop_signal and not is_complete:
        return SweepResult(folder, outcomes, 128 + stop_signal)
    return SweepResult(folder, outcomes, 0 if is_complete and counts["finished"] else 1)


def report_command(folder: Path) -> str:
    files = ["--output", folder / "report.html", "--csv", folder / "table.csv"]
    return shlex.join(map(str, ["fvtrain", "report", folder, *files]))
