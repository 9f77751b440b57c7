"""The time, peak memory and page size of `fvtrain report`, for a sweep and for ten times its runs.

The runs are made up: each has a long log, and validation videos of a real one's size.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

VALIDATIONS, PROMPTS, SCHEDULES = 20, 8, ("FFFF", "FPPP")
SEEDS = 3  # of each setting


def make_run(folder: Path, number: int, video: Path, options: Namespace) -> None:
    """Each run has come to another step, as in a sweep that is still training."""
    draws, steps = random.Random(number), options.steps - number
    folder.mkdir()
    recipe = {"run": {"steps": options.steps, "seed": number % SEEDS}, "lr": number // SEEDS}
    (folder / "train_config.json").write_text(json.dumps({"recipe": recipe}))
    names = ["dmd_loss", *(f"perf/{metric}" for metric in range(1, options.metrics))]
    with (folder / "train_log.jsonl").open("w") as log:
        for step in range(1, steps + 1):
            entry = {"student_step": step} | {name: draws.random() for name in names}
            print(json.dumps(entry), file=log)
    scores = {schedule: {"error": draws.random(), "tflop": 1.0} for schedule in SCHEDULES}
    (folder / "eval").mkdir()
    (folder / "eval/eval_000.json").write_text(json.dumps({"step": 1, "scores": scores}))
    video = shutil.copyfile(video, folder / video.name)  # a file can have only so many links
    index = [
        {"name": f"{schedule}_prompt{prompt}_seed0", "caption": f"prompt {prompt}"}
        for schedule, prompt in product(SCHEDULES, range(PROMPTS))
    ]
    for step in {*range(0, steps, options.steps // VALIDATIONS), steps}:
        samples = folder / "samples" / f"step_{step:05d}"
        samples.mkdir(parents=True)
        (samples / "videos.json").write_text(json.dumps(index))
        for listed in index:
            (samples / f"{listed['name']}.mp4").hardlink_to(video)


def measure(runs: list[Path], page: Path) -> tuple[float, float, float]:
    """CPU seconds, which a busy machine hardly changes, and the peak's and the page's MB."""
    command = [sys.executable, "-m", "fvtrain", "report", *map(str, runs), f"--output={page}"]
    command += [f"--csv={page.with_suffix('.csv')}", f"--latex={page.with_suffix('.tex')}"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("report has failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, page.stat().st_size / 1e6


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of the smaller sweep")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--metrics", type=int, default=50)
    parser.add_argument("--video-bytes", type=int, default=300_000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        video, page = Path(scratch, "video.mp4"), Path(scratch, "report.html")
        video.write_bytes(os.urandom(options.video_bytes))
        runs = [Path(scratch, f"run_{number}") for number in range(10 * options.runs)]
        for number, folder in enumerate(runs):
            make_run(folder, number, video, options)
        few, many = measure(runs[: options.runs], page), measure(runs, page)
    print(f"{'':16}{options.runs:>5} runs{len(runs):>5} runs{'ratio':>8}")
    for name, small, large in zip(
        ("CPU seconds", "peak memory, MB", "page, MB"), few, many, strict=True
    ):
        print(f"{name:16}{small:10.1f}{large:10.1f}{large / small:8.2f}")


if __name__ == "__main__":
    main()
