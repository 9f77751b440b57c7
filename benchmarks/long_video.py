"""The peak memory and the speed of `fvtrain sample --frames`, for short videos and long ones.

Arguments go to `sample`. With none, it samples the main job's start.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from eval_memory import peak_of

LENGTHS = (60, 600, 6000)


def main() -> None:
    arguments = sys.argv[1:] or ["predictor_v4_joint", "--prompt=a red disc moving left"]
    results = {}
    for frames in LENGTHS:
        with TemporaryDirectory() as folder:
            peak = peak_of(["sample", *arguments, f"--frames={frames}", f"--output={folder}"])
            entry = json.loads(Path(folder, "prompts.jsonl").read_text().splitlines()[0])
        results[frames] = peak, entry["frames_per_second"], entry["seconds_to_first_frame"]
    least_memory, first_speed, _ = results[LENGTHS[0]]
    for frames, (peak, speed, wait) in results.items():
        print(
            f"{frames} frames: {peak / least_memory:.3f} of the memory, and for each frame "
            f"{first_speed / speed:.2f} of the time; {speed:.0f} a second, first in {wait:.3f} s"
        )


if __name__ == "__main__":
    main()
