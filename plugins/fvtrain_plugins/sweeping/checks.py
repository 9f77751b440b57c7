"""Makes every check that a sweep's run and its scoring would make, before anything is trained."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fvtrain import Checkpoint, Recipe, Run, UsageError
from fvtrain.errors import listed
from fvtrain.formats.rotation import LATEST
from fvtrain.system import leases
from fvtrain.system.progress import progress_bar
from fvtrain.training.folder import refuse_used_folder
from fvtrain.training.stored_recipe import resumed
from fvtrain_plugins.api import SAMPLER, teacher_of
from fvtrain_plugins.checking import downloads_of, require_files, unchecked_run
from fvtrain_plugins.evaluation.eval import work_for
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.evaluation.scores import judge_of
from fvtrain_plugins.evaluation.scores_plugin import SCORES
from fvtrain_plugins.planning.layout import fit_layout, with_overrides
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.design import Trial
from fvtrain_plugins.sweeping.grid import identity
from fvtrain_plugins.sweeping.options import BY_THE_JUDGE, SweepOptions
from fvtrain_plugins.sweeping.scoring import is_scored


@dataclass
class Checked:
    """A run that passed its checks."""

    folder: Path
    recipe: Recipe
    scoring: EvalOptions | None
    steps: int
    is_settled: bool  # it is trained and scored, or has diverged
    facts: dict[str, Any]  # about its data, which must not change while it waits


def check_trials(
    trials: Sequence[Trial], folders: Sequence[Path], options: SweepOptions
) -> list[Checked]:
    checked: list[Checked] = []
    said: set[str] = set()
    with_files: set[str] = set()  # the plugins' tables whose weights have been checked
    recipes: list[str] = []  # each trial's, with every default filled in
    with progress_bar("checking", len(trials), shown=sys.stdout.isatty()) as update:
        for trial, folder in zip(trials, folders, strict=True):
            notes = io.StringIO()
            with trial.named_in_errors(), redirect_stdout(notes), redirect_stderr(notes):
                result, resolved = _check(trial.recipe, folder, options, with_files)
            checked.append(result)
            recipes.append(repr(resolved))
            leases.release_all()
            for note in notes.getvalue().splitlines():
                if note not in said:  # once, and not for each run
                    said.add(note)
                    print(note, file=sys.stderr)
            update(advance=1)
    _refuse_idle_keys(trials, recipes)
    _warn_of_twins(trials, recipes)
    return checked


def _refuse_idle_keys(trials: Sequence[Trial], recipes: Sequence[str]) -> None:
    """Refuse a key whose values all train alike, as the table would say that it does not matter."""
    for key in trials[0].setting:
        pairs = {
            (identity([trial.setting | {key: None}, trial.seed]), recipe)
            for trial, recipe in zip(trials, recipes, strict=True)
        }
        if len(dict(pairs)) == len(pairs) < len(trials):
            raise UsageError(
                f"--grid {key}: its values all train the same, as when its plugin is disabled"
            )


def _warn_of_twins(trials: Sequence[Trial], recipes: Sequence[str]) -> None:
    """A grid over a plugin's switch and its options has twins, and its table is still right."""
    first_with: dict[str, Trial] = {}
    warnings = [
        f"warning: {_swept(trial)} trains the same as {_swept(twin)}"
        for trial, recipe in zip(trials, recipes, strict=True)
        if (twin := first_with.setdefault(recipe, trial)) is not trial
    ]
    for warning in dict.fromkeys(warnings):  # once, and not for each seed
        print(warning, file=sys.stderr)


def _swept(trial: Trial) -> str:
    return " ".join(trial.assignments[:-1])


def _check(
    recipe: Recipe, folder: Path, options: SweepOptions, with_files: set[str]
) -> tuple[Checked, dict[str, Any]]:
    if options.slurm and (changes := fit_layout(recipe, options.world)):
        print(f"for {options.world} GPUs: {', '.join(changes)}")
    run = unchecked_run(recipe, options.world, folder)
    if not run.settings.checkpoint.enabled:
        key = ("checkpoint", "enabled")
        raise recipe.error(key, "must be true, as a sweep resumes and scores from checkpoints")
    state = record.outcome_of(folder).state
    if Checkpoint.all_in(folder):
        run = resumed(run, Checkpoint.at(folder), allow_changes=False)
    else:
        run.check()
        if state != "diverged":
            refuse_used_folder(run)
    if (tables := repr(run.resolved_recipe()["plugins"])) not in with_files:
        require_files(run)
        with_files.add(tables)
    scoring, steps = _scoring(run, options), run.settings.run.steps
    # A run links its last checkpoint after naming it, and may have been killed in between.
    is_trained = state == "finished" and (folder / LATEST).exists()
    is_done = is_trained and (scoring is None or is_scored(scoring, steps))
    checked = Checked(folder, recipe, scoring, steps, is_done or state == "diverged", run.facts)
    return checked, run.resolved_recipe()


def _scoring(run: Run, options: SweepOptions) -> EvalOptions | None:
    """Check how the run will be scored, and return that with absolute paths."""
    if options.scoring is None:
        return None
    scoring = replace(options.scoring, source=options.recipe)
    is_default = replace(scoring, source="").for_record() == BY_THE_JUDGE.for_record()
    if is_default and not (run.find(SAMPLER) and judge_of(run)):
        print(f"{run.recipe.name} has no judge, so without --prompts or --clips it is not scored")
        return None
    work_for(_with_features(run, scoring) if scoring.by_features else run, scoring)
    prompts, clips = (p and p.expanduser().absolute() for p in (scoring.prompts, scoring.clips))
    return replace(scoring, source=str(run.directory), prompts=prompts, clips=clips)


def _with_features(training: Run, scoring: EvalOptions) -> Run:
    """The run with what `eval` adds to it: the `scores` plugin, and a teacher to compare with."""
    overrides = ["plugins.scores.enabled=true", *scoring.all_overrides()]
    run = unchecked_run(with_overrides(training.recipe, overrides), training.ranks.world)
    scores = run.get(SCORES)
    if scores.options.clips is None:
        teacher_of(run)
    if missing := [download for download in downloads_of(run) if not download.cached()]:
        raise UsageError(
            f"scoring needs {listed(map(str, missing))}; first run `fvtrain fetch` with this "
            "recipe and --set 'plugins.scores={}'"
        )
    scores.check(run)
    return run
