"""Check a recipe, say whether it fits, and queue it on Slurm.

The job saves and requeues itself before its time limit, until the run is finished. Options after
a lone -- go to sbatch, as in: -- --time 4:00:00 --partition gpu

`submit doctor` and `submit doctor RECIPE` queue those forms of `fvtrain doctor` on the nodes.
"""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_recipe, at_most, positive
from fvtrain_plugins.commands.arguments import add_device, recipe_of, run_folder_of
from fvtrain_plugins.launch.submission import Submission


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    is_doctor = arguments[:1] == ["doctor"]
    options = _parser(is_doctor).parse_args(arguments[int(is_doctor) : split])
    if options.recipe == "doctor" and not is_doctor:  # it came after the flags
        options.recipe, is_doctor = None, True
    submission = Submission(
        source=options.recipe,
        nodes=options.nodes,
        gpus_per_node=options.gpus_per_node,
        doctor=is_doctor,
        resume=not is_doctor and run_folder_of(options) is not None,
        overrides=options.set,
        overlays=options.overlay,
        output=options.output,
        plan=not options.no_plan,
        device=options.device,
        memory=options.memory,
        stop_after=options.stop_after,
        allow_changes=options.allow_changes,
        nsys=options.nsys,
        sbatch_options=arguments[split + 1 :],
    )
    if submission.source and not submission.resume:
        recipe_of(options)

    from fvtrain_plugins.launch.submit import submit

    submit(submission, dry_run=options.dry_run)


def _parser(is_doctor: bool) -> ArgumentParser:
    parser = ArgumentParser("fvtrain submit", description=__doc__)
    add = parser.add_argument
    add_recipe(parser, optional=is_doctor)
    add("--nodes", type=at_most(4096), required=True, metavar="N")
    add("--gpus-per-node", type=at_most(16), required=True, metavar="N")
    add("--output", type=Path, metavar="DIR", help="the run folder (default: runs/RECIPE)")
    add_device(parser, default=None, default_text="the nodes' if Slurm names it, else H100")
    add("--no-plan", action="store_true", help="submit without asking whether it fits")
    text = "check, and print the command in place of running it"
    add("--dry-run", action="store_true", help=text)
    add("--allow-changes", action="store_true", help="resume although the recipe has changed")
    add("--stop-after", type=positive, metavar="STEP", help="save and exit after this step")
    add("--nsys", action="store_true", help="run the profiler's ranks under Nsight Systems")
    return parser
