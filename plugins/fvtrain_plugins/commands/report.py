"""Write one self-contained HTML page about some runs."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain_plugins.report.page import write_report


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    text = "default: report.html in the first run's folder"
    parser.add_argument("--output", type=Path, metavar="FILE", help=text)
    options = parser.parse_args(arguments)
    print(write_report(options.runs, options.output))
