"""`fvtrain submit`: checks and plans a job on the login node, and queues it."""

import shlex
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from fvtrain import Checkpoint, Recipe, Run, UsageError, load_recipe
from fvtrain.system.outputs import make_folder
from fvtrain.training.dependencies import copy_for_job
from fvtrain.training.folder import check_stop, refuse_used_folder
from fvtrain.training.loop import is_finished
from fvtrain.training.queued_recipe import write_job
from fvtrain.training.resume import newest_checkpoint
from fvtrain.training.stored_recipe import recipe_of_run, resumed
from fvtrain_plugins.checking import require_files, unchecked_run
from fvtrain_plugins.launch import slurm
from fvtrain_plugins.launch.submission import Submission
from fvtrain_plugins.performance.devices import ASSUMED_DEVICE, device_named, look_up_device
from fvtrain_plugins.performance.nsys import profiled_ranks
from fvtrain_plugins.planning.layout import fit_layout
from fvtrain_plugins.planning.plan import Planner
from fvtrain_plugins.planning.text import as_flags, verdict

DOCTOR_HOST_GIB = 8.0  # for each GPU


class _CheckedJob(NamedTuple):
    job: slurm.Job
    host_gib: float | None  # for each GPU, if the job was planned
    to_copy: tuple[Recipe, Run] | None = None  # None if the job needs no copy of its recipe


def submit(submission: Submission, *, dry_run: bool = False) -> str | None:
    """Return the job's id. A dry run, or a run that is finished, queues nothing."""
    if not dry_run:
        slurm.require_sbatch()
    nodes = slurm.Nodes.with_gpus(submission.gpus_per_node, submission.sbatch_options)
    checked = (_doctor_job if submission.doctor else _training_job)(submission, nodes)
    if checked is None:
        return None
    job, host_gib, to_copy = checked
    command = job.command(host_gib, nodes)  # this may refuse, so it comes before any writing
    if dry_run:
        if to_copy:
            print("# without --dry-run, a copy of the recipe takes the place of its name and keys")
        print(f"mkdir -p {shlex.quote(str(job.logs))}\n{shlex.join(command)}")
        return None
    make_folder(job.logs)
    if to_copy:
        recipe = [str(_write_copy(job, *to_copy)), "--output", str(job.folder)]
        training = [*recipe, *submission.training_flags()]
        job.arguments = ["doctor", *recipe] if submission.doctor else training
    job_id = slurm.sbatch(job.command(host_gib, nodes))
    print(f"submitted job {job_id}; its logs will be in {job.logs}")
    if not submission.doctor:
        print(f"to save and stop it: scancel --batch --signal=TERM {job_id}")
    return job_id


def _doctor_job(submission: Submission, nodes: slurm.Nodes | None) -> _CheckedJob:
    job = _new_job(submission, "doctor", submission.output)
    job.arguments = ["doctor"]
    if not submission.source:
        return _CheckedJob(job, DOCTOR_HOST_GIB)
    recipe = load_recipe(submission.source, submission.overrides, submission.overlays)
    job.arguments += [submission.source, "--output", str(job.folder), *submission.recipe_flags()]
    fitted = deepcopy(recipe)  # the job gets the original, and fits the layout for itself
    _fit_layout(fitted, submission.world)
    with redirect_stdout(sys.stderr):
        run = unchecked_run(fitted, submission.world)
        run.check()
        require_files(run)
    host_gib, faster = plan_job(fitted, submission, nodes)
    _add_overrides(job, recipe, faster)
    return _CheckedJob(job, host_gib, (recipe, run))


