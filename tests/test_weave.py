"""The weave world, its judge and its teacher."""

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool3d, pad

import fvtrain
from fvtrain_plugins.nano import swerve, weave, weave_judge, world
from fvtrain_plugins.nano.plugin import Nano, read_prompt
from fvtrain_plugins.nano.still_texture import NanoStillTexture
from helpers import build

SCENES = world.SCENES * 20
WEAVE = ["plugins.nano.world=weave", "plugins.wan.model=fvtrain_plugins:nano/weave_weights"]


def score(videos, scenes=SCENES):
    return weave_judge.summarise(weave_judge.measure(videos, scenes), scenes)


def parts(seed=0, scenes=SCENES, frames=6):
    """Swerve's videos, and the strengths of the texture."""
    generator = torch.Generator().manual_seed(seed)
    chance = torch.rand(len(scenes), 2 + frames, generator=generator)
    normal = torch.randn(len(scenes), 1 + frames, weave.PLACES, generator=generator)
    return swerve.film(scenes, chance[:, :2], chance[:, 2:], frames), weave.strengths_from(normal)


def film(shapes, strengths, scenes=SCENES):
    return world.decode(world.encode(shapes + weave.background(scenes, strengths)))


@pytest.fixture(scope="module")
def real():
    return score(film(*parts()))


@pytest.mark.parametrize(("frames", "count"), [(6, 480), (3, 480), (30, 96)])
def test_real_videos_of_any_length_have_all_the_texture_and_no_distance(frames, count):
    scenes = SCENES[:count]
    scores = score(film(*parts(1, scenes, frames), scenes), scenes)
    assert scores["distance"] < 0.0025 and (scores["pass"], scores["moves"]) == (1, 1)
    for name in ("texture", "texture_still", "texture_fresh"):
        assert scores[name] == pytest.approx(1, abs=0.06)


def blurred(shapes):
    return avg_pool3d(pad(shapes, (1, 1, 1, 1, 0, 0), "circular"), (1, 3, 3), 1)


def noisy(shapes):
    return shapes + 0.2 * torch.randn(shapes.shape, generator=torch.Generator().manual_seed(0))


SPOILT = {
    "erased": lambda shapes, texture: (shapes, 0 * texture),
    "doubled": lambda shapes, texture: (shapes, 2 * texture),
    "frozen": lambda shapes, texture: (shapes, texture[:, :1].expand_as(texture)),
    "new in each frame": lambda shapes, texture: (
        shapes,
        texture.transpose(0, 1).reshape_as(texture),
    ),
    "alike in all videos": lambda shapes, texture: (shapes, texture[:1].expand_as(texture)),
    "alike in all places": lambda shapes, texture: (shapes, texture[..., :1].expand_as(texture)),
    "noise in its place": lambda shapes, texture: (noisy(shapes), 0 * texture),
    "blurred shapes": lambda shapes, texture: (blurred(shapes), texture),
}


@pytest.mark.parametrize("spoil", SPOILT)
def test_spoilt_videos_are_clearly_further(real, spoil):
    scores = score(film(*SPOILT[spoil](*parts())))
    assert scores["distance_low"] > 4 * real["distance_high"]


def test_a_still_shape_has_no_right_move():
    shapes, texture = parts()
    assert score(film(shapes[:, :, :1].expand_as(shapes), texture))["moves"] == 0


@pytest.mark.parametrize(("still", "fresh"), [(1, 0), (0, 1), (0.25, 0.25), (0.5, 1.5)])
def test_the_scores_are_the_laws_of_a_texture_with_other_variances(real, still, fresh):
    normal = torch.randn(len(SCENES), 7, weave.PLACES, generator=torch.Generator().manual_seed(2))
    texture = (still / 2) ** 0.5 * normal[:, :1] + (fresh / 2) ** 0.5 * normal[:, 1:]
    scores = score(film(parts()[0], texture))
    # Both covariances have the same axes: the mean of the six frames, and five differences.
    deviations = np.sqrt([3 * still + fresh / 2, *[fresh / 2] * 5])
    frechet = np.mean((deviations - np.sqrt([3.5, *[0.5] * 5])) ** 2)
    assert scores["distance"] - scores["error"] == pytest.approx(0.05 * frechet, abs=0.0006)
    assert scores["error"] == pytest.approx(real["error"], abs=0.0002)
    found = [scores[name] for name in ("texture", "texture_still", "texture_fresh")]
    assert found == pytest.approx([(still + fresh) / 2, still, fresh], abs=0.04)


def test_one_pattern_in_every_video_is_no_texture():
    shapes, texture = parts()
    assert score(film(shapes, texture[:1].expand_as(texture)))["texture"] < 1e-6


def test_the_interval_of_the_texture_covers_the_truth():
    scenes, covered = SCENES[:240], 0
    rows = weave_judge.measure(film(*parts(0, scenes), scenes), scenes)
    for seed in range(40):
        normal = torch.randn(240, 7, weave.PLACES, generator=torch.Generator().manual_seed(seed))
        rows[:, weave_judge.STRENGTHS :] = weave.strengths_from(normal).flatten(1)
        scores = weave_judge.summarise(rows, scenes)
        covered += scores["texture_low"] < 1 < scores["texture_high"]
        assert scores["texture_high"] - scores["texture_low"] < 0.12
    assert covered >= 35


def test_the_dataset_follows_the_law():
    sizes = ("run.global_batch=240", "plugins.nano_videos.caption_dropout=0")
    data = build("finetune", *WEAVE, *sizes).batches(1)[0][0].data
    scenes = [read_prompt(prompt)[0] for prompt in data["prompts"]]
    scores = score(world.decode(data["latents"]), scenes)
    assert scores["distance"] < 0.003 and scores["moves"] == 1


@pytest.mark.slow
def test_the_teacher_has_both_parts_of_the_texture():
    options = Nano(Nano.Options(world="weave")).teacher_options
    sampling = [f"plugins.sampler.{key}={options[f'teacher_{key}']}" for key in ("steps", "shift")]
    teacher = fvtrain.load("finetune", overrides=[*WEAVE, *sampling])
    videos = teacher.generate([scene.caption for scene in SCENES[:96]])
    scores = score(videos.transpose(1, 2), SCENES[:96])
    assert 0.8 < scores["texture_still"] < 1.2 and 0.8 < scores["texture_fresh"] < 1.2
    assert scores["distance"] < 0.02 and scores["moves"] > 0.75


def test_the_still_texture_loss_is_least_at_the_velocity_that_regression_finds():
    """The exact velocity is linear in the noisy stripes, so least squares is an oracle for it."""
    sizes = ("run.global_batch=2400", "plugins.nano_videos.caption_dropout=0")
    batch = build("finetune", *WEAVE, *sizes).batches(1)[0][0]
    clean, scenes = batch.data["latents"], [read_prompt(text)[0] for text in batch.data["prompts"]]
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    noisy, grey = 0.6 * clean + 0.4 * noise, world.encode(torch.zeros(1, 3, 6, 16, 16))

    def still_part(latents):
        faint = world.decode(grey + 0.01 * latents)  # so that no pixel is clipped
        return weave.strengths_in(faint, scenes).mean(1)

    seen, wanted = still_part(noisy), still_part(noise - clean)
    slope = ((seen * wanted).sum() / seen.square().sum()).item()
    plugin, batch.sample = NanoStillTexture(), None

    def loss(gain):
        plugin._record(None, (noisy, torch.full((len(clean),), 400.0)), gain * noisy)
        return plugin.student_loss(batch)["still_texture_loss"]

    assert loss(slope) < 0.05 * min(loss(slope - 0.1), loss(slope + 0.1))
