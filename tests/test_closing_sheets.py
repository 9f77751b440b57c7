"""The words, sheet and animation that a run ends with."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from fvtrain_plugins.evaluation.comparison import Comparison, in_words
from fvtrain_plugins.evaluation.sheet import write_animation


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ("F", "1 step (F)"),
        ("FFFF", "4 steps (FFFF)"),
        ("FFPP", "2 steps + 2 by the Predictor (FFPP)"),
        ("F--F", "2 steps, 2 skipped (F--F)"),
        ("F" * 48, "48 steps"),
        ("FFFF/FPPP", "FFFF/FPPP"),
    ],
)
def test_a_schedule_in_words(schedule, words):
    assert in_words(schedule) == words


def test_a_judge_without_a_headline_has_all_its_scores_shown():
    after = {
        "FF": {"blur": 0.5, "blur_low": 0.4, "blur_high": 0.6, "tflop": 8.0, "seconds": 1.0},
        "F": {"blur": 0.75, "blur_low": 0.7, "blur_high": 0.8, "tflop": 2.0, "seconds": 1.0},
    }
    lines = [line.split() for line in Comparison({"after": after}, {}).table().splitlines()]
    assert lines[0] == ["after", "cost", "blur"]
    assert [(line[3], float(line[4])) for line in lines[1:3]] == [("100%", 0.5), ("25%", 0.75)]


def test_the_animation_has_every_pixel_of_every_video_at_its_speed():
    levels = torch.randint(256, (2, 3, 3, 5, 96, 96), generator=torch.Generator().manual_seed(0))
    write_animation(Path("a.png"), dict(zip("ab", levels / 127.5 - 1, strict=True)), fps=8)
    with Image.open("a.png") as animation:
        assert animation.info["duration"] == 125
        frames = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(animation)])
    # Each video has a gap of two pixels to its right and below it.
    cells = frames[:, :, -3 * 98 :].reshape(5, 2, 98, 3, 98, 3)[:, :, :96, :, :96]
    assert np.array_equal(cells.transpose(1, 3, 5, 0, 2, 4), levels)
