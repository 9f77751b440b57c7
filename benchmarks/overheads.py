"""What surrounds the models in a nano step: the kernel, hooks and monitor, and reading Parquet."""

import json
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from fvtrain import Run, hookimpl, load_recipe, train
from fvtrain_plugins.data import columns

# Regions whose self time is the method's work. All other time counts as overhead.
WORK = (".forward", "backward", ".optimizer", "_loss", "_score", ".make_sample", ".load_data")
AVERAGING = (".after_optimizer",)


class SelfTime:
    """The seconds in which each region is the innermost one, from the second step on."""

    kind = "observer"

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.since = time.perf_counter()

    def record(self, run: Run, name: str) -> None:
        now = time.perf_counter()
        if 1 < run.step < run.settings.run.steps:
            self.seconds[name] += now - self.since
        self.since = now

    @hookimpl
    def on_start(self, run: Run) -> None:
        monitor = run.services["monitor"]
        count = monitor.count

        def counting(*arguments: object) -> None:
            with run.region("perf.count"):
                count(*arguments)

        monitor.count = counting

    @hookimpl
    @contextmanager
    def around_region(self, run: Run) -> Iterator[None]:
        self.record(run, run.regions[-2] if len(run.regions) > 1 else "loop")
        yield
        self.record(run, run.regions[-1])


def self_times(recipe: str, output: Path, *overrides: str) -> dict[str, float]:
    quiet = [f"plugins.{name}.enabled=false" for name in ("before_after", "validation")]
    settings = ["checkpoint.enabled=false", "plugins.self_time={}", *quiet, *overrides]
    loaded = load_recipe(recipe, settings)
    loaded.classes["self_time"] = SelfTime
    seconds: dict[str, float] = train(loaded, output).plugins["self_time"].instance.seconds
    return seconds


def write_dataset(folder: Path, rows: int) -> None:
    folder.mkdir()
    for first in range(0, rows, 2000):
        table = [
            columns.pack("vae_latent", torch.randn(12, 6, 4, 4))
            | columns.pack("text_embedding", torch.randn(2, 16))
            | {"id": str(first + row), "caption": "noise"}
            for row in range(2000)
        ]
        pq.write_table(pa.Table.from_pylist(table), folder / f"{first}.parquet", row_group_size=250)


def main() -> None:
    ArgumentParser(description=__doc__).parse_args()
    stdout, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report = {}
        for rows in (10_000, 100_000):
            write_dataset(folder / str(rows), rows)
            data = ["plugins.nano_videos.enabled=false", f"plugins.parquet.path={folder}/{rows}"]
            settings = [f"--set={override}" for override in (*data, "run.steps=200")]
            # Each size gets a process, and first of all, because a child inherits our own peak.
            command = [sys.executable, "-m", "fvtrain", "finetune", *settings, "--output", "out"]
            subprocess.run(command, cwd=folder / str(rows), stdout=sys.stderr, check=True)
            last = (folder / str(rows) / "out" / "train_log.jsonl").read_text().splitlines()[-1]
            report[f"peak_gib_with_{rows}_rows"] = json.loads(last)["peak_memory_gib"]
        seconds = self_times("predictor_v4_joint", folder / "joint", "run.steps=22")
        outside = sum(s for region, s in seconds.items() if not region.endswith(WORK + AVERAGING))
        report["kernel_hooks_and_monitor_share"] = outside / sum(seconds.values())
        seconds = self_times("finetune", folder / "parquet", *data, "run.steps=200")
        reading = sum(s for region, s in seconds.items() if region.startswith("parquet."))
        report["waiting_for_data_share"] = reading / sum(seconds.values())
    print(json.dumps(report, indent=1), file=stdout)


if __name__ == "__main__":
    main()
