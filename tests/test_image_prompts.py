"""Images in prompt files, `sample`, validation and `eval`, and nano's judge of them."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import Dinov2Model

import write_nano_images
from fvtrain import Location, UsageError
from fvtrain_plugins.data.image_prompts import (
    PromptWithImages,
    prompts_in,
    prompts_of_clips,
    read_images,
)
from fvtrain_plugins.data.listings import list_items
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.nano import swerve, world
from fvtrain_plugins.nano.image_judge import SwerveImages
from fvtrain_plugins.sampling.source import open_source
from helpers import build, flags, train
from made_data import SMALL_STEP, noise_clip, noise_image, write_clip
from shallow import one_block

NANO = Location("fvtrain_plugins:nano").path


@pytest.fixture(scope="module")
def run():
    return open_source("i2v_dmd")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Prompt;Image Path\r\n"one; two";pictures\\a b.png \r\n;\r\n'),
        ("a.jsonl", '{"image": "pictures/a b.png", "caption": "one; two", "last_image": null}'),
        ("a.json", '[{"first_frame": "./pictures/a b.png", "prompt": "one; two"}]'),
        ("a.json", '[{"file_name": "pictures/a b.png", "caption": "one; two"}]'),
        ("a.json", '[{"image_name": "pictures/a b.png", "prompt_en": "one; two"}]'),
        ("a.yaml", "- {image_path: null, video_path: pictures/a b.png, caption: one; two}"),
    ],
)
def test_images_are_found_from_the_file_that_names_them(run, name, text):
    Path("set").mkdir()
    Path("set", name).write_text(text)
    actual = prompts_in(run, PromptFile(Path("set", name)))
    assert actual == [PromptWithImages("one; two", (Path("set/pictures/a b.png"),))]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image,prompt\na.png,one\n,two\n", "line 3 has no image, but line 2 has a first image"),
        ("image,prompt\na.png,one\na.png,\n", "line 3 has an image but no prompt"),
        ("last_image,prompt\na.png,one\n", "has a last image but no first"),
        ("image,last_image,prompt\na.png,a.png,one\n", "but the recipe takes a first image"),
        ("image,prompt\nb.png,one\n", "b.png is of no use, as it cannot be read: No such file"),
        ("image,prompt\na.csv,one\n", "a.csv is of no use"),
        ("seed_picture,prompt\na.png,one\n", "under 'seed_picture'. Rename that column to image"),
    ],
)
def test_a_wrong_prompt_file_is_refused_before_training(text, expected):
    noise_image("a.png")
    Path("a.csv").write_text(text)
    with pytest.raises(UsageError, match=expected):
        build(one_block("i2v_dmd"), "plugins.prompts.path=a.csv")


@pytest.mark.parametrize("recipe", ["dmd", "self_forcing_dmd"])
def test_a_recipe_for_text_alone_takes_images_only_if_told_to_ignore_them(cli, recipe):
    arguments = "check", recipe, f"--set=plugins.prompts.path={NANO / 'images.csv'}"
    assert "give plugins.prompts.ignore_images = true" in cli(*arguments, status=2).err
    cli(*arguments, "--set=plugins.prompts.ignore_images=true")


@pytest.mark.parametrize(
    "command",
    [
        ("sample", "dmd", "--output", "out"),
        ("sample", "i2v_dmd", "--vbench", "--output", "out"),
        ("teacher-videos", "dmd", "--output", "out"),
    ],
)
def test_no_command_drops_start_images(cli, command):
    Path("a.json").write_text('[{"prompt_en": "a red disc moving up", "image_name": "a.png"}]')
    assert "has images under 'image_name'" in cli(*command, "--prompts", "a.json", status=2).err


def test_a_listings_clips_start_from_their_ranges_or_else_only_lend_their_captions(run):
    frames = noise_clip(0)
    write_clip("a.mp4", frames)
    Path("a.csv").write_text("video_path,start_frame,caption\na.mp4,0,one\na.mp4,4,two\n")
    file, expected = PromptFile(Path("a.csv")), torch.from_numpy(frames[[0, 4]]) / 127.5 - 1
    for inputs in (prompts_in(run, file), prompts_of_clips(run, list_items(file.path, False))):
        actual = torch.cat([read_images(prompt.images, (16, 16)) for prompt in inputs], dim=1)
        torch.testing.assert_close(actual.permute(1, 2, 3, 0), expected)
    assert build(one_block("dmd"), "plugins.prompts.path=a.csv").facts["samples"] == 2


def test_training_refuses_images_that_lose_much_to_the_crop():
    noise_image("tall.png", height=80)
    noise_image("near.png", height=40)
    Path("a.csv").write_text("image,prompt\nnear.png,one\ntall.png,two\n")
    with pytest.raises(UsageError, match=r"1 of 2 images lose over 50%.*tall\.png.*max_crop"):
        build(one_block("i2v_dmd"), "plugins.prompts.path=a.csv")
    build(one_block("i2v_dmd"), "plugins.prompts.path=a.csv", "plugins.prompts.max_crop=0.7")


def test_a_run_does_not_resume_on_other_images():
    noise_image("a.png")
    Path("a.csv").write_text("image,prompt\na.png,a shape moving up\n")
    arguments = one_block("i2v_dmd"), "out", "plugins.prompts.path=a.csv", "run.steps=2", SMALL_STEP
    train(*arguments, stop_after=1)
    noise_image("a.png", width=31)
    with pytest.raises(UsageError, match="prompts_sha256"):
        train(*arguments, resume=True)


@pytest.fixture
def recipe(image_pipeline):
    def write(kind, more=""):
        Path("mine.toml").write_text(
            f"[plugins.wan]\nmodel = '{image_pipeline(kind)}'\nframes = 5\nheight = 64\n"
            f"width = 64\n{more}\n[plugins.sampler]\nsteps = 2\n"
        )
        return "mine.toml"

    return write


@pytest.mark.slow
def test_sample_keeps_each_images_shape_unless_a_size_is_set(cli, recipe, videos):
    for name, (height, width) in {"tall": (400, 100), "wide": (50, 200)}.items():
        noise_image(f"{name}.png", 0, height, width)
    Path("a.csv").write_text("image,prompt\ntall.png,a\ntall.png,b\nwide.png,c\n")
    arguments = ("sample", recipe("replacing"), "--output", "out")
    cli(*arguments, "--prompts", "a.csv", "--batch", 3)
    cli(*arguments, "--prompt", "a", "--prompt", "b", "--image", "tall.png")
    printed = cli(*arguments, "--prompts", "a.csv", "--set", "plugins.wan.width=96")
    cli(*arguments, "--prompt", "a")
    sizes = [(128, 32), (128, 32), (32, 128), (128, 32), (128, 32), *[(64, 96)] * 3, (64, 64)]
    assert [video.shape[2:] for video in videos] == sizes
    torch.testing.assert_close(videos[:2], videos[3:5], atol=1e-4, rtol=0)
    assert "2 of 2 images lose over 10%" in printed.out + printed.err
    assert json.loads(Path("out/prompts.jsonl").read_text().split("\n")[2])["image"] == "wide.png"


def test_sample_refuses_images_that_the_model_cannot_take(cli, recipe):
    noise_image("a.png")
    for kind, more, expected in (
        ("clip", [], "has no image, but the model takes a first image; give --image"),
        ("clip", ["--image", "a.png", "--last-image", "a.png"], "has a first and a last image"),
        ("clip", ["--image", "a.png", "--image", "a.png"], "2 images for 1 prompts"),
        ("first_and_last", ["--image", "a.png"], "the model takes a first and a last image"),
        (None, ["--image", "a.png"], "but the model takes no image"),
    ):
        source = recipe(kind) if kind else "dmd"
        assert (
            expected in cli("sample", source, "--prompt", "a", *more, "--output", "o", status=2).err
        )
    assert not Path("o").exists()


def test_validation_shows_the_image_beside_its_video():
    Image.new("RGB", (16, 16), (0, 90, 200)).save("a.png")
    validation = "{enabled=true, prompts=['a shape moving up'], images=['a.png'], seeds=[0]}"
    brief = "run.steps=1", SMALL_STEP, "checkpoint.enabled=false"
    train(one_block("i2v_dmd"), "out", *brief, f"plugins.validation={validation}")
    with av.open("out/samples/step_00001/FFFF_prompt0_seed0.mp4") as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert frames.shape == (6, 128, 256, 3)
    assert np.abs(frames[:, :, :112].mean((1, 2)) - (0, 90, 200)).max() < 5
    assert np.abs(frames[0, :, 144:].mean((0, 1)) - (0, 90, 200)).max() < 5
    assert np.abs(frames[-1, :, 144:].mean((0, 1)) - (0, 90, 200)).max() > 20


@pytest.mark.slow
def test_eval_scores_how_well_the_images_are_kept(cli, recipe, features, videos):
    for number in range(4):
        noise_image(f"{number}.png", number, 64, 64)
    Path("a.csv").write_text("image,last_image,prompt\n0.png,1.png,a cat\n2.png,3.png,a cat\n")
    source = recipe("first_and_last")
    settings = flags([*features, "plugins.scores.teacher_steps=1", "plugins.scores.dino_size=70"])
    arguments = ("eval", source, "--prompts", "a.csv", "--schedule", "FF", *settings, "--json")
    rows = json.loads(cli(*arguments, "--samples", 4).out)
    header, listed = Path("a.csv").read_text().split("\n", 1)
    Path("twice.csv").write_text(f"{header}\n{listed * 2}")
    cli("sample", source, "--prompts", "twice.csv", "--output", "out")

    dino, expected = Dinov2Model.from_pretrained(features[0].partition("=")[2]), []
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    for number, video in enumerate(videos):
        first, last = (noise_clip(number % 2 * 2 + end, 1, 64, 64) / 255 for end in (0, 1))
        frames = (video.permute(1, 2, 3, 0).numpy() + 1) / 2
        both = torch.tensor(np.concatenate([first, frames[1:]])).permute(0, 3, 1, 2).float()
        both = torch.nn.functional.interpolate(both, 70, mode="bicubic", antialias=True).clamp(0, 1)
        seen = dino((both - mean) / deviation).pooler_output
        errors = (np.sqrt(np.mean(gap**2)) for gap in (frames[0] - first, frames[-1] - last))
        expected.append([torch.cosine_similarity(seen[1:], seen[:1]).mean().item(), *errors])
    actual = [rows["FF"][name] for name in ("image_match", "first_frame_error", "last_frame_error")]
    assert actual == pytest.approx(np.mean(expected, axis=0), rel=1e-4)
    assert rows["FF"]["prompt_first"] == 1

    noise_image("0.png", 9, 64, 64)
    again = json.loads(cli(*arguments, "--samples", 4).out)
    assert again["teacher"]["image_match"] != rows["teacher"]["image_match"]


@pytest.mark.slow
def test_eval_on_clips_starts_from_their_first_frames(cli, recipe, features):
    for number in range(4):
        write_clip(f"clips/{number}.mp4", noise_clip(number))
        Path(f"clips/{number}.txt").write_text(f"clip {'abcd'[number]}")
    arguments = ("--clips", "clips", "--samples", 8, "--schedule", "F", *flags(features), "--json")
    rows = json.loads(cli("eval", recipe("clip"), *arguments).out)
    assert 0 < rows["F"]["first_frame_error"] < 1 and "image_match" not in rows["clips"]


def test_nanos_judge_sees_through_a_video_that_only_copies_the_image():
    generator, judge, scenes = torch.Generator().manual_seed(0), SwerveImages(), world.SCENES * 2
    starts, coins = torch.rand(48, 2, generator=generator), torch.rand(48, 3, generator=generator)
    prompts = [judge.prompts[scene.direction] for scene in scenes]
    images = swerve.film(scenes, starts, coins, 1)

    def scores(scenes=scenes, starts=starts):
        later = world.decode(world.encode(swerve.film(scenes, starts, coins, 6)))[:, :, 1:]
        videos = torch.cat([images, later], dim=2)
        actual = judge.summarise(judge.measure(videos, prompts, images[:, :, 0]), prompts)
        return [actual[name] for name in ("kept", "start", "colour")]

    assert scores() == [1, 1, 1]
    assert scores(starts=starts + 0.6 / 16 / 2**0.5) == [1, 1, 1]
    assert scores(starts=starts + 1.4 / 16 / 2**0.5) == [0, 0, 1]
    kept, _, colour = scores([scene._replace(colour=(scene.colour + 1) % 3) for scene in scenes])
    assert kept == colour == 0


def test_nanos_images_are_those_that_the_script_writes():
    write_nano_images.main(Path())
    assert Path("images.csv").read_text() == (NANO / "images.csv").read_text()
    own, shipped = (read_images(sorted(f.glob("images/*")), (16, 16)) for f in (Path(), NANO))
    torch.testing.assert_close(own, shipped, atol=0.01, rtol=0)
