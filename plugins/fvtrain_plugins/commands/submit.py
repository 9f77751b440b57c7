"""Check a recipe, say whether it fits, and queue it on Slurm.

The job saves and requeues itself before its time limit, until the run is finished. Options after
a lone -- go to sbatch, as in: -- --time 4:00:00 --partition gpu

`submit doctor` and `submit doctor RECIPE` queue those forms of `fvtrain doctor` on the nodes.
"""

from __future__ import annotations

import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import fvtrain
from fvtrain import Recipe, UsageError
from fvtrain.cli.arguments import add_recipe, at_most, positive
from fvtrain.errors import listed
from fvtrain.system.outputs import make_folder
from fvtrain.training.queued_recipe import write_job
from fvtrain_plugins.commands.arguments import outline_of, run_named
from fvtrain_plugins.commands.plan import add_device, chosen_device, verdict
from fvtrain_plugins.launch import nsys, slurm
from fvtrain_plugins.performance.devices import device_named
from fvtrain_plugins.planning.flags import as_flags

DOCTOR_HOST_GIB = 8.0  # for each GPU
JOB_FLAGS = ("--stop-after=", "--allow-changes", "--nsys")  # which are not part of the recipe


class _Checked(NamedTuple):
    job: slurm.Job
    host_gib: float | None  # for each GPU, where it was planned
    recipe: tuple[Recipe, fvtrain.Run] | None = None  # unless the job reads a run's own


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    is_doctor = arguments[:1] == ["doctor"]
    options = _parser(is_doctor).parse_args(arguments[int(is_doctor) : split])
    for_sbatch = arguments[split + 1 :]
    if options.recipe == "doctor" and not is_doctor:  # it came after the flags
        options.recipe, is_doctor = None, True
    if not options.dry_run and shutil.which("sbatch") is None:
        raise UsageError("sbatch is not on the PATH; --dry-run shows what would be submitted")
    nodes = slurm.Nodes.with_gpus(options.gpus_per_node, for_sbatch)
    checked = (_doctor_job if is_doctor else _training_job)(options, for_sbatch, nodes)
    if checked is None:
        return
    job = checked.job
    if options.dry_run:
        if checked.recipe:
            print("# without --dry-run, a copy of the recipe takes the place of its name and keys")
        command = shlex.join(job.command(checked.host_gib, nodes))
        print(f"mkdir -p {shlex.quote(str(job.logs))}\n{command}")
        return
    job.command(checked.host_gib, nodes)  # which may refuse, before anything is written
    make_folder(job.logs)
    if checked.recipe:
        _name_a_copy(job, *checked.recipe, is_doctor=is_doctor)
    number = slurm.submit(job.command(checked.host_gib, nodes))
    print(f"submitted job {number}; its logs will be in {job.logs}")
    if not is_doctor:
        print(f"to save and stop it: scancel --batch --signal=TERM {number}")


def _doctor_job(options: Namespace, for_sbatch: list[str], nodes: slurm.Nodes | None) -> _Checked:
    if options.stop_after or options.allow_changes or options.nsys:
        raise UsageError("doctor takes no --stop-after, --allow-changes or --nsys")
    folder = (options.output or Path("runs", "doctor")).expanduser().resolve()
    job = slurm.Job("doctor", options.nodes, options.gpus_per_node, for_sbatch, folder, ["doctor"])
    if not options.recipe:
        if options.set or options.overlay or options.device or options.memory or options.no_plan:
            raise UsageError(
                "with no RECIPE, doctor takes only --nodes, --gpus-per-node, --output and --dry-run"
            )
        return _Checked(job, DOCTOR_HOST_GIB)
    recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
    job.arguments += [options.recipe, "--output", str(folder), *_recipe_flags(options)]
    world = options.nodes * options.gpus_per_node
    as_given = deepcopy(recipe)
    _fit_layout(recipe, world)  # the job does the same for itself
    with redirect_stdout(sys.stderr):
        run = outline_of(deepcopy(recipe), world)
        run.check()
        _check_files(run)
    host_gib, spare = _planned(recipe, options, nodes)
    _take(spare, job, as_given)
    return _Checked(job, host_gib, (as_given, run))


def _training_job(
    options: Namespace, for_sbatch: list[str], nodes: slurm.Nodes | None
) -> _Checked | None:
    """None if the run is finished."""
    from fvtrain.training.loop import is_finished

    recipe, folder, own = _recipe_and_command(options)
    job = slurm.Job(recipe.name, options.nodes, options.gpus_per_node, for_sbatch, folder, own)
    world = options.nodes * options.gpus_per_node
    job.arguments += _fit_layout(recipe, world)
    with redirect_stdout(sys.stderr):
        run = _checked_run(recipe, world, folder, options)
    print(f"{recipe.name} is valid for {world} ranks")
    if is_finished(run):
        print(f"{folder} is finished; nothing to submit")
        return None
    if run.resuming:
        print(f"it goes on after step {run.resuming.state['student_step']}")
    host_gib, spare = _planned(run.recipe, options, nodes)
    _take(spare, job, recipe)
    recipe.facts = run.facts
    is_all_stored = run_named(options) and all(each.code is None for each in run.plugins.values())
    return _Checked(job, host_gib, None if is_all_stored else (recipe, run))


def _planned(
    recipe: Recipe, options: Namespace, nodes: slurm.Nodes | None
) -> tuple[float | None, list[str]]:
    """The host memory for each GPU, and the settings for which there is room to spare."""
    world = options.nodes * options.gpus_per_node
    plan = None if options.no_plan else _plan(recipe, world, options, nodes)
    if plan is None:
        return None, []
    own_keys = recipe.provenance()["own_keys"]
    spare = [each for each in plan["room_for"] if each.split("=")[0] not in own_keys]
    return float(plan["host_gib"]), spare


