"""How long a periodic save holds training up on two ranks, beside an earlier commit.

Both sides save in the background, and run this file's plugin on the same model. The hold-up is
the time from a step's end to the next one's start. It needs a git checkout.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import tomllib
from argparse import ArgumentParser
from configparser import ConfigParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fvtrain import Batch, Blueprint, Run, hookimpl

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE = "3b9eb7a"
WIDTH, LAYERS, SAVES, EVERY = 1536, 32, 3, 4
# A GPU's step leaves the host idle. So does this one, for long enough that each save ends in time.
STEP_SECONDS = 0.7
RECIPE = f"""
run = {{steps = {SAVES * EVERY + 1}, global_batch = 2, device = "cpu"}}
checkpoint = {{every = {EVERY}, background = true, keep = 1}}
plugins.stack.plugin_file = "{Path(__file__).resolve()}:Stack"
plugins.ema = {{}}
"""


class Stack:
    """Trains a stack of matrices, and records what happens between its steps."""

    def __init__(self) -> None:
        self.gaps: dict[int, float] = {}
        self.steps: dict[int, float] = {}
        self.gathered = 0

    @hookimpl
    def configure(self, run: Run) -> None:
        self.role = run.declare_role("student", trainable=True)

    @hookimpl
    def setup(self, run: Run) -> None:
        blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        run.load_role(self.role, Blueprint(nn.Sequential(*blocks), blocks=blocks))
        gather = DTensor.full_tensor

        def counted(tensor: DTensor, **options: Any) -> Tensor:
            self.gathered += tensor.nbytes
            return gather(tensor, **options)

        DTensor.full_tensor = counted  # type: ignore[method-assign, assignment]

    @hookimpl
    def before_step(self, run: Run) -> None:
        self.began = time.perf_counter()
        if run.step > 1:
            self.gaps[run.step - 1] = self.began - self.ended
        if run.step == 3:
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak of the loading

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        time.sleep(STEP_SECONDS)
        return {"loss": self.role.module(batch.normal("x", (WIDTH,))).square().mean()}

    @hookimpl(trylast=True)
    def after_step(self, run: Run) -> None:
        self.steps[run.step] = time.perf_counter() - self.began
        if run.step == EVERY:
            self.peak_of_training = _peak_bytes()
        if run.step == run.settings.run.steps:  # before the final save, which is not periodic
            self._report(run)
        self.ended = time.perf_counter()

    def _report(self, run: Run) -> None:
        weights = sum(weight.nbytes for weight in self.role.parameters.values())
        usual = statistics.median(self.steps[step] for step in range(2, EVERY + 1))
        later = [self.steps[step] for step in range(EVERY + 1, SAVES * EVERY + 1)]
        figures = {
            "state_gb": 4 * weights / 1e9,  # with two moments and the EMA
            "held_up": [gap for step, gap in self.gaps.items() if step % EVERY == 0],
            "slower_steps": sum(seconds - usual for seconds in later) / (SAVES - 1),
            "gathered_gb": self.gathered / SAVES / 1e9,
            "peak_rise_gb": (_peak_bytes() - self.peak_of_training) / 1e9,
        }
        ranks = run.ranks.gather(figures)
        if run.is_main:
            (run.directory / "figures.json").write_text(json.dumps(ranks))


def _peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def unpack(commit: str, folder: Path) -> None:
    """Extract a commit with its own entry points, as the installed ones name today's modules."""
    git = ["git", "-C", str(CHECKOUT), "archive", commit]
    archive = subprocess.run(git, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    entry_points = ConfigParser()
    entry_points.read_dict(project["entry-points"])
    metadata = folder / "core" / "fvtrain-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: fvtrain\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        entry_points.write(file)


def measure(code: Path, **environment: str) -> list[dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        Path(scratch, "stack.toml").write_text(RECIPE)
        paths = os.pathsep.join(str(code / part) for part in ("core", "plugins"))
        subprocess.run(
            [sys.executable, "-m", "fvtrain", "stack.toml", "--nproc", "2", "--output", "run"],
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | environment,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return list(json.loads(Path(scratch, "run", "figures.json").read_text()))


def summary(runs: list[list[dict[str, Any]]], for_memory: list[dict[str, Any]]) -> dict[str, Any]:
    """Training waits for the slower rank."""
    waits = [max(w) for ranks in runs for w in zip(*(r["held_up"] for r in ranks), strict=True)]
    return {
        "state_gb": runs[0][0]["state_gb"],
        "held_up_s": statistics.mean(waits),
        "held_up_range_s": [min(waits), max(waits)],
        "slower_steps_s": statistics.mean(ranks[0]["slower_steps"] for ranks in runs),
        "gathered_gb": runs[0][0]["gathered_gb"],
        "peak_rise_gb": [rank["peak_rise_gb"] for rank in for_memory],
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    with TemporaryDirectory() as earlier:
        unpack(options.against, Path(earlier))
        sides = {options.against: Path(earlier), "now": CHECKOUT}
        turns = [
            {name: measure(code) for name, code in sides.items()} for _ in range(options.turns)
        ]
        # A turn in which malloc returns freed memory at once, so that peaks are not lost in noise.
        exact = {n: measure(code, MALLOC_MMAP_THRESHOLD_="65536") for n, code in sides.items()}
    report: dict[str, Any] = {n: summary([turn[n] for turn in turns], exact[n]) for n in sides}
    report["ratio"] = report["now"]["held_up_s"] / report[options.against]["held_up_s"]
    print(json.dumps(report | {"torch": torch.__version__}, indent=1))


if __name__ == "__main__":
    main()
