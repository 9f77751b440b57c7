"""One run of a sweep: the copy of its job in its folder, and training and scoring from that.

A forked worker, the ranks of `--nproc` and a task of a Slurm array all do the same here.
"""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from fvtrain import Checkpoint, Recipe, RunError, UsageError, train, write_file
from fvtrain.errors import Diverged
from fvtrain.system.job_environment import rank_and_world
from fvtrain.system.outputs import claimed
from fvtrain.system.signals import Stopped
from fvtrain.training.dependencies import copy_for_job
from fvtrain.training.queued_recipe import open_recipe, write_job
from fvtrain_plugins.checking import unchecked_run
from fvtrain_plugins.evaluation.eval import evaluate_source
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.sampling.finite import NotFinite
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.checks import Checked
from fvtrain_plugins.sweeping.record import Outcome
from fvtrain_plugins.sweeping.scoring import release_models, reuse_scores

FOLDER, TASK, FORMAT_VERSION = "job", "task.json", 1


def write_task(checked: Checked, world: int, *, waits: bool, threads: int | None = None) -> None:
    """Copy the recipe and its files, which may be edited before the run's turn comes.

    `threads` is its share of the CPU for scoring. If it `waits` for another job, weights stay.
    """
    folder, recipe, scoring = checked.folder, checked.recipe, checked.scoring
    run = unchecked_run(recipe, world, folder)
    has_begun = bool(Checkpoint.all_in(folder))
    resolved, recipe.held = copy_for_job(run, folder, waits=waits or has_begun)
    recipe.facts = checked.facts
    job = write_job(recipe, resolved, folder, folder / FOLDER)
    if scoring:
        place = {
            "device": recipe.values["run"].get("device"),
            "threads": run.settings.run.threads or threads,
        }
        unrecorded = [f"run.{key}={value}" for key, value in place.items() if value]
        scoring = replace(scoring, unrecorded=unrecorded)
    task = {
        "format_version": FORMAT_VERSION,
        "recipe": job.name,
        "scoring": scoring and asdict(scoring),
    }
    write_file(folder / FOLDER / TASK, json.dumps(task, indent=1, default=str))


def run_task(folder: Path) -> int:
    """Train and score what is left of the run in `folder`. If that fails, record why."""
    job, scoring = _read_task(folder)
    if record.outcome_of(folder).state == "diverged":
        print(f"{folder} has diverged; nothing to do")
        return 0
    if rank_and_world()[0] == 0:
        with claimed(folder):  # a run that another command is training has not failed
            (folder / record.FAILURE).unlink(missing_ok=True)
    try:
        _train(open_recipe(job, (), ()), folder)
        if scoring:
            release_models()
            _score(open_recipe(job, (), ()), scoring)
    except Exception as error:
        # Of several ranks, the first to fail knows why. On a full disk, none can say.
        with suppress(OSError):
            if not (folder / record.FAILURE).exists():
                record.write_failure(folder, _outcome(error, folder))
        raise
    return 0


def _read_task(folder: Path) -> tuple[str, EvalOptions | None]:
    try:
        task = json.loads((folder / FOLDER / TASK).read_bytes())
        if task["format_version"] > FORMAT_VERSION:
            raise ValueError("it needs a newer fvtrain")
        if flags := task["scoring"]:
            flags |= {key: Path(flags[key]) for key in ("prompts", "clips") if flags[key]}
        return str(folder / FOLDER / task["recipe"]), flags and EvalOptions(**flags)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read the sweep's task in {folder}: {error}") from None


def _train(recipe: Recipe, folder: Path) -> None:
    run = train(recipe, folder, resume="auto")
    if number := max(run.ranks.gather(run.stop_signal)):
        raise Stopped(number)
    if not record.is_trained(folder):
        raise Diverged(f"a plugin, such as collapse_watch, stopped it after step {run.step}")


def _score(recipe: Recipe, scoring: EvalOptions) -> None:
    state = Checkpoint.at(Path(scoring.source)).state
    if reuse_scores(scoring, state["student_step"]):
        return
    # A checkpoint never chooses code to run, so the recipe has to name it.
    tables = recipe.values["plugins"]
    code = [
        f"plugins.{name}.plugin_file={json.dumps(tables[name]['plugin_file'], ensure_ascii=False)}"
        for name, kind in state["plugin_kinds"].items()
        if kind == "model" and "plugin_file" in tables.get(name, {})
    ]
    evaluate_source(replace(scoring, unrecorded=[*scoring.unrecorded, *code]))


def _outcome(error: Exception, folder: Path) -> Outcome:
    is_explained = isinstance(error, UsageError | RunError)
    message = str(error) if is_explained else f"{type(error).__name__}: {error}"
    if record.is_trained(folder):
        message = f"in scoring: {message}"
    return Outcome("diverged" if isinstance(error, Diverged | NotFinite) else "failed", message)
