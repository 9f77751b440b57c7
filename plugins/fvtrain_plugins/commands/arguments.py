"""What several commands share."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError
from fvtrain.cli import add_overrides


def source_parser(command: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(f"fvtrain {command}", description=description)
    text = "a run folder, a checkpoint, an export, or a recipe (for the weights it starts from)"
    parser.add_argument("source", metavar="SOURCE", help=text)
    parser.add_argument(
        "--raw", action="store_true", help="use raw weights even if there is an EMA"
    )
    add_overrides(parser)
    return parser


def make_folder(path: Path) -> Path:
    folder = path.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the folder {folder}: {error.strerror}") from None
    return folder


def write_new_file(path: Path | None, text: str) -> None:
    """Print `text` if there is no `path`. An existing file is never replaced."""
    if path is None:
        print(text, end="")
        return
    try:
        with (make_folder(path.parent) / path.name).open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print(f"wrote {path}")
