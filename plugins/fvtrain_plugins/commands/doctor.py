"""Find what would stop a job, before it is queued, and say what to set. It exits 1 on a failure.

Alone, it checks this machine's kernels against their plain paths, and times them. With RECIPE, it
takes that recipe through its whole life in small: encoders, a few steps, save, resume, sample and
export. `fvtrain submit doctor` runs either on a cluster's nodes.
"""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from fvtrain import UsageError
from fvtrain.cli.arguments import add_nproc, add_recipe
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.system.signals import handling_stop_signals
from fvtrain.training.queued_recipe import open_recipe

FORMATS = {
    "error": "error {:.1e}",
    "ms": "{:.3g} ms",
    "tflops": "{:.3g} TFLOP/s",
    "share_of_peak": "{:.0%} of the peak",
    "gb_per_s": "{:.3g} GB/s",
    "speedup": "{:.2f}× the plain path",
    "seconds": "{:.1f} s",
    "gib": "{:.3g} GiB",
    "peak_gib": "{:.3g} GiB of tensors in a step",
    "planned_peak_gib": "{:.3g} planned",
    "reserved_gib": "{:.3g} reserved at most",
    "device_gib": "{:.3g} on the GPU",
    "host_gib": "{:.3g} GiB of the host's",
    "step_seconds": "{:.3g} s",
    "planned_seconds": "{:.3g} planned",
    "mfu": "{:.0%} MFU",
    "device_hours": "{:,.3g} device-hours for the whole run",
}


def main(arguments: list[str]) -> int:
    parser = ArgumentParser("fvtrain doctor", description=__doc__)
    add_recipe(parser, optional=True)
    text = "where RECIPE's trial writes its files, and removes them again (default: runs)"
    parser.add_argument("--output", type=Path, metavar="DIR", help=text)
    add_nproc(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    if not options.recipe and (options.set or options.overlay or options.output):
        raise UsageError("--set, --from, --overlay and --output go with a RECIPE")
    relaunch_on_ranks(["doctor", *arguments], options.nproc)
    return _try_recipe(options) if options.recipe else _examine_machine(options.json)


def _examine_machine(as_json: bool) -> int:
    from fvtrain_plugins.doctor.visit import examine, this_machine

    machine = this_machine()
    report = examine(machine)
    if machine.ranks.is_main:
        _show(report, as_json, "the defaults suit this machine")
    machine.ranks.gather(None)  # or a rank that exits 1 could end the job before that is printed
    machine.ranks.disconnect()
    return 0 if report["sound"] else 1


def _try_recipe(options: Namespace) -> int:
    recipe = open_recipe(options.recipe, options.set, options.overlay)

    from fvtrain_plugins.doctor.life import Life
    from fvtrain_plugins.doctor.visit import report_of

    standard_output = sys.stdout  # training's progress goes to standard error
    with redirect_stdout(sys.stderr), handling_stop_signals(_interrupt):
        life = Life(recipe, (options.output or Path("runs")).expanduser())
        with life.lived() as reports, redirect_stdout(standard_output):
            if reports:
                report = report_of(life.machine, life.findings) | {"recipe": recipe.name}
                _show(report, options.json, f"{recipe.name} needs no change here")
    return 0 if life.is_sound else 1


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt  # so that the trial's files are removed


def _show(report: dict[str, Any], as_json: bool, if_all_is_well: str) -> None:
    print(json.dumps(report) if as_json else "\n".join(_lines(report, if_all_is_well)), flush=True)


def _lines(report: dict[str, Any], if_all_is_well: str) -> list[str]:
    lines = [f"{report['ranks']} × {report['device']}; torch {report['torch']}"]
    for finding in report["findings"]:
        figures = (FORMATS.get(n, n + " {:.3g}").format(v) for n, v in finding["figures"].items())
        verdict = "FAILED" if finding["problem"] else "skipped" if finding["skipped"] else "ok"
        said = "; ".join(part for part in (", ".join(figures), finding["note"]) if part)
        lines.append(f"{verdict:<8}{finding['name']:<28}{finding['problem'] or said}")
    advice = dict.fromkeys(each["advice"] for each in report["findings"] if each["advice"])
    if advice:
        lines += ["what to set:", *(f"  {each}" for each in advice)]
    elif report["sound"]:
        lines.append(if_all_is_well)
    return lines
