"""Write one self-contained HTML page about some runs."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError, make_folder
from fvtrain_plugins.report.page import render
from fvtrain_plugins.report.runs import read_runs


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    text = "default: report.html in the first run's folder"
    parser.add_argument("--output", type=Path, metavar="FILE", help=text)
    options = parser.parse_args(arguments)
    folders = [path.expanduser().resolve() for path in options.runs]
    page, output = render(read_runs(folders)), options.output or folders[0] / "report.html"
    try:
        (make_folder(output.parent) / output.name).write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    print(output)
