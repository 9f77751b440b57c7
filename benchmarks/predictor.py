"""Trains and scores the trials of `predictor_trials.toml`: the Predictor's ideas, and its rivals.

Each trial takes one core. One that is finished in the output folder is not run again, so several
copies of this script can share the work by their patterns.
"""

import json
import tomllib
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fvtrain import Checkpoint, load_recipe, train
from fvtrain_plugins.evaluation.scores import Rows, evaluate, score_table
from fvtrain_plugins.sampling.source import open_source

HERE = Path(__file__).resolve().parent
TRIALS = tomllib.loads((HERE / "predictor_trials.toml").read_text())
QUIET = ["before_after", "validation", "collapse_watch"]
SAMPLES, CHOOSING_SAMPLES = 960, 480


def scores(
    source: Path, schedules: list[str], samples: int, seed: int, overrides: Sequence[str] = ()
) -> Rows:
    run = open_source(str(source), overrides=overrides)
    run.call("setup")
    return evaluate(run, schedules, samples, seed)


def training_tflop(folder: Path) -> float:
    log = [json.loads(line) for line in (folder / "train_log.jsonl").read_text().splitlines()]
    mean = fmean(each["perf/estimated_tflops_per_gpu"] / each["perf/steps_per_sec"] for each in log)
    return mean * int(log[-1]["student_step"])


def best_checkpoint(folder: Path, schedule: str) -> Path:
    """Chosen on other noise than it is then scored on."""
    return min(
        Checkpoint.all_in(folder),
        key=lambda path: scores(path, [schedule], CHOOSING_SAMPLES, seed=1)[schedule]["error"],
    )


def result_of(name: str, output: Path, more: list[str]) -> dict[str, Any]:
    trial, folder = TRIALS[name], output / name
    stored = folder.with_name(f"{folder.name}.json")
    if stored.exists():
        return dict(json.loads(stored.read_text()))
    settings = ["run.threads=1", "run.log_every=1", *(f"plugins.{n}.enabled=false" for n in QUIET)]
    spent = 0.0
    if "from" in trial:
        earlier = result_of(trial["from"], output, more)
        spent = earlier["training_tflop"]
        settings.append(f"plugins.stored_weights.runs={json.dumps([earlier['checkpoint']])}")
    settings += [each.replace("HERE", str(HERE)) for each in trial.get("set", [])]
    if "best_of_every" in trial:
        settings.append(f"checkpoint={{every={trial['best_of_every']}, keep=1000}}")
    recipe = trial["recipe"].replace("HERE", str(HERE))
    folder.parent.mkdir(parents=True, exist_ok=True)
    printed = stored.with_suffix(".log")
    with printed.open("a") as log, redirect_stdout(log), redirect_stderr(log):
        train(load_recipe(recipe, settings + more), folder, resume=None)
        chosen, schedules = folder / "latest", trial.get("schedules", ["FPPP"])
        if "best_of_every" in trial:
            chosen = best_checkpoint(folder, schedules[0])
        code = [each for each in settings if ".plugin_file=" in each]
        result = {
            "checkpoint": str(chosen.resolve()),
            "training_tflop": spent + training_tflop(folder),
            "scores": scores(chosen, schedules, SAMPLES, 0, code),
        }
    stored.write_text(json.dumps(result, indent=1))
    return result


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names, such as 'joint/*'")
    parser.add_argument("--output", type=Path, default=Path("runs/predictor"), metavar="DIR")
    parser.add_argument("--set", action="append", default=[], help="for every trial")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for each in options.patterns for name in TRIALS if fnmatchcase(name, each)]
    if not names:
        parser.error(f"no trial matches; there are {', '.join(TRIALS)}")
    rows = {}
    for name in names:
        result = result_of(name, options.output.resolve(), options.set)
        for schedule, row in result["scores"].items():
            rows[f"{name} {schedule}"] = {
                "error": row["error"],
                **{score: row[score] for score in ("moves", "turns", "diversity")},
                "MFLOP": row["tflop"] * 1e6,
                "trained TFLOP": result["training_tflop"],
            }
    print(score_table(rows))
    if "main/seed_0 FPPP" in rows and any(n.startswith("rival/") for n in rows):
        error = {name: row["error"] for name, row in rows.items()}
        rival = min(
            (n for n in rows if n.startswith("rival/") and n.endswith(" F")),
            key=lambda name: error[name],
        )
        ratio = error["main/seed_0 FPPP"] / error[rival]
        print(f"The Predictor has {ratio:.2f} of the error of the best one-step student, {rival}")


if __name__ == "__main__":
    main()
