"""Masks, trigger words and the held-out loss, from clips on a disk to a run's log."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image

from fvtrain import Random, UsageError, train_step
from fvtrain_plugins.data.listings import list_items
from helpers import assert_close_logs, assert_same_run, build, read_log, train
from made_data import noise_clip, read_rows, tensor_in, write_clip, write_rows
from tiny_pipeline import VAE

SHAPE = ("--frames", 5, "--height", 16, "--width", 32)
LEFT = np.broadcast_to((np.arange(32) < 16)[:, None] * np.uint8(255), (16, 32, 3))
LEFT_LATENTS = np.broadcast_to(np.arange(4) < 2, (1, 2, 2, 4))


def write_clips(*names, folder="clips", fps=16):
    for seed, name in enumerate(names):
        write_clip(f"{folder}/{name}.mp4", noise_clip(seed + len(folder), width=32), fps)
        Path(f"{folder}/{name}.txt").write_text(f"clip {name}")


def write_picture(path, levels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(levels)).save(path)


@pytest.fixture
def preprocess(cli, pipeline):
    def run(*flags, source="clips", output="data", status=0):
        arguments = [source, "--model", pipeline, *SHAPE, "--output", output, *flags]
        return cli("preprocess", *arguments, status=status)

    return run


def on_data(pipeline, *folders):
    return [
        *("plugins.nano.enabled=false", "plugins.nano_videos.enabled=false"),
        f"plugins.wan={{model='{pipeline}', frames=5, height=16, width=32}}",
        f"plugins.parquet.path={json.dumps(folders or ['data'])}",
        "run.global_batch=2",
    ]


WHITE_ON_CLEAR = np.dstack([np.full((16, 32, 3), 255, np.uint8), LEFT[..., 0]])
MASKS = {
    "a_mask.png": LEFT,
    "a.mask.PNG": LEFT[..., 0],
    "a-masklabel.png": LEFT[..., 0] > 0,
    "masks/a.jpg": LEFT,
    "masks/a_mask.png": WHITE_ON_CLEAR,
    "a-mask.webp": LEFT * np.uint8([1, 0, 0]),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_found_and_read_as_people_save_it(preprocess, name):
    write_clips("a", "b")
    write_picture(f"clips/{name}", MASKS[name])
    assert "1 of 2 clips have a mask\n2 samples in data; 0 skipped" in preprocess().out
    masked, whole = (tensor_in(row, "loss_mask") for row in read_rows("data"))
    if name.endswith("webp"):  # its colour bleeds, which may only lower a weight
        assert not masked[..., 2:].any() and masked[..., 0].all()
    else:
        np.testing.assert_array_equal(masked, LEFT_LATENTS)
    assert whole.shape == masked.shape and (whole == 1).all()


@pytest.mark.parametrize("form", ["video", "frames"])
def test_a_moving_mask_follows_its_clips_rate_range_and_samples(preprocess, form):
    write_clip("clips/a.mp4", noise_clip(0, 24, width=32), fps=32)
    mask = np.full((24, 16, 32, 3), 255, np.uint8)
    # From frame 4 on, every other frame is taken: 4 | 6 8 10 12, and then 14 | 16 18 20 22.
    mask[4, 0, 0] = mask[10, 15, 31] = mask[14, 8, 8] = mask[17] = 0
    mask[22, :8, 16:24] = 128
    if form == "video":
        write_clip("clips/m.mp4", mask, fps=32)
    for number, frame in enumerate(mask if form == "frames" else ()):
        write_picture(f"clips/m/{number}.png", frame)
    name = "m.mp4" if form == "video" else "m"
    Path("clips/metadata.csv").write_text(f"path,caption,mask,start_frame\na.mp4,a cat,{name},4\n")
    assert "; 0 skipped" in preprocess("--samples-per-clip", 2).out
    expected = np.ones((2, 2, 2, 4))
    expected[0, 0, 0, 0] = expected[0, 1, 1, 3] = expected[1, 0, 1, 1] = 0
    expected[1, 1, 0, 2] = 128 / 255
    found = np.concatenate([tensor_in(row, "loss_mask") for row in read_rows("data")])
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_alpha_is_a_mask_only_when_asked_for(preprocess):
    frames = [np.dstack([frame, LEFT[..., 0]]) for frame in noise_clip(0, width=32)]
    first, *rest = map(Image.fromarray, frames)
    Path("clips").mkdir()
    first.save("clips/a.png", save_all=True, append_images=rest, duration=62.5)
    Path("clips/a.txt").write_text("a cat")
    preprocess(output="plain")
    preprocess("--masks", "alpha")
    (plain,), (masked,) = read_rows("plain"), read_rows("data")
    np.testing.assert_array_equal(tensor_in(masked, "loss_mask"), LEFT_LATENTS)
    assert (
        "loss_mask_bytes" not in plain and plain["vae_latent_bytes"] == masked["vae_latent_bytes"]
    )


BAD_MASKS = {
    "it is 16×16, but clips/a.mp4 is 32×16": lambda: write_picture(
        "clips/a_mask.png", LEFT[:, :16]
    ),
    "it is 64×32, but": lambda: write_picture("clips/a_mask.png", LEFT.repeat(2, 0).repeat(2, 1)),
    "it is shorter than clips/a.mp4": lambda: write_clip("clips/a_mask.mp4", np.stack([LEFT] * 3)),
    "it lasts 2 s": lambda: write_clip("clips/a_mask.mp4", np.stack([LEFT] * 32)),
    "it cannot be read": lambda: Path("clips/a_mask.png").write_text("?"),
}


@pytest.mark.parametrize("cause", BAD_MASKS)
def test_a_mask_that_does_not_fit_is_refused_by_name(preprocess, cause):
    write_clips("a")
    BAD_MASKS[cause]()
    said = preprocess(status=2).err
    assert "the mask clips/a_mask." in said and cause in said
    assert "1 samples" in preprocess("--masks", "none").out


def test_a_listings_blank_mask_is_none_and_a_misspelt_one_is_refused(preprocess):
    write_clips("a")
    Path("clips/metadata.csv").write_text("path, caption, mask_path\na.mp4, a cat, \n")
    assert "have a mask" not in preprocess().out
    Path("clips/metadata.csv").write_text("path, caption, mask_path\na.mp4, a cat, framez\n")
    assert "framez cannot be used" in preprocess(output="other", status=2).err


def test_masks_that_hide_all_or_have_no_clip_or_a_twin_are_named(preprocess):
    write_clips("a", "b", "gas_mask")
    write_picture("clips/a_mask.png", LEFT // 255)
    write_picture("clips/c_mask.png", LEFT)
    said = preprocess("--trigger", "zwx").err
    assert "a.mp4: its mask hides all" in said and "c_mask.png: it is a mask with no clip" in said
    assert [row["file_name"] for row in read_rows("data")] == ["b.mp4", "gas_mask.mp4"]
    write_picture("clips/a_mask.png", LEFT)
    assert "masks or their controls have changed" in preprocess("--trigger", "zwx", status=2).err
    assert "3 samples" in preprocess("--trigger", "zwx", "--update").out
    write_picture("clips/masks/a.png", LEFT)
    assert "a.mp4 has two masks" in preprocess(status=2).err


@pytest.mark.parametrize("target", ["velocity", "x0"])
def test_masked_latents_give_no_gradient_and_the_others_their_own(preprocess, pipeline, target):
    write_clips("a")
    preprocess(output="plain")
    write_picture("clips/a_mask.png", LEFT)
    preprocess()
    shutil.copytree("plain", "plain_too")

    def gradient_of_the_output(*folders):
        settings = [*on_data(pipeline, *folders), f"plugins.flow_matching.target={target}"]
        run, seen = build("finetune", *settings), []
        run.roles["student"].module.register_forward_hook(
            lambda _, inputs, output: output.register_hook(seen.append) and None
        )
        with patch.object(run.roles["student"], "update"):
            train_step(run)
        return seen[0]

    mixed, plain = (gradient_of_the_output(first, "plain") for first in ("data", "plain_too"))
    (masked,) = [row for row in range(2) if not mixed[row, ..., 2:].any()]
    assert plain.all()
    plain[masked, ..., 2:] = 0
    torch.testing.assert_close(mixed, plain)


def test_a_loss_that_would_learn_what_masks_hide_is_refused(preprocess, pipeline):
    write_clips("a", "b")
    write_picture("clips/a_mask.png", LEFT)
    preprocess()
    settings = [*on_data(pipeline), "plugins.flow_matching.enabled=false", "plugins.ema={}"]
    settings.append("plugins.causal_cd={}")
    with pytest.raises(UsageError, match="plugin 'causal_cd' would learn from what they hide"):
        build("finetune", *settings)
    run = build("finetune", *settings, "plugins.parquet.allow=['masks']")
    train_step(run)
    assert run.metrics["consistency_loss"] > 0


def test_a_trigger_word_reaches_each_caption_once_and_the_model_card(preprocess, pipeline, cli):
    write_clips(*"abcde")
    captions = ["a cat", "[Trigger] and [trigger]", "a zwx cat", "zwxy", ""]
    for name, caption in zip("abcde", captions, strict=True):
        Path(f"clips/{name}.txt").write_text(caption)
    with pytest.raises(UsageError, match=r"caption of b.mp4 holds \[trigger\]"):
        list_items(Path("clips"), text_only=False)
    preprocess("--trigger", "zwx")
    rows = read_rows("data")
    expected = ["zwx, a cat", "zwx and zwx", "a zwx cat", "zwx, zwxy", "zwx"]
    assert [row["caption"] for row in rows] == expected
    assert rows[-1]["text_embedding_shape"][0] == len("▁zwx") + 1
    assert "another --trigger" in preprocess("--trigger", "qq", status=2).err
    train("finetune", "run", *on_data(pipeline), "run.steps=1")
    cli("export", "run", "--format", "comfy", "--output", "model")
    assert '["zwx"]' in Path("model/README.md").read_text()


@pytest.fixture
def held_out(pipeline):
    """Three videos beside the training's, of which the last has a mask."""
    generator = np.random.default_rng(0)
    rows = [
        {
            "vae_latent": generator.normal(size=(4, 2, 2, 4)).astype(np.float32),
            "text_embedding": generator.normal(size=(3, 16)).astype(np.float32),
            "caption": "a cat",
        }
        for _ in range(7)
    ]
    rows[2]["loss_mask"] = LEFT_LATENTS.astype(np.float32)
    write_rows("other/a.parquet", rows[:2])
    write_rows("other/b.parquet", rows[2:3])
    write_rows("data/a.parquet", rows[3:])
    table = "plugins.held_out={path='other', every=2, timesteps=[300, 900]}"
    return rows[:3], [*on_data(pipeline), table]


