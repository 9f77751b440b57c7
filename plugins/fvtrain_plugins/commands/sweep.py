"""Train and score every combination of the --grid values, with each seed.

Every run is checked before any starts. Repeat the command to resume, also with more seeds or
values. Runs are scored as `fvtrain eval` would, with the flags that it has too.

With --slurm the runs are queued as one array, and options after a lone -- go to sbatch.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fvtrain import UsageError
from fvtrain.cli.arguments import MAX_LOCAL_RANKS, add_recipe, at_most
from fvtrain_plugins.commands.arguments import add_device, add_raw, add_scoring
from fvtrain_plugins.evaluation.options import EvalOptions
from fvtrain_plugins.launch.submission import Submission
from fvtrain_plugins.sweeping.grid import MAX_RUNS, join_words
from fvtrain_plugins.sweeping.options import CPU_JOBS, TASK_COMMAND, SweepOptions

SCORING = ("prompts", "clips", "ignore_images", "limit", "schedules", "against", "samples")


def main(arguments: list[str]) -> int:
    if arguments[:-1] == list(TASK_COMMAND[1:]):
        from fvtrain_plugins.sweeping.task import run_task

        return run_task(Path(arguments[-1]))
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = _parser().parse_args(arguments[:split])
    chosen = {name: getattr(flags, name) for name in (*SCORING, "frames", "raw")}
    if flags.no_eval and any(chosen.values()):
        raise UsageError("--no-eval scores nothing, so it takes none of eval's flags")
    options = SweepOptions(
        recipe=flags.recipe,
        grid=[axis for words in flags.grid for axis in join_words(words)],
        seeds=flags.seeds,
        overrides=flags.set,
        overlays=flags.overlay,
        output=flags.output,
        scoring=None if flags.no_eval else EvalOptions(source=flags.recipe, **chosen),
        jobs=flags.jobs,
        nproc=flags.nproc,
        slurm=_submission(flags, arguments[split + 1 :]),
        dry_run=flags.dry_run,
    )

    from fvtrain_plugins.sweeping.sweep import sweep_by_forking

    return sweep_by_forking(options).status


def _submission(flags: Namespace, sbatch_options: list[str]) -> Submission | None:
    if flags.slurm:
        return Submission(
            source=flags.recipe,
            nodes=flags.nodes or 1,
            gpus_per_node=flags.gpus_per_node or 1,
            plan=not flags.no_plan,
            device=flags.device,
            memory=flags.memory,
            sbatch_options=sbatch_options,
        )
    names = ("nodes", "gpus_per_node", "no_plan", "device", "memory")
    if given := [name.replace("_", "-") for name in names if getattr(flags, name)]:
        raise UsageError(f"--{given[0]} goes with --slurm")
    if sbatch_options:
        raise UsageError("options after a lone -- are for sbatch, and go with --slurm")
    return None


def _parser() -> ArgumentParser:
    # No abbreviations: `--seed 3` must not mean three seeds.
    parser = ArgumentParser("fvtrain sweep", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add_recipe(parser)
    text = f"a key, and its values as --set takes them. A sweep has at most {MAX_RUNS:,} runs"
    add("--grid", action="append", nargs="+", default=[], metavar="KEY=V1,V2", help=text)
    text = "train each setting with N seeds, counting up from run.seed (default: 1)"
    add("--seeds", type=at_most(MAX_RUNS), metavar="N", help=text)
    text = "gets a folder for each run (default: in runs/, named for the recipe and its keys)"
    add("--output", type=Path, metavar="DIR", help=text)
    text = f"runs at once (default: one for each GPU, or for each core up to {CPU_JOBS})"
    add("--jobs", type=at_most(MAX_RUNS), metavar="N", help=text)
    text = "give each run N ranks on this machine"
    add("--nproc", type=at_most(MAX_LOCAL_RANKS), default=1, metavar="N", help=text)
    add("--dry-run", action="store_true", help="check and list the runs, and write nothing")
    add("--no-eval", action="store_true", help="only train")
    add_scoring(parser)
    add_raw(parser)
    add("--slurm", action="store_true", help="queue an array, with a task for each run")
    add("--nodes", type=at_most(4096), metavar="N", help="for each task (default: 1)")
    add("--gpus-per-node", type=at_most(16), metavar="N", help="for each task (default: 1)")
    add_device(parser, default=None, default_text="the nodes' if Slurm names it, else H100")
    add("--no-plan", action="store_true", help="queue without asking whether the runs fit")
    return parser
