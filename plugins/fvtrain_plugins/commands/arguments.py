"""Arguments and output that several commands share."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fvtrain import UsageError
from fvtrain.cli.arguments import add_overrides
from fvtrain.config.recipe import shipped_recipes
from fvtrain.system.outputs import make_folder, writing_new
from fvtrain_plugins.performance.devices import DEVICES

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


def add_device(parser: ArgumentParser, default: str | None, default_text: str) -> None:
    text = f"{', '.join(DEVICES)} (default: {default_text})"
    parser.add_argument("--device", default=default, help=text)
    text = "a GPU's memory (default: the device's)"
    parser.add_argument("--memory", type=float, metavar="GIB", help=text)


def run_folder_of(options: Namespace) -> Path | None:
    """Return RECIPE as a path if it names a run folder."""
    folder = Path(options.recipe).expanduser()
    if not folder.is_dir() or options.recipe in shipped_recipes():
        return None
    if options.overlay or options.starts or getattr(options, "output", None):
        raise UsageError(f"{folder} is a run, which takes no --output, --overlay or --from")
    return folder.resolve()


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
