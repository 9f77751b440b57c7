"""A step of the main job against the release's, and beside programs that keep every core busy.

Both run as the command, each with its own choice of threads, and take turns step by step. The
release runs its own recipe, and today's is given the same models, losses and exits.
"""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fvtrain import Run, hookimpl

CHECKOUT, RELEASE = Path(__file__).resolve().parents[1], "3b9eb7a"
MARK, WARM_UP = "seconds:", 2
AS_RELEASED = (
    "plugins.predictor_v4.init=fvtrain_plugins:nano/weights/predictor.safetensors",
    "plugins.wan.roles.student.weights=fvtrain_plugins:nano/weights/self_forcing_dmd.pt",
    "plugins.rollout={exit_weights=[1, 1, 1, 13], other_exits.FFFF=0}",
    "plugins.dmd={guidance=1.2, batch_guidance=true}",
)


class Turns:
    """Takes a step for each line that it reads, and says how long that took."""

    kind = "observer"

    @hookimpl
    def on_start(self) -> None:
        self._wait()

    @hookimpl(trylast=True)
    def after_step(self, run: Run) -> None:
        print(MARK, run.metrics["step_time_s"], flush=True)
        self._wait()

    def _wait(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)


class Job:
    def __init__(self, output: Path, *overrides: str, **environment: str) -> None:
        settings = [f"plugins.turns.plugin_file={__file__}:Turns", "checkpoint.enabled=false"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "fvtrain", "predictor_v4_joint", f"--output={output}"]
            + [f"--set={setting}" for setting in (*settings, *overrides)],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def step(self) -> float:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(MARK):
                return float(line.removeprefix(MARK))
        raise SystemExit("a job has ended early")


def install(commit: str, folder: Path) -> Path:
    """Install that commit with its entry points, which name its modules and not today's."""
    source = f"git+{CHECKOUT.as_uri()}@{commit}"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", folder, source], check=True
    )
    return folder


@contextmanager
def busy_cores() -> Iterator[None]:
    with ExitStack() as programs:
        for _ in range(os.cpu_count() or 1):
            program = programs.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            programs.callback(program.kill)
        yield


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--steps", type=int, default=40, choices=range(1, 65), metavar="N")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        earlier = install(options.against, Path(scratch, "site"))
        old = Job(Path(scratch, "old"), PYTHONPATH=str(earlier))
        new = Job(Path(scratch, "new"), *(AS_RELEASED if options.against == RELEASE else ()))
        with old.process, new.process:
            turns = [(old.step(), new.step()) for _ in range(WARM_UP + options.steps)][WARM_UP:]
            with busy_cores():
                busy = [new.step() for _ in range(options.steps // 2 + 1)]
    before, now = (sum(times) / len(times) for times in zip(*turns, strict=True))
    ratios = sorted(ours / theirs for theirs, ours in turns)
    report = {
        "seconds": {options.against: before, "now": now, "now, busy": sum(busy) / len(busy)},
        "ratio": now / before,
        "middle_half": [ratios[len(ratios) // 4], ratios[3 * len(ratios) // 4]],
        "busy_over_quiet": sum(busy) / len(busy) / now,
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
