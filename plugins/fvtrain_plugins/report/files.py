"""`fvtrain report` as a function: writes the page, and the tables that are asked for."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from fvtrain import UsageError, writing
from fvtrain.system.outputs import make_folder, refuse_foreign
from fvtrain.system.streams import NO_ROOM
from fvtrain_plugins.report import csv_table, latex_table, page
from fvtrain_plugins.report.results import results
from fvtrain_plugins.report.runs import read_runs
from fvtrain_plugins.report.settings import group
from fvtrain_plugins.sweeping.record import is_sweep


class _Output(NamedTuple):
    flag: str
    what: str
    suffix: str
    is_ours: Callable[[bytes], bool]  # by the file's start

    def may_replace(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(2**20).lstrip()
        if not start:  # as a full disk could leave it
            return path.suffix == self.suffix
        return self.is_ours(start)


PAGE = _Output("--output", "a report", ".html", page.is_ours)
CSV = _Output("--csv", "a report's CSV table", ".csv", csv_table.is_ours)
LATEX = _Output("--latex", "a report's LaTeX table", ".tex", latex_table.is_ours)


def write_report(
    runs: Sequence[Path],
    output: Path | None = None,
    *,
    csv: Path | None = None,
    latex: Path | None = None,
) -> Path:
    """Report on runs, sweeps or folders of them. Returns the page, by default in the first."""
    folders = [_resolved(path) for path in runs]
    # The shell's `SWEEP/*` names the sweep's own files too.
    folders = [f for f in folders if not (f.is_file() and is_sweep(f.parent))] or folders
    output = output or folders[0] / "report.html"
    given = {PAGE: output, CSV: csv, LATEX: latex}
    paths = {kind: _resolved(path) for kind, path in given.items() if path}
    _check(paths)
    settings = group(read_runs(folders))
    table = results(settings)
    pieces: dict[_Output, Iterable[str]] = {
        PAGE: page.render(settings, table),
        CSV: [csv_table.csv_text(table)] if csv else [],
        LATEX: [latex_table.latex_text(table)] if latex else [],
    }
    with ExitStack() as stack:  # no draft replaces its file until all are written
        for kind, path in paths.items():
            make_folder(path.parent)
            stack.enter_context(_refusing_errors(path))
            draft = stack.enter_context(writing(path))
            with draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.writelines(pieces[kind])
    return output


def _resolved(path: Path) -> Path:
    """Follow links, so that one to an output keeps pointing at it."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  # these never raise


def _check(paths: dict[_Output, Path]) -> None:
    for kind, path in paths.items():
        for other, taken in paths.items():
            if other != kind and path.is_relative_to(taken):
                raise UsageError(f"{kind.flag} and {other.flag} both name {taken}")
        with _refusing_errors(path):
            refuse_foreign(path, kind.may_replace, kind.what, kind.flag)


@contextmanager
def _refusing_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise UsageError(f"cannot write {path}: {error}") from None
