"""What several commands share."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import fvtrain
from fvtrain import Recipe, UsageError
from fvtrain.cli.arguments import add_overrides
from fvtrain.config.recipe import shipped_recipes
from fvtrain.config.settings import Settings
from fvtrain.system.outputs import make_folder, writing_new

MAX_FRAMES = 10**7  # of a streamed video: a week, at 16 a second


def source_parser(command: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(f"fvtrain {command}", description=description)
    text = "a run folder, a checkpoint, an export, or a recipe (for the weights it starts from)"
    parser.add_argument("source", metavar="SOURCE", help=text)
    parser.add_argument(
        "--raw", action="store_true", help="use raw weights even if there is an EMA"
    )
    add_overrides(parser)
    return parser


def run_named(options: Namespace) -> Path | None:
    """The run folder that stands in the place of RECIPE, if one does."""
    given = Path(options.recipe).expanduser()
    if not given.is_dir() or options.recipe in shipped_recipes():
        return None
    if options.overlay or options.starts or getattr(options, "output", None):
        raise UsageError(f"{given} is a run, which takes no --output, --overlay or --from")
    return given.resolve()


def outline_of(recipe: Recipe, world: int | None = None) -> fvtrain.Run:
    """The recipe's run as a login node sees it, not yet checked. By default, at its least size."""
    layout = recipe.validate(Settings, recipe.values).parallel
    world = world or layout.replicate * (layout.shard or 1) * layout.sequence
    recipe.override("run.device=cpu")
    return fvtrain.Run(recipe, world=world, check=False)


def write_new_file(path: Path | None, text: str) -> None:
    """Print `text` if there is no `path`. An existing file is never replaced."""
    if path is None:
        if hasattr(sys.stdout, "reconfigure"):  # a recipe is UTF-8, whatever the locale is
            sys.stdout.reconfigure(encoding="utf-8")
        print(text, end="")
        return
    with writing_new([make_folder(path.parent) / path.name]) as (_, draft):
        draft.write_text(text, encoding="utf-8")
    print(f"wrote {path}")
