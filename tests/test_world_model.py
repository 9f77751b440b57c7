"""Nano's steer world: its judge, and the shipped student."""

import json

import pytest
import torch

from fvtrain_plugins.nano import steer, steer_judge, world
from helpers import flags

SCENES = steer.SCENES * 40
KEYS = torch.stack([steer_judge.controls(number, 6)["actions"] for number in range(len(SCENES))])


def scores(videos):
    videos = world.decode(world.encode(videos))
    return steer_judge.summarise(steer_judge.measure(videos, SCENES, KEYS), SCENES)


def filmed(keys):
    return steer.film(SCENES, torch.rand(len(SCENES), 2, generator=torch.manual_seed(0)), keys)


def test_a_key_moves_the_shape_two_pixels_in_the_next_frame():
    keys = torch.tensor([[[0.0, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]]])
    frames = steer.film(SCENES[:1], torch.full((1, 2), 0.5), keys)[0, 0]
    assert [divmod(int(frame.argmax()), 16) for frame in frames] == [
        (8, 8),
        (8, 10),
        (6, 10),
        (6, 10),
    ]


def test_real_videos_obey():
    real = scores(filmed(KEYS))
    assert real["obeys"] == real["pass"] == 1 and real["diversity"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "videos",
    [
        lambda: filmed(KEYS.roll(1, 0)),  # another video's keys
        lambda: filmed(0 * KEYS),
        lambda: filmed(torch.tensor([1.0, 0, 0, 0]).expand_as(KEYS)),
        lambda: torch.full((len(SCENES), 3, 6, 16, 16), -1.0),
    ],
)
def test_whatever_ignores_the_keys_is_at_chance(videos):
    assert scores(videos())["obeys"] == pytest.approx(1 / 9, abs=0.035)


def test_answering_a_frame_late_or_at_half_the_speed_is_far_from_obeying():
    assert scores(filmed(KEYS.roll(1, 1)))["obeys"] < 0.55
    assert scores(filmed(KEYS / 2))["obeys"] < 0.15


@pytest.mark.slow
def test_the_shipped_student_obeys_to_the_end_of_a_long_video(cli):
    arguments = ["--schedule", "FFFF", "--samples", 48, "--frames", 41, "--json"]
    start, end, _ = json.loads(cli("eval", "world_model", *arguments).out).values()
    assert min(start["obeys"], end["obeys"], start["pass"], end["pass"]) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("takes_actions", ["true", "false"])
def test_a_model_that_has_not_learned_them_is_judged_by_the_same_keys(cli, takes_actions):
    model = ["steer/teacher", *flags([f"plugins.actions.enabled={takes_actions}"])]
    rows = json.loads(cli("eval", *model, "--samples", 48, "--schedule", "FFFF", "--json").out)
    assert rows["FFFF"]["obeys"] < 0.2
