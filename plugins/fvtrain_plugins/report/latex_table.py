"""The results as a LaTeX table, to `\\input` into a document that loads `booktabs`."""

import math
import re
from typing import Any

from fvtrain_plugins.report.results import Results, Spread, rounded
from fvtrain_plugins.report.settings import value_text

MARK = "% Written by fvtrain report, which replaces this file unless you remove this line."
LEGEND = (
    "% It needs \\usepackage{booktabs}. Cells are the mean and sample standard deviation over\n"
    "% n seeds. A cost after \\approx is estimated for steps that the log does not record."
)
# These print right in every font encoding. A row's leading [ or * would belong to the \\ before.
ESCAPES = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}
    | dict.fromkeys(map(chr, [*range(32), 127]), " ")
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
    }
)
LIGATURE = re.compile(r"([-,])(?=\1)")  # the schedule F--F must not get a dash


def latex_text(results: Results) -> str:
    rows, results = results.rows, results.for_reading()
    labels = [(key, [_setting(row.setting.values[key]) for row in rows]) for key in results.keys]
    labels += [
        ("schedule", [escaped(row.schedule) for row in rows]),
        ("step", [_setting(row.step) if row.step is not None else "" for row in rows]),
        ("scored with", [escaped(row.scored_with) for row in rows]),
        ("n", [f"{len(row.runs)} of {len(row.setting.runs)}" for row in rows]),
        ("note", [escaped(row.note) for row in rows]),
    ]
    numbers = [(name, [_spread(row.scores.get(name)) for row in rows]) for name in results.scores]
    numbers += [
        (name, [_spread(row.costs.get(name), name in row.estimated) for row in rows])
        for name in results.costs
    ]
    labels = [(name, cells) for name, cells in labels if any(cells) or name in results.keys]
    columns = [[escaped(name), *cells] for name, cells in labels + numbers]
    header, *body = (" & ".join(line) + r" \\" for line in zip(*columns, strict=True))
    begin = r"\begin{tabular}{" + "l" * len(labels) + "r" * len(numbers) + "}"
    table = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([MARK, LEGEND, *table, ""])


def is_ours(start: bytes) -> bool:
    return start.startswith(MARK.encode())


def escaped(text: str) -> str:
    return LIGATURE.sub(r"\1{}", text.translate(ESCAPES))


def _setting(value: Any) -> str:
    return f"${_number(str(value))}$" if type(value) in (int, float) else escaped(value_text(value))


def _spread(spread: Spread | None, estimated: bool = False) -> str:
    if spread is None:
        return ""
    if not math.isfinite(spread.mean):
        return "not finite"
    return "$" + r"\approx " * estimated + r" \pm ".join(map(_number, rounded(spread))) + "$"


def _number(text: str) -> str:
    digits, _, exponent = text.partition("e")
    return rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else digits
