"""The swerve world, its judge and its teacher."""

import pytest
import torch

from fvtrain import UsageError
from fvtrain_plugins.api import Condition, condition_of, sampler_of
from fvtrain_plugins.nano import swerve, swerve_judge, world
from fvtrain_plugins.nano.plugin import read_prompt
from fvtrain_plugins.sampling.request import Request
from helpers import build

SCENES = world.SCENES * 20
SWERVE = ["plugins.nano.world=swerve", "plugins.wan.model=fvtrain_plugins:nano/swerve_weights"]


def score(videos, scenes):
    return swerve_judge.summarise(swerve_judge.measure(videos, scenes), scenes)


def uniform(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def film(scenes=SCENES, frames=6, starts=None, coins=None):
    starts = uniform(0, len(scenes), 2) if starts is None else starts
    coins = uniform(1, len(scenes), swerve.chunks_in(frames)) if coins is None else coins
    return world.decode(world.encode(swerve.film(scenes, starts, coins, frames)))


@pytest.fixture(scope="module")
def real():
    return film()


def test_a_shape_moves_two_pixels_each_way_round_the_torus():
    right, coins = [world.Scene(0, 1, 1)], torch.tensor([[0.9, 0.1, 0.9]])
    video = swerve.film(right, torch.tensor([[0.9, 0.8]]), coins, 6)[0]
    for frame, down in enumerate([2, -2, -2, 2, 2]):
        moved = video[:, frame].roll((down, 2), (1, 2))
        assert torch.allclose(video[:, frame + 1], moved, atol=1e-5)


@pytest.mark.parametrize(("frames", "count"), [(6, 480), (7, 240), (40, 96)])
def test_real_videos_of_any_length_pass(frames, count):
    scores = score(film(SCENES[:count], frames), SCENES[:count])
    assert (scores["pass"], scores["moves"]) == (1, 1)
    assert scores["error"] < 0.002
    assert scores["turns"] == pytest.approx(0.5, abs=0.04)
    assert scores["diversity"] == pytest.approx(1, abs=0.04 * 480 / count)


def straight(videos):
    """Each first frame, moved in the caption's direction alone."""
    steps = (2 * world.HEADINGS[[scene.direction for scene in SCENES]]).long()
    return torch.stack(
        [
            torch.stack(
                [video[:, 0].roll((frame * step).tolist(), (1, 2)) for frame in range(6)], 1
            )
            for video, step in zip(videos, steps, strict=False)
        ]
    )


SPOILT = {
    "static": lambda videos: videos[:, :, :1].expand_as(videos),
    "wrong colour": lambda videos: videos.roll(1, 1),
    "noise": lambda videos: uniform(2, *videos.shape) * 2 - 1,
    "backwards": lambda videos: videos.flip(2),
    "no swerve": straight,
    "wrong shape": lambda videos: videos.unflatten(0, (-1, 2, 4)).flip(1).flatten(0, 2),
    "two blobs": lambda videos: torch.maximum(videos, videos.roll((8, 8), (3, 4))),
    "black": lambda videos: torch.full_like(videos, -1),
}


@pytest.mark.parametrize("spoil", SPOILT)
def test_spoilt_videos_fail(real, spoil):
    scores = score(SPOILT[spoil](real[:48]), SCENES[:48])
    assert scores["pass"] == 0
    if spoil in ("static", "backwards", "no swerve"):
        assert scores["moves"] == 0 and scores["error"] < 0.01


def test_error_sees_the_mean_of_both_sides():
    one, other = (film(SCENES[:48], coins=torch.full((48, 3), coin)) for coin in (0.0, 0.9))
    assert score((one + other) / 2, SCENES[:48])["error"] > 0.1


@pytest.mark.parametrize(("coins", "turns"), [([0, 0, 0], 0), ([0, 1, 1], 0.5), ([1, 0, 1], 1)])
def test_turns_count_the_changes_of_side(coins, turns):
    videos = film(SCENES[:48], coins=0.9 * torch.tensor([coins] * 48))
    assert score(videos, SCENES[:48])["turns"] == turns


def test_diversity_sees_one_place_and_a_few_far_apart():
    def diversity(starts):
        return score(film(SCENES[:240], starts=starts), SCENES[:240])["diversity"]

    assert diversity(torch.full((240, 2), 0.3)) == pytest.approx(0.313, abs=0.002)
    assert diversity((uniform(3, 240, 2) * 2).floor() / 2) < 0.7


def test_the_dataset_has_videos_of_any_length_only_in_this_world():
    data = build(
        "finetune", *SWERVE, "plugins.wan.frames=31", "plugins.nano_videos.caption_dropout=0"
    )
    data = data.batches(1)[0][0].data
    scenes = [read_prompt(prompt)[0] for prompt in data["prompts"]]
    assert data["latents"].shape[2] == 31
    assert score(world.decode(data["latents"]), scenes)["moves"] == 1
    with pytest.raises(UsageError, match="only 6 frames"):
        build("finetune", "plugins.wan.frames=8")


def test_a_share_of_the_updates_is_given_its_first_frame():
    run = build("finetune", *SWERVE, "plugins.nano_videos.first_frame=0.5")
    batches = [run.batches(step)[0][0] for step in range(1, 41)]
    given = [batch for batch in batches if condition_of(batch).given is not None]
    assert 12 < len(given) < 28
    assert torch.equal(condition_of(given[0]).given, given[0].data["latents"][:, :, :1])


def test_the_teacher_goes_on_from_a_first_frame_whatever_colour_the_caption_names(real):
    run, scenes = build("finetune", *SWERVE), SCENES[:48]
    request = Request.of(run, [scene._replace(colour=0, shape=0).caption for scene in scenes], 0)
    condition = Condition(request.text, given=world.encode(real[:48, :, :1]))
    with torch.no_grad():
        latents = sampler_of(run).sampler.generate(condition, request.noise, "F" * 16)
    scores = score(world.decode(latents), scenes)
    first_move = swerve_judge.measure(world.decode(latents)[:, :, :3], scenes)[:, 2]
    assert scores["error"] < 0.015 and scores["pass"] > 0.7 and first_move.mean() > 0.7


def test_a_start_from_the_other_world_is_refused(cli, released):
    stage = ["check", "dmd_lora", "--set", "plugins.wan.model=released:model", "--from", "lora"]
    cli(*stage)
    stage += ["--set", "plugins.nano.world=swerve"]
    assert "learned the glide world" in cli(*stage, status=2).err
    cli(*stage, "--set", "plugins.nano.allow_other_world=true")
