"""Trains and scores the trials of a TOML file on nano, each on one core.

A trial has a `recipe`, and may have `set`, `from` (another trial), `schedules`, `best_of_every`
(steps), `frames` (of the videos that are scored) and `untrained` (to score the recipe's start).
HERE stands for this folder. One that is finished in the output folder is not run again, so several
processes can share the work.
"""

import json
import tomllib
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fvtrain import Checkpoint, load_recipe, train
from fvtrain_plugins.evaluation.score_rows import END
from fvtrain_plugins.evaluation.scores import Rows, evaluate
from fvtrain_plugins.sampling.source import open_source

HERE = Path(__file__).resolve().parent
QUIET = ["before_after", "validation", "collapse_watch"]
SAMPLES, CHOOSING_SAMPLES = 960, 480

Trial = dict[str, Any]


def scores(
    source: Path | str, trial: Trial, samples: int, seed: int, overrides: Sequence[str] = ()
) -> Rows:
    run = open_source(str(source), overrides=overrides)
    run.call("setup")
    return evaluate(run, trial.get("schedules", ["FPPP"]), samples, seed, trial.get("frames"))


def training_tflop(folder: Path) -> float:
    log = [json.loads(line) for line in (folder / "train_log.jsonl").read_text().splitlines()]
    mean = fmean(row["perf/estimated_tflops_per_gpu"] / row["perf/steps_per_sec"] for row in log)
    return mean * int(log[-1]["student_step"])


def best_checkpoint(folder: Path, trial: Trial) -> Path:
    """Choose by the first schedule, on other noise than the final score uses."""
    first = trial | {"schedules": trial.get("schedules", ["FPPP"])[:1]}
    row = first["schedules"][0] + (END if "frames" in trial else "")

    def error(path: Path) -> float:
        score = scores(path, first, CHOOSING_SAMPLES, seed=1)[row]
        print(path.name, score)  # into the trial's log
        return score["error"]

    return min(Checkpoint.all_in(folder), key=error)


def result_of(
    trials: dict[str, Trial], name: str, output: Path, extra: list[str]
) -> dict[str, Any]:
    trial, folder = trials[name], output / name
    stored = folder.with_name(f"{folder.name}.json")
    if stored.exists():
        return dict(json.loads(stored.read_text()))
    if trial.get("untrained"):
        rows = scores(trial["recipe"], trial, SAMPLES, 0, trial.get("set", []))
        folder.parent.mkdir(parents=True, exist_ok=True)
        stored.write_text(json.dumps({"training_tflop": 0.0, "scores": rows}, indent=1))
        return result_of(trials, name, output, extra)
    settings = ["run.threads=1", "run.log_every=1", *(f"plugins.{n}.enabled=false" for n in QUIET)]
    earlier_tflop = 0.0
    if "from" in trial:
        earlier = result_of(trials, trial["from"], output, extra)
        earlier_tflop = earlier["training_tflop"]
        settings.append(f"plugins.stored_weights.runs={json.dumps([earlier['checkpoint']])}")
    settings += [setting.replace("HERE", str(HERE)) for setting in trial.get("set", [])]
    if "best_of_every" in trial:
        settings.append(f"checkpoint={{every={trial['best_of_every']}, keep=1000}}")
    recipe = trial["recipe"].replace("HERE", str(HERE))
    folder.parent.mkdir(parents=True, exist_ok=True)
    printed = stored.with_suffix(".log")
    with printed.open("a") as log, redirect_stdout(log), redirect_stderr(log):
        train(load_recipe(recipe, settings + extra), folder, resume="auto")
        chosen = best_checkpoint(folder, trial) if "best_of_every" in trial else folder / "latest"
        code = [setting for setting in settings if ".plugin_file=" in setting]
        result = {
            "checkpoint": str(chosen.resolve()),
            "training_tflop": earlier_tflop + training_tflop(folder),
            "scores": scores(chosen, trial, SAMPLES, 0, code),
        }
    stored.write_text(json.dumps(result, indent=1))
    return result


def read_trials(name: str) -> dict[str, Trial]:
    return tomllib.loads((HERE / name).read_text())


def parse(description: str | None, trials: dict[str, Trial], output: str) -> Namespace:
    """Parse the command line, and add the `names` of the trials that it asks for."""
    parser = ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the trials' names")
    parser.add_argument("--output", type=Path, default=Path(output), metavar="DIR")
    parser.add_argument("--set", action="append", default=[], help="for every trial")
    options = parser.parse_args()
    options.names = [
        name for pattern in options.patterns for name in trials if fnmatchcase(name, pattern)
    ]
    if not options.names:
        parser.error(f"no trial matches; there are {', '.join(trials)}")
    torch.set_num_threads(1)
    return options
