"""Run folders and sweeps that were never trained, for the report."""

import json
from pathlib import Path

from fvtrain.config.recipe import Recipe
from fvtrain_plugins.evaluation import eval_records
from fvtrain_plugins.sweeping import record

STEPS = 10
KINDS = {"wandb": "observer", "scores": "observer", "dmd": "training"}


def make_run(folder, seed, outcome, *overrides, step=STEPS, options=None, log=None):
    """`outcome` is the error of schedule F, or why there is none. A step costs `seed + 1` TFLOP."""
    if outcome == "not started":
        return
    folder, recipe = Path(folder), Recipe("made")
    (folder / "eval").mkdir(parents=True)
    for text in (f"run={{seed={seed}, steps={STEPS}}}", *overrides):
        recipe.override(text)
    config = {"recipe": recipe.values, "plugin_kinds": KINDS, "world_size": 1}
    (folder / "train_config.json").write_text(json.dumps(config))
    end = STEPS // 2 if outcome in ("diverged", "unfinished") else STEPS
    log = log or [
        {"student_step": n, "loss": seed + 1 / n, "perf/run/tflop": n * (seed + 1.0)}
        for n in range(1, end + 1)
    ]
    (folder / "train_log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))
    if end == STEPS:
        (folder / "checkpoint_final").mkdir()
    if outcome in ("diverged", "failed"):
        record.write_failure(folder, record.Outcome(outcome, "for a reason"))
    if isinstance(outcome, float):
        rows = {"F": {"error": outcome, "tflop": 1.0}, "FF": {"error": -outcome, "tflop": 2.0}}
        eval_records.store(folder / "eval", step, options or {}, {}, rows)


def make_sweep(outcomes, key="lr", constants=None):
    """`outcomes` has each seed's outcome, by the value of `key`. `constants` are swept too."""
    Path("sweep").mkdir()
    points, constants = [], constants or {}
    for number, (value, seeds) in enumerate(outcomes.items()):
        for seed, outcome in enumerate(seeds):
            points.append(record.Point(f"{number}_{seed}", {key: value} | constants, seed))
            make_run(f"sweep/{number}_{seed}", seed, outcome, f"follows_the_grid={number}")
    grid = {key: list(outcomes)} | {name: [value] for name, value in constants.items()}
    record.write(Path("sweep"), record.Sweep("made", grid, points))
