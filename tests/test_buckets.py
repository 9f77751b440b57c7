"""Clips of any shape and length, from `preprocess --buckets` to training."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan

import fvtrain
from fvtrain import UsageError, train_step
from fvtrain.data_position import Stretch
from fvtrain_plugins.data.buckets import buckets, nearest
from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.performance.devices import DEVICES
from fvtrain_plugins.planning.plan import Planner
from helpers import assert_close_logs, assert_same_run, build, quick, read_log, train
from made_data import (
    noise_clip,
    noise_image,
    read_rows,
    tensor_in,
    video_rows,
    write_clip,
    write_rows,
)

# The numbers of the samples of each shape.
SHAPES = {(4, 3, 4, 4): range(9), (4, 2, 2, 6): range(9, 14), (4, 1, 6, 2): range(14, 15)}


@pytest.mark.parametrize(
    ("recipe", "multiple", "expected"),
    [
        ((480, 832), 16, {(9, 16): (480, 832), (16, 9): (832, 480), (1, 1): (624, 624)}),
        ((704, 1280), 32, {(9, 16): (704, 1280), (3, 4): (800, 1120), (1, 1): (928, 928)}),
    ],
)
def test_buckets_keep_the_shape_within_the_recipes_area(recipe, multiple, expected):
    sizes = buckets(*recipe, multiple)
    assert {shape: nearest(sizes, Size(*shape)) for shape in expected} == expected
    assert all(side % multiple == 0 for sides in sizes for side in sides)
    assert all(0.95 <= math.prod(sides) / math.prod(recipe) <= 1 for sides in sizes)
    for shown in (Size(1, aspect) for aspect in np.geomspace(1 / 3, 3, 200)):
        assert shown.lost_to(Size(*nearest(sizes, shown))) < 0.06


@pytest.fixture
def clips():
    made = {
        "wide": noise_clip(0, 31, 16, 64),
        "tall": noise_clip(1, 15, 64, 16),
        "square": noise_clip(2, 6, 32, 32),
        "short": noise_clip(3, 4, 32, 32),
    }
    for name, frames in made.items():
        write_clip(f"clips/{name}.mp4", frames)
    noise_image("clips/still.png")
    for name in (*made, "still"):
        Path(f"clips/{name}.txt").write_text(name)
    return made


def test_each_clip_keeps_its_shape_and_gives_its_longest_samples(cli, pipeline, clips):
    cutting = ("--buckets", "--lengths", "9,5", "--samples-per-clip", 2)
    size = ("--height", 32, "--width", 32)
    printed = cli(
        "preprocess", "clips", "--model", pipeline, *size, *cutting, "--output", "data"
    ).out
    vae = AutoencoderKLWan.from_pretrained(pipeline / "vae")
    clips["still"] = noise_clip(0, 1, 32, 32)
    cuts = [("square", 0, 5), ("still", 0, 1), ("tall", 0, 9), ("tall", 9, 14)]
    cuts += [("wide", 0, 9), ("wide", 9, 18)]
    rows = read_rows("data")
    for row, (name, start, stop) in zip(rows, cuts, strict=True):
        pixels = torch.from_numpy(clips[name][start:stop]).permute(3, 0, 1, 2)[None] / 127.5 - 1
        stored = torch.tensor(tensor_in(row, "vae_latent"))
        torch.testing.assert_close(stored, vae.encode(pixels).latent_dist.mean[0])
        assert (row["caption"], row["media_type"] == "image") == (name, name == "still")
    assert len({row["id"] for row in rows}) == 6
    table = [line.split() for line in printed[printed.index("frames") :].splitlines()]
    assert [" ".join(cells[:4]) for cells in table[1:-1]] == [
        *("1 32 32 1", "5 32 32 1", "5 64 16 1", "9 16 64 2", "9 64 16 1"),
        *("files", "1 skipped: it is", "1 cut short, with"),
    ]


def test_by_default_a_clip_that_would_lose_over_a_third_keeps_its_shape(cli, pipeline, clips):
    for name, sides in (("nearly", (32, 40)), ("strip", (16, 160))):
        write_clip(f"clips/{name}.mp4", noise_clip(0, 5, *sides))
        Path(f"clips/{name}.txt").write_text(name)
    shape = ("--frames", 5, "--height", 32, "--width", 32)
    printed = cli("preprocess", "clips", "--model", pipeline, *shape, "--output", "data").err
    assert "strip.mp4: its shape fits none of the model's sizes: it would lose 60%" in printed
    sizes = {row["caption"]: (row["height"], row["width"]) for row in read_rows("data")}
    assert sizes == {"nearly": (32, 32), "square": (32, 32), "tall": (64, 16), "wide": (16, 64)}
    run = build(
        "finetune",
        *(f"plugins.{name}.enabled=false" for name in ("nano", "nano_videos")),
        "plugins.parquet.path=data",
        f"plugins.wan={{model='{pipeline}', frames=5, height=32, width=32}}",
    )
    shapes = {run.batches(step)[-1][0].data["latents"].shape[-2:] for step in (1, 2, 3)}
    assert shapes == {(4, 4), (8, 2), (2, 8)}


def test_with_crop_the_crops_are_told(cli, pipeline, clips):
    shape = ("--frames", 5, "--height", 32, "--width", 32, "--crop")
    arguments = ("preprocess", "clips", "--model", pipeline, *shape, "--output", "data")
    assert "2  cropped by 10% to 75% of the picture; --buckets keeps" in cli(*arguments).out
    listed = map(json.loads, Path("data/cropped.jsonl").read_text().splitlines())
    assert list(listed) == [
        {"file": "clips/tall.mp4", "picture_lost": 0.75, "seconds_unused": 0.6},
        {"file": "clips/wide.mp4", "picture_lost": 0.75, "seconds_unused": 1.6},
    ]
    assert "begun with another buckets" in cli(*arguments, "--buckets", status=2).err
    assert "--lengths goes with --buckets" in cli(*arguments, "--lengths", "5", status=2).err


@pytest.fixture
def bucketed(pipeline):
    """Overrides for a dataset whose row groups mix the shapes."""
    rows = [row for shape, numbers in SHAPES.items() for row in video_rows(numbers, shape)]
    for row in rows:
        row["vae_latent"] = row["vae_latent"] / 10
    write_rows("data/a.parquet", rows[::2], group=3)
    write_rows("data/b.parquet", rows[1::2])
    return [
        *(f"plugins.{name}.enabled=false" for name in ("nano", "nano_videos", "prompts")),
        "plugins.parquet={path='data', buckets=true, shuffle_groups=2}",
        f"plugins.wan={{model='{pipeline}', frames=9, height=16, width=16}}",
    ]


def test_an_epoch_has_every_sample_once_in_updates_of_one_shape(bucketed):
    run, updates = build("finetune", *bucketed), []
    for step in range(1, 19):
        (batch,) = run.batches(step)[-1]
        updates.append([int(prompt.split()[1]) for prompt in batch.data["prompts"]])
        assert batch.data["latents"].shape[1:] == batch.data["shape"]
        assert set(updates[-1]) <= set(SHAPES[batch.data["shape"]])
    epochs = [updates[first : first + 6] for first in (0, 6, 12)]
    for epoch in epochs:
        assert Counter(number for update in epoch for number in update) == Counter(range(15))
        assert sorted(map(len, epoch)) == [1, 1, 1, 4, 4, 4]
    assert len({str(list(map(len, epoch))) for epoch in epochs}) > 1
    assert len({str(sorted(map(sorted, epoch))) for epoch in epochs}) == 3
    assert len(run.services["data"].store._loaded) == 2


@pytest.mark.parametrize("has_buckets", [True, False])
def test_after_changes_of_the_batch_an_epoch_still_has_every_sample_once(bucketed, has_buckets):
    if not has_buckets:
        write_rows("data/a.parquet", video_rows(range(8), (4, 3, 2, 2)))
        write_rows("data/b.parquet", video_rows(range(8, 15), (4, 3, 2, 2)))
    own = [*bucketed, f"plugins.parquet.buckets={str(has_buckets).lower()}"]
    seen, stretches, first = [], [], 1
    for steps, batch in ((2, 3), (3, 1), (12, 4)):
        recipe = fvtrain.load_recipe("finetune", quick(*own, f"run.global_batch={batch}"))
        run = fvtrain.Run(recipe, check=False)
        run.stretches = list(stretches)
        run.check()
        for step in range(first, first + steps):
            seen += [int(item.split()[1]) for item in run.batches(step)[-1][0].data["prompts"]]
        stretches.append(Stretch(steps, 1, batch))
        first += steps
    assert sorted(seen[:15]) == sorted(seen[15:30]) == list(range(15))


def test_a_sample_weighs_the_same_in_a_short_update(bucketed):
    write_rows("data/a.parquet", video_rows(range(4), (4, 1, 2, 2)))
    write_rows("data/b.parquet", video_rows(range(4), (4, 2, 2, 2)))
    actual = {}
    for batch in (4, 8):
        run = build("finetune", *bucketed, f"run.global_batch={batch}")
        run.step = 1
        train_step(run)
        actual[batch] = run.metrics
    assert actual[8]["flow_loss"] == pytest.approx(actual[4]["flow_loss"])
    assert actual[8]["student_grad_norm"] == pytest.approx(actual[4]["student_grad_norm"] / 2)


def train_sharded_and_split(recipe, *overrides):
    train(recipe, "shards", *overrides, "run.micro_batch=1", "checkpoint.enabled=false")
    train(recipe, "moved", *overrides, "parallel.sequence=2", stop_after=1)


# An epoch has six updates, and a step of DMD three.
@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "steps"), [("finetune_vsa", 7), ("dmd", 2)])
def test_resume_and_layouts_hold_with_buckets(on_two_ranks, bucketed, recipe, steps):
    overrides = [*bucketed, f"run.steps={steps}", "plugins.parquet.caption_dropout=0.3"]
    train(recipe, "whole", *overrides)
    train(recipe, "parts", *overrides, stop_after=steps // 2)
    train(recipe, "parts", *overrides, resume=True)
    assert_same_run("whole", "parts")
    assert len(read_log("whole")) == steps
    on_two_ranks(train_sharded_and_split, recipe, *overrides)
    assert_close_logs("whole", "shards")
    train(recipe, "moved", *overrides, resume=True)
    assert_close_logs("whole", "moved")


def test_plan_sizes_the_largest_bucket(bucketed):
    planner = Planner(fvtrain.load_recipe("finetune", quick(*bucketed)), 1, DEVICES["H100"])
    assert planner.outline.services["family"].latent_shape == (4, 3, 4, 4)


def test_buckets_that_the_model_cannot_take_are_refused(bucketed):
    with pytest.raises(UsageError, match="chunks of 3 do not divide videos of 1 latent frames"):
        build("finetune", *bucketed, "plugins.sampler.chunk_frames=3")
    with pytest.raises(UsageError, match=r"set plugins\.parquet\.buckets"):
        build("finetune", *bucketed, "plugins.parquet.buckets=false")
    write_rows("data/c.parquet", video_rows(range(1), (4, 3, 3, 4)))
    with pytest.raises(UsageError, match="videos of 24×32, but this model's sides are multiples"):
        build("finetune", *bucketed)
