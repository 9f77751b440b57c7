"""Write one self-contained HTML page about some runs."""

import errno
from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError, writing
from fvtrain.system.outputs import make_folder, refuse_foreign
from fvtrain_plugins.report.page import is_report, render
from fvtrain_plugins.report.runs import read_runs


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    text = "default: report.html in the first run's folder"
    parser.add_argument("--output", type=Path, metavar="FILE", help=text)
    options = parser.parse_args(arguments)
    folders = [path.expanduser().resolve() for path in options.runs]
    runs, output = read_runs(folders), options.output or folders[0] / "report.html"
    path = (make_folder(output.parent) / output.name).resolve()  # a link keeps pointing at it
    try:
        refuse_foreign(path, is_report, "a report")
        with writing(path) as draft, draft.open("w", encoding="utf-8", errors="replace") as page:
            page.writelines(render(runs))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(f"cannot write {output}: {error}") from None
    print(output)