def _take(spare: list[str], job: slurm.Job, recipe: Recipe) -> None:
    if spare:
        print(f"the job takes that room: {', '.join(spare)}")
    for assignment in spare:
        recipe.override(assignment)
        job.arguments.append(f"--set={assignment}")


def _name_a_copy(job: slurm.Job, recipe: Recipe, run: fvtrain.Run, *, is_doctor: bool) -> None:
    """Its files may be edited for the next job, and its start rotated away, while it waits."""
    from fvtrain.training.own_copies import hold_for_job

    waits_for_a_job = slurm.value_of(job.options, "--dependency", "-d") is not None
    resolved, recipe.held = hold_for_job(run, job.folder, waits=waits_for_a_job)
    copy = write_job(recipe, resolved, job.folder, job.logs)
    kept = [each for each in job.arguments if each.startswith(JOB_FLAGS)]
    command = ["doctor"] if is_doctor else []
    job.arguments = [*command, str(copy), "--output", str(job.folder), *kept]


def _parser(is_doctor: bool) -> ArgumentParser:
    parser = ArgumentParser("fvtrain submit", description=__doc__)
    add = parser.add_argument
    add_recipe(parser, optional=is_doctor)
    add("--nodes", type=at_most(4096), required=True, metavar="N")
    add("--gpus-per-node", type=at_most(16), required=True, metavar="N")
    add("--output", type=Path, metavar="DIR", help="the run folder (default: runs/RECIPE)")
    add_device(parser, default=None, default_text="the nodes' if Slurm names it, else H100")
    add("--no-plan", action="store_true", help="submit without asking whether it fits")
    add(
        "--dry-run", action="store_true", help="check, and print the command in place of running it"
    )
    add("--allow-changes", action="store_true", help="resume although the recipe has changed")
    add("--stop-after", type=positive, metavar="STEP", help="save and exit after this step")
    add("--nsys", action="store_true", help="run the profiler's ranks under Nsight Systems")
    return parser


def _recipe_and_command(options: Namespace) -> tuple[Recipe, Path, list[str]]:
    """The recipe, the run folder and the job's arguments. RECIPE may be a run to go on with."""
    from fvtrain.training.stored_recipe import recipe_of_run

    if folder := run_named(options):
        recipe, own = recipe_of_run(folder, options.set), ["resume", str(folder)]
    else:
        recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
        folder = (options.output or Path("runs", recipe.name)).expanduser().resolve()
        own = [options.recipe, "--output", str(folder)]
    own += _recipe_flags(options)
    if options.stop_after:
        own.append(f"--stop-after={options.stop_after}")
    if options.allow_changes:
        own.append("--allow-changes")
    if options.nsys:
        own.append("--nsys")
    return recipe, folder, own


def _recipe_flags(options: Namespace) -> list[str]:
    overrides = (
        f"--unset={each[1:]}" if each[0] == "!" else f"--set={each}" for each in options.set
    )
    return [*(f"--overlay={overlay}" for overlay in options.overlay), *overrides]


def _fit_layout(recipe: Recipe, world: int) -> list[str]:
    """Bring the recipe to `world` ranks, and return the flags that do so."""
    from fvtrain_plugins.planning.plan import fit_layout

    changes = fit_layout(recipe, world)
    if changes:
        print(f"for {world} GPUs: {as_flags(changes)}")
    return [f"--set={change}" for change in changes]


def _checked_run(recipe: Recipe, world: int, folder: Path, options: Namespace) -> fvtrain.Run:
    """Makes the checks that the job would make on starting."""
    from fvtrain.training.folder import check_stop, refuse_used_folder
    from fvtrain.training.resume import newest_checkpoint
    from fvtrain.training.stored_recipe import resumed

    run = outline_of(deepcopy(recipe), world)
    run.directory = folder
    check_stop(run, options.stop_after)
    if options.nsys:
        nsys.profiled_ranks(recipe)
    if fvtrain.Checkpoint.all_in(folder):
        run = resumed(run, newest_checkpoint(folder), options.allow_changes)
    else:
        run.check()
        refuse_used_folder(run)
    _check_files(run)
    return run


def _check_files(run: fvtrain.Run) -> None:
    from fvtrain_plugins.api import Denoiser
    from fvtrain_plugins.downloads import missing_downloads
    from fvtrain_plugins.weights.loading import check_weights

    if missing := missing_downloads(run):
        raise UsageError(
            f"the job cannot download {listed(map(str, missing))}; "
            "first run `fvtrain fetch` with this recipe"
        )
    check_weights(run, Denoiser.roles_of(run))


def _plan(
    recipe: Recipe, world: int, options: Namespace, nodes: slurm.Nodes | None
) -> dict[str, Any] | None:
    from fvtrain_plugins.planning.plan import Planner

    offered = {device_named(kind) for kind in nodes.gpu_types} if nodes else set()
    known = options.device
    if not known and len(offered) == 1:
        (known,) = offered
    name, device = chosen_device(known or "H100", options.memory)
    try:
        with redirect_stdout(sys.stderr):
            plan = Planner(recipe, world, device).report(mfu=0.4)
    except UsageError as error:
        print(f"whether it fits is not known: {error}")
        return None
    assumed = "" if known else " (assumed; --device names another)"
    print("\n".join([f"on {world} × {name}{assumed}:", *verdict(plan)]))
    if not plan["fits"]:
        raise UsageError(f"{recipe.name} would not fit; --no-plan submits it all the same")
    return plan
