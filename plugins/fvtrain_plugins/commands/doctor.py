"""Check this machine's kernels against their plain paths, time them, and say what to set.

It exits 1 if a check fails. `fvtrain submit doctor` runs it on a cluster's nodes.
"""

import json
import os
from argparse import ArgumentParser
from typing import Any

from fvtrain import add_nproc
from fvtrain_plugins.launch.local import launch

FORMATS = {
    "error": "error {:.1e}",
    "ms": "{:.3g} ms",
    "tflops": "{:.3g} TFLOP/s",
    "share_of_peak": "{:.0%} of the peak",
    "gb_per_s": "{:.3g} GB/s",
    "speedup": "{:.2f}× the plain path",
}


def main(arguments: list[str]) -> int:
    parser = ArgumentParser("fvtrain doctor", description=__doc__)
    add_nproc(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    if options.nproc > 1 and "RANK" not in os.environ:
        return launch(["doctor", *arguments], options.nproc)

    from fvtrain_plugins.doctor.visit import examine, this_machine

    machine = this_machine()
    report = examine(machine)
    if machine.ranks.is_main:
        print(json.dumps(report) if options.json else "\n".join(_lines(report)), flush=True)
    machine.ranks.gather(None)  # or a rank that exits 1 could end the job before that is printed
    machine.ranks.disconnect()
    return 0 if report["sound"] else 1


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['ranks']} × {report['device']}; torch {report['torch']}"]
    for finding in report["findings"]:
        figures = (FORMATS.get(n, n + " {:.3g}").format(v) for n, v in finding["figures"].items())
        verdict = "FAILED" if finding["problem"] else "ok"
        lines.append(f"{verdict:<8}{finding['name']:<28}{finding['problem'] or ', '.join(figures)}")
    advice = dict.fromkeys(each["advice"] for each in report["findings"] if each["advice"])
    if advice:
        lines += ["what to set:", *(f"  {each}" for each in advice)]
    elif report["sound"]:
        lines.append("the defaults suit this machine")
    return lines