@torch.no_grad()
def test_the_held_out_loss_is_that_of_diffusers_model_at_fixed_noise(held_out, pipeline, cli):
    rows, settings = held_out
    with torch.enable_grad():
        run = train("finetune", "run", *settings, "run.seed=5", "roles.student.lr=0.01")
    log = {entry["student_step"]: entry for entry in read_log("run") if "held_out_loss" in entry}
    assert list(log) == [0, 2, 3]
    model = WanTransformer3DModel.from_pretrained(pipeline / "transformer")
    mean, deviation = (torch.tensor(VAE[f"latents_{x}"]).view(4, 1, 1, 1) for x in ("mean", "std"))
    cleans = [(torch.tensor(row["vae_latent"])[None] - mean) / deviation for row in rows]
    order = [
        next(n for n, clean in enumerate(cleans) if torch.allclose(clean, video["latents"]))
        for video in run.plugins["held_out"].instance.videos
    ]
    assert sorted(order) == [0, 1, 2]
    for step in (0, 3):
        losses = torch.zeros(2)
        for place, number in enumerate(order):
            row, clean, text = rows[number], cleans[number], torch.zeros(1, 512, 16)
            text[0, :3] = torch.tensor(row["text_embedding"])
            noise = Random("held_out").at("noise", place).normal(clean.shape)
            for column, sigma in enumerate((0.3, 0.9)):
                noisy = (1 - sigma) * clean + sigma * noise
                error = model(noisy, torch.tensor([1000 * sigma]), text).sample - (noise - clean)
                losses[column] += (error**2 * torch.tensor(row.get("loss_mask", 1))).mean() / 3
        logged = [log[step][f"held_out_loss{name}"] for name in ("/t300", "/t900", "")]
        assert logged == pytest.approx([*losses.tolist(), losses.mean().item()], rel=1e-5)
        model.load_state_dict(run.roles["student"].module.state_dict())
    cli("report", "run", "--output", "report.html")
    assert "held_out_loss/t300" in Path("report.html").read_text()


@pytest.mark.slow
def test_it_changes_no_training_resumes_exactly_and_matches_on_two_ranks(held_out, on_two_ranks):
    settings = held_out[1]
    train("finetune", "whole", *settings)
    train("finetune", "parts", *settings, stop_after=1)
    train("finetune", "parts", *settings, resume=True)
    assert_same_run("whole", "parts")
    train("finetune", "without", *settings, "plugins.held_out.enabled=false")
    losses = [[entry.get("flow_loss") for entry in read_log(x)] for x in ("whole", "without")]
    assert losses[0][1:] == losses[1]
    on_two_ranks(train, "finetune", "two", *settings)
    assert_close_logs("whole", "two")


def test_held_out_clips_that_are_trained_on_or_of_another_size_are_refused(held_out):
    rows, settings = held_out
    with pytest.raises(UsageError, match=r"the run trains on .*a.parquet"):
        build("finetune", *settings, "plugins.parquet.path=['data', 'other']")
    write_rows("other/c.parquet", [rows[0] | {"vae_latent": np.ones((4, 2, 2, 2), np.float32)}])
    with pytest.raises(UsageError, match=r"c.parquet: latents are 2×2"):
        build("finetune", *settings)
