"""`fvtrain RECIPE` and `fvtrain resume RUN`."""

import gc
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib import metadata
from pathlib import Path

import fvtrain
from fvtrain.cli.arguments import add_nproc, add_overrides, add_recipe, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.config.recipe import Recipe, shipped_recipes
from fvtrain.config.settings import Resume, Settings
from fvtrain.errors import UsageError, suggest
from fvtrain.system.installed import entry_points
from fvtrain.training.queued_recipe import open_recipe


def start(arguments: list[str], commands: list[str], owns_process: bool) -> int:
    parser = ArgumentParser(
        "fvtrain",
        description="Train a recipe.",
        epilog=f"other commands, each with its own --help:\n  {', '.join(commands)}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add_recipe(parser)
    add("--output", type=Path, metavar="DIR", help="the run folder (default: runs/RECIPE)")
    add("--resume", action="store_true", help="go on from the newest checkpoint")
    add("--auto-resume", action="store_true", help="resume if there is a checkpoint, else start")
    _add_training_flags(parser)
    add("--version", action="version", version=fvtrain.__version__)
    word = arguments[0] if arguments else ""
    if word.isidentifier() and word not in shipped_recipes() and not Path(word).exists():
        hint = suggest(word, [*commands, *shipped_recipes()])
        raise UsageError(f"'{word}' is not a command, a recipe file or a shipped recipe. {hint}")
    options = parser.parse_args(arguments)
    recipe = open_recipe(options.recipe, options.set, options.overlay)
    output = options.output or Path("runs", recipe.name)
    resuming: Resume = "auto" if options.auto_resume and not options.resume else options.resume
    return _train(recipe, output, resuming, options, arguments, owns_process)


def resume(arguments: list[str], owns_process: bool) -> int:
    parser = ArgumentParser(
        "fvtrain resume", description="Go on with a run, from the recipe stored in its folder."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    add_overrides(parser)
    _add_training_flags(parser)
    options = parser.parse_args(arguments[1:])

    from fvtrain.training.stored_recipe import recipe_of_run

    recipe = recipe_of_run(options.run, options.set)
    return _train(recipe, options.run, True, options, arguments, owns_process)


def _add_training_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow-changes", action="store_true", help="resume although the recipe has changed")
    add("--stop-after", type=positive, metavar="STEP", help="save and exit after this step")
    add_nproc(parser)
    add("--nsys", action="store_true", help="run the profiler's ranks under Nsight Systems")


def _train(
    recipe: Recipe,
    output: Path,
    resuming: Resume,
    options: Namespace,
    arguments: list[str],
    owns_process: bool,
) -> int:
    recipe.validate(Settings, recipe.values)  # before torch's import, which takes seconds
    relaunch_on_ranks(arguments, options.nproc)
    if options.nsys:
        entry_points(group="fvtrain.launchers")["nsys"].load()(recipe, output)
    train = fvtrain.train  # imports torch
    if owns_process:
        _freeze_imports(recipe)
    run = train(
        recipe,
        output,
        resume=resuming,
        stop_after=options.stop_after,
        allow_changes=options.allow_changes,
    )
    # Only after a clean end: with a rank missing, this would wait for it.
    run.ranks.disconnect()
    return 0


def _freeze_imports(recipe: Recipe) -> None:
    """Spare the collector its walks over torch's objects, which are a sixth of a short run.

    Nothing that they refer to is finalised on exit. So a file that another package's plugin has
    left open would not be flushed, and Triton would report its types as leaked.
    """
    shipped = metadata.distribution("fvtrain").entry_points.select(group="fvtrain.plugins").names
    tables = recipe.values.get("plugins", {})
    has_file = any("plugin_file" in table for table in tables.values())
    if tables.keys() <= shipped and not has_file and "triton" not in sys.modules:
        gc.freeze()
