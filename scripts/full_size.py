"""The main job's two recipes for one GPU, at 81 frames of 480×832, with random weights.

Each trains for two steps of two samples, and the second step is reported. The joint stage always
exits after FPPP, where it needs the most memory. Then a video is sampled with each usual schedule,
and decoded.
"""

import json
import subprocess
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fvtrain import Batch, Location, Run, load_recipe
from fvtrain.randomness import Random
from fvtrain_plugins.api import condition_of, family_of, sampler_of, shape_of
from fvtrain_plugins.performance.timing import median_seconds
from random_pipeline import BLOCKS, write_pipeline

STAGE1, JOINT = "wan/predictor_v4_stage1_1gpu", "wan/predictor_v4_joint_1gpu"
REPORTED = ("step_time_s", "perf/estimated_mfu", "peak_memory_gib", "peak_reserved_gib")


def last_step(recipe: str, folder: Path, settings: list[str], *flags: str) -> dict[str, float]:
    overrides = [f"--set={setting}" for setting in settings]
    command = [sys.executable, "-m", "fvtrain", recipe, *overrides, *flags, "--output", str(folder)]
    subprocess.run(command, check=True)
    logged = json.loads((folder / "train_log.jsonl").read_text().splitlines()[-1])
    return {name: logged.get(name) for name in REPORTED}


@torch.no_grad()
def sampling_seconds(settings: list[str]) -> dict[str, float]:
    run = Run(load_recipe(STAGE1, settings))
    run.call("setup")
    sampler, batch = sampler_of(run).sampler, Batch(run, 1, 0, range(1))
    noise = Random("noise").normal((1, *shape_of(batch)), run.device)
    generate = partial(sampler.generate, condition_of(batch), lambda _: noise)
    work = {schedule: partial(generate, schedule) for schedule in sampler.usual_schedules}
    work["decoding"] = partial(family_of(run).codec.decode, noise)
    return median_seconds(work, run.device, rounds=1)


def measure(folder: Path, blocks: int, changes: list[str]) -> dict[str, dict[str, float]]:
    model = folder / "model"
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        write_pipeline(model, blocks)
    torch.cuda.empty_cache()
    settings = [
        "run={steps = 2, global_batch = 2, log_every = 1}",
        f"plugins.wan={{model = '{model}', allow_bidirectional_start = true}}",
        "plugins.wan.roles.student.weights=false",
        f"plugins.prompts.path={Location('fvtrain_plugins:nano/captions.txt').path}",
        f"plugins.predictor_v4.source_blocks=[{blocks - 2}, {blocks - 1}]",
        *changes,
    ]
    joint_settings = [
        "checkpoint.enabled=false",
        f"plugins.wan.roles.teacher.model={model}",
        "plugins.rollout.exit_step=3",
        "plugins.ema.start=0",
        "plugins={validation.enabled = false, collapse_watch.enabled = false}",
    ]
    stage1 = folder / "stage1"
    return {
        "stage1": last_step(STAGE1, stage1, settings),
        "joint": last_step(
            JOINT, folder / "joint", settings + joint_settings, "--from", str(stage1)
        ),
        "seconds_per_video": sampling_seconds(settings),
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=BLOCKS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        print(json.dumps(measure(Path(folder), options.blocks, options.set)))


if __name__ == "__main__":
    main()