def _training_job(submission: Submission, nodes: slurm.Nodes | None) -> _CheckedJob | None:
    """Return None if the run is finished."""
    if not submission.source:
        raise UsageError("submit needs a recipe or a run folder")
    if submission.resume:
        recipe = recipe_of_run(Path(submission.source), submission.overrides)
        job = _new_job(submission, recipe.name, Path(submission.source))
        job.arguments = ["resume", str(job.folder)]
    else:
        recipe = load_recipe(submission.source, submission.overrides, submission.overlays)
        job = _new_job(submission, recipe.name, submission.output)
        job.arguments = [submission.source, "--output", str(job.folder)]
    job.arguments += submission.recipe_flags() + submission.training_flags()
    job.arguments += _fit_layout(recipe, submission.world)
    with redirect_stdout(sys.stderr):
        run = _checked_run(recipe, job.folder, submission)
    print(f"{recipe.name} is valid for {submission.world} ranks")
    if is_finished(run):
        print(f"{job.folder} is finished; nothing to submit")
        return None
    if run.resuming:
        print(f"it goes on after step {run.resuming.state['student_step']}")
    host_gib, faster = plan_job(run.recipe, submission, nodes)
    _add_overrides(job, recipe, faster)
    recipe.facts = run.facts
    if submission.resume and all(plugin.code is None for plugin in run.plugins.values()):
        return _CheckedJob(job, host_gib)  # the run folder has all that the job reads
    return _CheckedJob(job, host_gib, (recipe, run))


def _new_job(submission: Submission, name: str, folder: Path | None) -> slurm.Job:
    folder = (folder or Path("runs", name)).expanduser().resolve()
    options = submission.sbatch_options
    return slurm.Job(name, submission.nodes, submission.gpus_per_node, options, folder)


def _fit_layout(recipe: Recipe, world: int) -> list[str]:
    """Fit the recipe to `world` ranks, and return the flags that do so."""
    changes = fit_layout(recipe, world)
    if changes:
        print(f"for {world} GPUs: {as_flags(changes)}")
    return [f"--set={change}" for change in changes]


def _checked_run(recipe: Recipe, folder: Path, submission: Submission) -> Run:
    """Make the checks that the job would make on starting."""
    run = unchecked_run(recipe, submission.world, folder)
    check_stop(run, submission.stop_after)
    if submission.nsys:
        profiled_ranks(recipe)
    if Checkpoint.all_in(folder):
        run = resumed(run, newest_checkpoint(folder), submission.allow_changes)
    else:
        run.check()
        refuse_used_folder(run)
    require_files(run)
    return run


def plan_job(
    recipe: Recipe, submission: Submission, nodes: slurm.Nodes | None
) -> tuple[float | None, list[str]]:
    """Return the host GiB for each GPU, and the overrides that spend spare memory on speed."""
    if not submission.plan:
        return None, []
    offered = {device_named(gpu_type) for gpu_type in nodes.gpu_types} if nodes else set()
    known = submission.device
    if not known and len(offered) == 1:
        (known,) = offered
    name, device = look_up_device(known or ASSUMED_DEVICE, submission.memory)
    try:
        with redirect_stdout(sys.stderr):
            plan = Planner(recipe, submission.world, device).report()
    except UsageError as error:
        print(f"whether it fits is not known: {error}")
        return None, []
    assumed = "" if known else " (assumed; --device names another)"
    print("\n".join([f"on {submission.world} × {name}{assumed}:", *verdict(plan)]))
    if not plan["fits"]:
        raise UsageError(f"{recipe.name} would not fit; --no-plan submits it all the same")
    user_keys = recipe.provenance()["own_keys"]
    faster = [change for change in plan["room_for"] if change.split("=")[0] not in user_keys]
    return float(plan["host_gib"]), faster


def _add_overrides(job: slurm.Job, recipe: Recipe, overrides: list[str]) -> None:
    if overrides:
        print(f"the job takes that room: {', '.join(overrides)}")
    for assignment in overrides:
        recipe.override(assignment)
        job.arguments.append(f"--set={assignment}")


def _write_copy(job: slurm.Job, recipe: Recipe, run: Run) -> Path:
    """Copy the recipe: while the job waits, its files may be edited and its start rotated away."""
    resolved, recipe.held = copy_for_job(run, job.folder, waits=slurm.has_dependency(job.options))
    return write_job(recipe, resolved, job.folder, job.logs)
