"""Say whether a recipe fits some GPUs and what it costs, with no GPU, weights or data."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from typing import Any

from fvtrain import UsageError, load_recipe
from fvtrain.cli.arguments import add_recipe, at_most
from fvtrain.errors import suggest
from fvtrain_plugins.performance.devices import DEVICES, Device
from fvtrain_plugins.planning.flags import as_flags


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain plan", description=__doc__)
    add_recipe(parser)
    add = parser.add_argument
    add("--gpus", type=at_most(2**16), required=True, metavar="N")
    add_device(parser, default="H100", default_text="H100")
    add("--mfu", type=float, default=0.4, help="executed FLOPs over the peak rate (default: 0.4)")
    add("--json", action="store_true", help="print the plan as JSON")
    options = parser.parse_args(arguments)
    name, device = chosen_device(options.device, options.memory)
    if not 0 < options.mfu <= 1:
        raise UsageError(f"--mfu must be above 0 and at most 1, not {options.mfu}")
    recipe = load_recipe(options.recipe, options.set, options.overlay)

    from fvtrain_plugins.planning.plan import Planner

    with redirect_stdout(sys.stderr):
        planner = Planner(recipe, options.gpus, device)
        plan = planner.report(options.mfu) | {"tflop_per_video": planner.sampling_tflop()}
    title = f"{recipe.name} on {options.gpus} × {name}"
    print(json.dumps(plan) if options.json else "\n".join([title, *_lines(plan)]))


def add_device(parser: ArgumentParser, default: str | None, default_text: str) -> None:
    text = f"{', '.join(DEVICES)} (default: {default_text})"
    parser.add_argument("--device", default=default, help=text)
    text = "a GPU's memory (default: the device's)"
    parser.add_argument("--memory", type=float, metavar="GIB", help=text)


def chosen_device(given: str, memory: float | None) -> tuple[str, Device]:
    name = given.upper()
    if name not in DEVICES:
        raise UsageError(f"--device: '{given}' is unknown. {suggest(name, DEVICES)}")
    if memory is not None and not 0 < memory < 1e6:
        raise UsageError(f"--memory must be a number of GiB above 0, not {memory}")
    return name, DEVICES[name]._replace(gib=memory or DEVICES[name].gib)


def _lines(plan: dict[str, Any]) -> list[str]:
    lines = [f"with {as_flags(plan['layout_changes'])}"] if plan["layout_changes"] else []
    if plan["largest_bucket"]:
        sizes = (each.rpartition(".")[2] for each in plan["largest_bucket"])
        lines.append(f"as if every step had the data's largest bucket: {', '.join(sizes)}")
    kinds = next(iter(plan["roles_gib"].values()))
    lines.append(f"{'GiB per GPU':<14}" + "".join(f"{kind:>11}" for kind in kinds))
    for role, held in plan["roles_gib"].items():
        lines.append(f"{role:<14}" + "".join(f"{size:>11.2f}" for size in held.values()))
    if plan["text_encoder_gib"]:
        lines.append(f"{'text encoder':<14}{plan['text_encoder_gib']:>11.2f}")
    costs = (f"{tflop:,.4g} TFLOP as {name}" for name, tflop in plan["tflop_per_video"].items())
    return [*lines, f"sampling a video: {', '.join(costs)}", *verdict(plan)]


def verdict(plan: dict[str, Any]) -> list[str]:
    """Host memory and time are given only for settings that fit."""
    peak = f"{_peak(plan)}, of {plan['device_gib']:g}"
    if plan["fits"]:
        lines = [f"{peak}: it fits", *_needs(plan, plan["mfu"])]
        if plan["room_for"]:
            lines.append(f"there is room to save gathers with {as_flags(plan['room_for'])}")
            lines.append(f"  and it then needs {plan['needed_gib_if_gathered']:.1f} GiB of a GPU")
        return lines
    if not plan["remedy"]:
        ways = "; or ".join(plan["other_ways"])
        return [f"{peak}: it does not fit", f"no setting makes it fit: it needs {ways}"]
    needs = [_peak(plan["with_remedy"]), *_needs(plan["with_remedy"], plan["mfu"])]
    lines = [f"{peak}: it does not fit", f"it fits with {as_flags(plan['remedy'])}"]
    return lines + [f"  {line}" for line in needs]


def _peak(needs: dict[str, Any]) -> str:
    return f"peak: {needs['peak_gib']:.1f} GiB of tensors, {needs['needed_gib']:.1f} with overheads"


def _needs(needs: dict[str, Any], mfu: float) -> list[str]:
    lines = [
        f"host: {needs['host_gib']:.0f} GiB of memory for each GPU",
        f"work: {needs['tflop_per_step_per_sample']:,.5g} TFLOP per step and sample",
        f"time: {needs['seconds_per_step']:.3g} s per step and {needs['gpu_hours']:,.1f} "
        f"GPU-hours, at {mfu:.0%} MFU",
    ]
    if needs["seconds_offloading"]:
        lines.append(f"  {needs['seconds_offloading']:.3g} s of a step add up offloaded gradients")
    return lines
