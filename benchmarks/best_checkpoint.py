"""Gives each run of a sweep the scores of its best checkpoint, in place of its last one's."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain import Checkpoint
from fvtrain_plugins.evaluation.eval import evaluate_source
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.scoring import evaluate_sources


def score_best(run: Path, schedule: str) -> None:
    checkpoints = [str(path) for path in Checkpoint.all_in(run)]
    # The choice is made on other noise than the final score uses.
    choosing = EvalOptions(source=str(run), schedules=[schedule], samples=480, seed=1)
    scores = evaluate_sources(checkpoints, choosing)
    best = min(checkpoints, key=lambda checkpoint: scores[checkpoint][schedule]["distance"])
    evaluate_source(EvalOptions(source=best, schedules=[schedule], output=run / "eval"))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("schedule")
    options = parser.parse_args()
    for run in record.read(options.sweep).runs:
        if not (options.sweep / run.folder / "eval").exists():
            score_best(options.sweep / run.folder, options.schedule)


if __name__ == "__main__":
    main()
