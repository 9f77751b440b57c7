"""Time and peak memory of `check` and of a run's first step, as a prompt file grows tenfold.

Each prompt has its own 1080×1080 PNG, as a hard link. Ten prompts give the fixed cost.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

LINKS_PER_FILE = 10_000  # file systems limit them
OBSERVERS_OFF = ["--set=plugins.before_after.enabled=false", "--set=checkpoint.enabled=false"]


def make_input(folder: Path, counts: list[int]) -> list[Path]:
    """A prompt file for each count."""
    picture, rows = Image.effect_noise((1080, 1080), 4).convert("RGB"), []
    for number in range(max(counts)):
        shelf, place = divmod(number, LINKS_PER_FILE)
        path = folder / str(shelf) / f"{place}.png"
        if place:
            path.hardlink_to(path.with_name("0.png"))
        else:
            path.parent.mkdir()
            picture.save(path, compress_level=1)
        rows.append(f"{shelf}/{path.name},a shape moving left\n")
    files = [folder / f"{count}.csv" for count in counts]
    for file, count in zip(files, counts, strict=True):
        file.write_text("".join(["image,prompt\n", *rows[:count]]))
    return files


def cost_of(arguments: list[str]) -> tuple[float, int]:
    """An fvtrain command's CPU seconds, and its peak memory in the unit of `ru_maxrss`."""
    command = [sys.executable, "-m", "fvtrain", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} has failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=25_000)
    usual = parser.parse_args().prompts
    counts = [10, usual, 10 * usual]
    with TemporaryDirectory() as scratch:
        files = make_input(Path(scratch), counts)
        for name in ("check", "start"):
            costs = []
            for count, file in zip(counts, files, strict=True):
                recipe = ["i2v_dmd", f"--set=plugins.prompts.path={file}", *OBSERVERS_OFF]
                one_step = [*recipe, "--set=run.steps=1", f"--output={scratch}/run_{count}"]
                costs.append(cost_of(["check", *recipe] if name == "check" else one_step))
            for what, values in zip(("time", "memory"), zip(*costs, strict=True), strict=True):
                fixed, few, many = values
                print(
                    f"{name}, {what}: {fixed:,.1f}, {few:,.1f} and {many:,.1f} for {counts}. Ten "
                    f"times the prompts take {many / few:.2f}×",
                    flush=True,
                )


if __name__ == "__main__":
    main()
