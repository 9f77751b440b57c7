"""Say whether a recipe fits some GPUs and what it costs, with no GPU, weights or data."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout

from fvtrain import UsageError, load_recipe
from fvtrain.cli.arguments import add_recipe, at_most
from fvtrain_plugins.commands.arguments import add_device
from fvtrain_plugins.performance.devices import ASSUMED_DEVICE, ASSUMED_MFU, look_up_device
from fvtrain_plugins.planning.text import plan_lines


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain plan", description=__doc__)
    add_recipe(parser)
    parser.add_argument("--gpus", type=at_most(2**16), default=1, metavar="N", help="(default: 1)")
    add_device(parser, default=ASSUMED_DEVICE, default_text=ASSUMED_DEVICE)
    text = "the host memory for each GPU (default: no limit)"
    parser.add_argument("--host-gib", type=float, metavar="GIB", help=text)
    text = f"executed FLOPs over the peak rate (default: {ASSUMED_MFU})"
    parser.add_argument("--mfu", type=float, default=ASSUMED_MFU, help=text)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options = parser.parse_args(arguments)
    name, device = look_up_device(options.device, options.memory)
    if not 0 < options.mfu <= 1:
        raise UsageError(f"--mfu must be above 0 and at most 1, not {options.mfu}")
    if options.host_gib is not None and not 0 < options.host_gib < 1e6:
        raise UsageError(f"--host-gib must be a number of GiB above 0, not {options.host_gib}")
    recipe = load_recipe(options.recipe, options.set, options.overlay)

    from fvtrain_plugins.planning.plan import Planner

    with redirect_stdout(sys.stderr):
        planner = Planner(recipe, options.gpus, device, options.host_gib)
        plan = planner.report(options.mfu, with_sampling=True, shows_progress=True)
    title = f"{recipe.name} on {options.gpus} × {name}"
    print(json.dumps(plan) if options.json else "\n".join([title, *plan_lines(plan)]))
