"""Writes docs/plans.md: `fvtrain plan` for each real-size recipe, on the GPUs that it names.

`make plans` runs it for the recipes that have changed, and then checks every row's memory.
"""

import hashlib
import json
import re
from argparse import ArgumentParser
from pathlib import Path

from fvtrain import load_recipe
from fvtrain.config.recipe import shipped_recipes
from fvtrain_plugins.commands.recipes import heading
from fvtrain_plugins.performance.devices import DEVICES
from fvtrain_plugins.planning.plan import Planner

PAGE = Path(__file__).parents[1] / "docs" / "plans.md"
INTRODUCTION = """# Plans of the real-size recipes

`make plans` writes this page with [`fvtrain plan`](performance.md#plan), on fake tensors. Only the
two `_1gpu` recipes have been [measured](performance.md#on-an-h100). Memory is in GiB for each GPU:
the peak of its tensors, that with overheads, and what it needs of the host's. GPU-hours are for
the whole run, at 40% MFU.

| Recipe | GPUs | Peak | Needed | Host | TFLOP per step and sample | GPU-hours |
|---|---|---|---|---|---|---|
"""
REAL_SIZE = [name for name in shipped_recipes() if name.startswith("wan/")]


def planner_of(name: str) -> Planner:
    gpus, kind = named_gpus(name)
    return Planner(load_recipe(name), gpus, DEVICES[kind])


def named_gpus(name: str) -> tuple[int, str]:
    gpus, kind = re.findall(r"For (\d+) (\w+?)s?\.", heading(shipped_recipes()[name]))[0]
    return int(gpus), kind


def digest_of(name: str) -> str:
    content = json.dumps([load_recipe(name).values, named_gpus(name)], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def rows_on_page() -> dict[str, str]:
    rows = re.finditer(r"^\| `(\S+)`.*", PAGE.read_text() if PAGE.exists() else "", re.MULTILINE)
    return {row[1]: row[0] for row in rows}


def planned_row(name: str) -> str:
    plan, (gpus, kind) = planner_of(name).report(mfu=0.4), named_gpus(name)
    cells = [
        f"`{name}` <!-- {digest_of(name)} -->",
        f"{gpus} × {kind}",
        *(f"{plan[key]:.1f}" for key in ("peak_gib", "needed_gib")),
        *(f"{plan[key]:,.0f}" for key in ("host_gib", "tflop_per_step_per_sample", "gpu_hours")),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--changed", action="store_true", help="plan only recipes that changed")
    kept = rows_on_page() if parser.parse_args().changed else {}
    rows = []
    for name in REAL_SIZE:
        rows.append(kept[name] if digest_of(name) in kept.get(name, "") else planned_row(name))
        print(rows[-1], flush=True)
    PAGE.write_text(INTRODUCTION + "\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
