"""What `preprocess` and `teacher-videos` keep of an earlier attempt, and what they refuse."""

import json
import os
import resource
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from fvtrain.system.outputs import claimed
from fvtrain_plugins.nano.plugin import Nano
from fvtrain_plugins.preprocessing import reuse
from made_data import noise_clip, read_rows, write_clip, write_rows
from released.v0_2.commands import PREPROCESS
from shallow import one_block

CAPTIONS = ("a red disc moving left", "a blue ring moving up")
SHARDS = Path("data/combined_parquet_dataset/worker_0")
CLIPS = ("preprocess", "clips", "--recipe", "finetune", "--fps", 16)
TEACHER = ("teacher-videos", one_block("dmd"), "--prompts", "prompts.txt", "--steps", 1)
both = pytest.mark.parametrize("command", [CLIPS, TEACHER], ids=lambda command: command[0])


@pytest.fixture(autouse=True)
def inputs():
    Path("prompts.txt").write_text("\n".join(CAPTIONS))
    for number, caption in enumerate(CAPTIONS):
        write_clip(f"clips/{number}.mp4", noise_clip(number))
        Path(f"clips/{number}.txt").write_text(caption)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def with_model(model, source="clips"):
    return "preprocess", source, "--model", model, "--frames", 5, "--height", 16, "--width", 16


