"""`plan`'s peak for the cycle of `cycle.py`, against the allocator's, at the worst exit."""

import json
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import torch

from cycle import SIZES, cycle_recipe
from fvtrain import Run
from fvtrain.training.step import train_step
from fvtrain_plugins.performance.devices import Device
from fvtrain_plugins.planning.memory import GIB
from fvtrain_plugins.planning.plan import Planner
from measuring import default_device, hardware, peak_bytes


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--size", choices=SIZES, default="wide")
    options = parser.parse_args()
    device = options.device
    with tempfile.TemporaryDirectory() as folder:
        recipe = cycle_recipe(options.size, device, Path(folder))
        recipe.override("plugins.rollout.exit_step=3")
        run = Run(recipe)
        recipe.override(f"precision.compute={str(run.compute_dtype).removeprefix('torch.')}")
        plan = Planner(recipe, 1, Device(tflops=1, gib=float("inf"))).report(mfu=1)

        def two_steps() -> None:
            """The optimizers have their state only in the second step."""
            run.call("setup")
            train_step(run)
            train_step(run)

        true_gib = peak_bytes(two_steps, device) / GIB
    report = {
        "planned_gib": plan["peak_gib"],
        "true_gib": true_gib,
        "plan_error": abs(plan["peak_gib"] / true_gib - 1),
        "hardware": hardware(device),
    }
    if device.type == "cuda":
        report["planned_with_overheads_gib"] = plan["needed_gib"]
        report["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
    print(json.dumps(report))


if __name__ == "__main__":
    main()
