"""The `fvtrain` command. Training is built in; every other command is a plugin."""

import io
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

import fvtrain
from fvtrain.errors import RunError, UsageError, suggest
from fvtrain.recipe import load_recipe, shipped_recipes
from fvtrain.settings import Settings


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_overrides(parser: ArgumentParser) -> None:
    text = "override a recipe key, with a TOML value or a bare string"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file, or a shipped recipe's name")
    text = "a TOML file to lay over the recipe, before any --set"
    parser.add_argument("--overlay", action="append", default=[], metavar="FILE", help=text)
    add_overrides(parser)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    commands = entry_points(group="fvtrain.commands")
    rank = f" (rank {os.environ['RANK']})" if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    try:
        if arguments and arguments[0] in commands.names:
            return int(commands[arguments[0]].load()(arguments[1:]) or 0)
        return _train(arguments, sorted(commands.names))
    except (UsageError, RunError) as error:
        lines = [f"fvtrain{rank}: error: {error}", *getattr(error, "__notes__", ())]
        print("\n".join(lines), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _train(arguments: list[str], commands: list[str]) -> int:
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
    add("--allow-changes", action="store_true", help="resume although the recipe has changed")
    add("--stop-after", type=positive, metavar="STEP", help="save and exit after this step")
    add("--nproc", type=positive, default=1, metavar="N", help="start N ranks on this machine")
    add("--nsys", action="store_true", help="run the profiler's ranks under Nsight Systems")
    add("--version", action="version", version=fvtrain.__version__)
    first = arguments[0] if arguments else "-"
    if first.isidentifier() and first not in shipped_recipes() and not Path(first).exists():
        hint = suggest(first, [*commands, *shipped_recipes()])
        raise UsageError(f"'{first}' is not a command, a recipe file or a shipped recipe. {hint}")
    options = parser.parse_args(arguments)
    recipe = load_recipe(options.recipe, options.set, options.overlay)
    recipe.validate(Settings, recipe.values)  # before torch's import, which takes seconds
    launchers = entry_points(group="fvtrain.launchers")
    if options.nproc > 1 and "RANK" not in os.environ:
        return int(launchers["local"].load()(arguments, options.nproc))
    if options.nproc not in (1, int(os.environ.get("WORLD_SIZE", "1"))):
        raise UsageError("--nproc starts ranks itself; leave it out under torchrun or srun")
    output = options.output or Path("runs", recipe.name)
    if options.nsys:
        launchers["nsys"].load()(recipe, output)
    fvtrain.train(
        recipe,
        output,
        resume=options.resume or (None if options.auto_resume else False),
        stop_after=options.stop_after,
        allow_changes=options.allow_changes,
    )
    return 0
