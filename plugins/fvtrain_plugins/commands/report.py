"""Write one self-contained HTML page about some runs, and their results by setting as tables."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain_plugins.report.files import write_report


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain report", description=__doc__)
    text = "a run folder, a sweep's folder, or any folder of runs"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=text)
    text = "the page; default: report.html in the first RUN"
    parser.add_argument("--output", type=Path, metavar="FILE", help=text)
    text = "also write a row for each setting and schedule, with NAME_mean and NAME_std over seeds"
    parser.add_argument("--csv", type=Path, metavar="FILE", help=text)
    text = "also write those rows as a booktabs table"
    parser.add_argument("--latex", type=Path, metavar="FILE", help=text)
    options = parser.parse_args(arguments)
    print(write_report(options.runs, options.output, csv=options.csv, latex=options.latex))
