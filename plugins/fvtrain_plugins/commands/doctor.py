"""Find what would stop a job, before it is queued, and say what to set. It exits 1 on a failure.

Alone, it checks this machine's kernels against their plain paths, and times them. With RECIPE, it
tries every stage of that recipe briefly: encoders, a few steps, save, resume, sample and export.
`fvtrain submit doctor` runs either on a cluster's nodes.
"""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from fvtrain import UsageError
from fvtrain.cli.arguments import add_nproc, add_recipe
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.system.signals import handling_stop_signals
from fvtrain.training.queued_recipe import open_recipe
from fvtrain_plugins.doctor.report import report_lines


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
    stdout = sys.stdout  # only the report goes there, and training's progress to standard error

    def show(report: dict[str, Any]) -> None:
        text = json.dumps(report) if options.json else "\n".join(report_lines(report))
        print(text, file=stdout, flush=True)

    if not options.recipe:
        from fvtrain_plugins.doctor.check_machine import check_machine

        return 0 if check_machine(show) else 1
    recipe = open_recipe(options.recipe, options.set, options.overlay)

    from fvtrain_plugins.doctor.check_recipe import RecipeCheck

    with redirect_stdout(sys.stderr), handling_stop_signals(_interrupt):
        check = RecipeCheck(recipe, (options.output or Path("runs")).expanduser())
        return 0 if check.run(show) else 1


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt  # so that the trial's files are removed