def alter(model, part, name, change=lambda tensor: tensor + 0.01):
    (path,) = Path(model, part).glob("*.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    key = next(key for key in weights if key.startswith(name))
    save_file(weights | {key: change(weights[key])}, path, {"format": "pt"})


@pytest.mark.slow
@pytest.mark.parametrize(("command", "every"), [(CLIPS, 1), (TEACHER, 5)])
def test_after_a_kill_at_any_rename_a_repeat_gives_the_same_folder(
    cli, monkeypatch, command, every
):
    replace, snapshots = Path.replace, count()

    def with_snapshots(draft, path):
        shutil.copytree("whole", f"killed_{next(snapshots)}")  # with its drafts and locks
        replace(draft, path)
        shutil.copytree("whole", f"killed_{next(snapshots)}")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", with_snapshots)
        cli(*command, "--output", "whole")
    killed = sorted(Path().glob("killed_*"))
    assert len(killed) >= 14
    for folder in killed[::every]:
        cli(*command, "--output", folder)
        assert contents(folder) == contents("whole"), folder


@both
def test_a_full_disk_is_told_and_leaves_no_draft(cli, command):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        printed = cli(*command, "--output", "data", status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert f"could not write {SHARDS}/data_chunk_0.parquet" in printed
    assert list(contents("data")) == ["preprocess.json"]


def test_lost_and_damaged_shards_are_made_again(cli):
    cli(*CLIPS, "--output", "data")
    whole = contents("data")
    (SHARDS / "data_chunk_0.parquet").unlink()
    os.truncate(SHARDS / "data_chunk_1.parquet", 100)
    cli(*CLIPS, "--output", "data")
    os.truncate(SHARDS / "data_chunk_0.skipped.json", 0)
    cli(*CLIPS, "--output", "data")
    assert contents("data") == whole


@both
def test_a_folder_in_use_and_files_of_others_are_left_alone(cli, command):
    with claimed(Path("data")):
        assert "another fvtrain command" in cli(*command, "--output", "data", status=2).err
    for name, text in (("preprocess.json", "{}"), ("preprocess.json", ""), ("skipped.jsonl", "a")):
        Path("data", name).write_text(text)
        assert (
            f"data/{name} is damaged, or is not" in cli(*command, "--output", "data", status=2).err
        )
        assert contents("data") == {name: text.encode()}
        Path("data", name).unlink()
    cli(*command, "--output", "data")
    write_rows(SHARDS / "data_chunk_1.parquet", [{"id": "mine"}])
    assert "not a file that fvtrain made" in cli(*command, "--output", "data", status=2).err
    assert read_rows("data")[-1] == {"id": "mine"}


@both
def test_ranks_need_only_the_folder_and_the_last_one_finishes(cli, monkeypatch, command):
    cli(*command, "--output", "whole")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(reuse, "PATIENCE", -1)
    assert "rank 0 has not begun" in cli(*command, "--output", "data", status=1).err
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert ("2 samples" in cli(*command, "--output", "data").out) == (rank == 1)
    assert contents("data") == contents("whole")


@pytest.mark.parametrize("before", ["another", "damaged", "absent"])
def test_a_changed_clip_is_refused_until_update_is_asked_for(cli, before):
    Path("clips/metadata.csv").write_text("video,prompt\n0.mp4,a red disc\n1.mp4,a blue ring\n")
    clip = Path("clips/1.mp4")
    mended = clip.read_bytes()
    if before == "another":
        write_clip(clip, noise_clip(7))
    elif before == "damaged":  # as a broken download is: of the same size
        clip.write_bytes(bytes(len(mended)))
    else:
        clip.unlink()
    cli(*CLIPS, "--output", "data")
    made = contents("data")
    clip.write_bytes(mended)
    os.utime("clips/0.mp4", (0, 0))
    assert "was made: clips/1.mp4. Use a new" in cli(*CLIPS, "--output", "data", status=2).err
    assert contents("data") == made
    assert "1 of 1 shards" in cli(*CLIPS, "--output", "data", "--update").out
    cli(*CLIPS, "--output", "fresh")
    assert contents("data") == contents("fresh")


def test_a_time_range_is_part_of_the_job_and_a_stray_file_is_not(cli):
    listing = Path("clips/metadata.csv")
    listing.write_text("video,prompt,start,end\n0.mp4,a red disc,0,0.5\n")
    cli(*CLIPS, "--output", "data")
    write_clip("clips/2.mp4", noise_clip(2))
    assert "2.mp4: it is not listed" in cli(*CLIPS, "--output", "data").err
    listing.write_text(listing.read_text().replace(",0,", ",0.1,"))
    assert "captions or time ranges" in cli(*CLIPS, "--output", "data", status=2).err


def test_a_model_is_known_by_its_encoders_wherever_it_lies(cli, pipeline):
    cli(*with_model(pipeline), "--output", "data")
    shutil.copytree(pipeline, "moved")
    alter("moved", "vae", "decoder.conv_in.weight")
    assert "2 samples" in cli(*with_model("./moved"), "--output", "data").out
    alter("moved", "vae", "encoder.conv_in.weight")
    alter("moved", "text_encoder", "encoder.block.0.layer.1.DenseReluDense.wo")
    tokenizer = Path("moved/tokenizer/tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace('"Z"', '"?"'))
    printed = cli(*with_model("./moved"), "--output", "data", status=2).err
    assert "another text_encoder, another tokenizer, another vae; use a new --output" in printed


def test_a_dataset_that_release_0_2_began_goes_on_with_its_model_moved(cli, released_0_2):
    Path("dataset").rename("data")
    Path("pipeline").rename("moved")
    before = [(row["id"], row["vae_latent_shape"]) for row in read_rows("data")]
    for lost in (Path("data/skipped.jsonl"), *SHARDS.glob("data_chunk_3.*")):
        lost.unlink()
    command = (*PREPROCESS, "--model", "./moved", "--output", "data")
    assert "1 of 1 shards" in cli(*command).out
    assert [(row["id"], row["vae_latent_shape"]) for row in read_rows("data")] == before
    alter("moved", "text_encoder", "encoder.final_layer_norm", lambda weight: -weight)
    assert "another text_encoder" in cli(*command, status=2).err


@pytest.mark.parametrize(
    ("part", "name", "expected"),
    [
        ("vae", "encoder.conv_in.bias", "the VAE gives values that are not finite for clips/0.mp4"),
        ("text_encoder", "encoder.final", f"are not finite for the caption '{CAPTIONS[0]}'"),
    ],
)
def test_an_encoder_that_gives_nan_is_named(cli, pipeline, part, name, expected):
    shutil.copytree(pipeline, "model")
    alter("model", part, name, lambda tensor: tensor * float("nan"))
    assert expected in cli(*with_model("./model"), "--output", "data", status=1).err
    assert not read_rows("data")
    cli(*with_model(pipeline), "--output", "data")


def test_the_teachers_nan_is_not_written(cli, monkeypatch):
    monkeypatch.setattr(Nano, "denormalise", lambda self, latents: latents / 0)
    printed = cli(*TEACHER, "--output", "data", status=1).err
    assert f"the teacher gives values that are not finite for the prompt '{CAPTIONS[0]}'" in printed
    assert not read_rows("data")


def test_captions_that_are_cut_are_counted_and_listed(cli, pipeline):
    # This tokenizer has a token for each letter, one for the word's start and one for the end.
    Path("prompts.txt").write_text("\n".join("a" * letters for letters in (510, 511, 600)))
    printed = cli(*with_model(pipeline, "prompts.txt"), "--output", "data").out
    assert "2 captions are longer than the model reads, and lost up to 90 tokens" in printed
    listed = map(json.loads, Path("data/cropped.jsonl").read_text().splitlines())
    assert [(len(item["caption"]), item["tokens_cut"]) for item in listed] == [(511, 1), (600, 90)]


def test_prompts_alone_are_refused_for_a_model_that_starts_from_an_image(cli, image_pipeline):
    command = (*with_model(image_pipeline("clip"), "prompts.txt"), "--output", "data")
    assert "has only prompts" in cli(*command, status=2).err
    assert "2 samples" in cli(*command, "--text-only").out
