"""What the real DINOv2 and SigLIP can tell apart. `make hub` runs this, and prints the scores."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import avg_pool3d

import fvtrain
from fvtrain_plugins.evaluation import feature_scores
from fvtrain_plugins.evaluation.estimates import Bootstrap, flattened
from fvtrain_plugins.evaluation.measuring import Measured, Measurer
from fvtrain_plugins.evaluation.scores import score_table
from fvtrain_plugins.nano import swerve, world
from helpers import MAIN, REFINER, flags

pytestmark = pytest.mark.hub

# Nano's frames have 16 pixels a side, so a larger size would only cost more.
SMALL = ["plugins.scores.dino_size=56", "plugins.scores.cache=cache"]


def film(scenes, seed):
    chance = torch.rand(len(scenes), 5, generator=torch.Generator().manual_seed(seed))
    return swerve.film(scenes, chance[:, :2], chance[:, 2:], 6)


def measurer_of(*overrides) -> Measurer:
    run = fvtrain.Run(fvtrain.load_recipe(MAIN, [*SMALL, *overrides]))
    return run.services["scores"].measurer


def measured(measurer, videos, prompts):
    actual = Measured()
    actual.add(measurer.measure(videos), [number % prompts for number in range(len(videos))])
    return actual


def test_the_scores_tell_each_fault_from_other_seeds():
    measurer, scenes = measurer_of("plugins.scores.siglip=false"), world.SCENES * 3
    other = film(scenes, 1)
    sets = {
        "other seeds": other,
        "frozen": other[:, :, :1].expand_as(other),
        "blurred": avg_pool3d(other, (1, 3, 3), 1, (0, 1, 1), count_include_pad=False),
        "one repeated": other[:1].expand_as(other),
        "wrong prompts": film([scene._replace(shape=0) for scene in scenes], 1),
    }
    bootstrap, reference = Bootstrap(24), measured(measurer, film(scenes, 0), 24)
    rows = {}
    for name, videos in sets.items():
        own = measured(measurer, videos, 24)
        rows[name] = flattened(
            feature_scores.against_reference(bootstrap, own, reference)
            | feature_scores.reference_free_scores(bootstrap, own, None)
        )
    print(score_table(rows))
    floor = rows["other seeds"]
    assert floor["kernel_distance_low"] < 0 < floor["kernel_distance_high"]
    for name in ("blurred", "one repeated", "wrong prompts"):
        assert rows[name]["kernel_distance_low"] > floor["kernel_distance_high"], name
    assert (
        rows["frozen"]["kernel_distance_of_changes_low"] > floor["kernel_distance_of_changes_high"]
    )
    assert rows["frozen"]["motion_high"] < floor["motion_low"] / 100
    assert rows["one repeated"]["diversity_high"] < floor["diversity_low"] / 100


def test_the_prompt_match_sees_videos_under_the_wrong_prompts():
    measurer = measurer_of("plugins.scores.frames=2")
    scenes = [world.Scene(colour, shape, 0) for colour in range(3) for shape in range(2)]
    videos, texts = measured(measurer, film(scenes * 2, 0), 6), [scene.caption for scene in scenes]
    right, wrong = (
        feature_scores.reference_free_scores(Bootstrap(6), videos, measurer.of_prompts(prompts))
        for prompts in (texts, texts[2:] + texts[:2])
    )
    print(score_table({"right": flattened(right), "wrong": flattened(wrong)}))
    assert right["prompt_match"].low > wrong["prompt_match"].high
    assert right["prompt_first"].value > wrong["prompt_first"].value


def test_it_ranks_schedules_as_swerves_judge_does(cli):
    Path("prompts.txt").write_text("\n".join(scene.caption for scene in world.SCENES))
    schedules = ["FFFF", "FF", "F"]
    options = [
        "eval",
        MAIN,
        *flags(REFINER),
        *(f"--schedule={item}" for item in schedules),
        "--samples=192",
        "--json",
    ]
    judged = json.loads(cli(*options).out)
    own = flags([*SMALL, "plugins.scores.siglip=false"])
    scored = json.loads(cli(*options, "--prompts", "prompts.txt", *own).out)
    print(score_table(judged), score_table(scored), sep="\n")
    assert sorted(schedules, key=lambda item: judged[item]["error"]) == schedules
    assert sorted(schedules, key=lambda item: scored[item]["kernel_distance"]) == schedules
