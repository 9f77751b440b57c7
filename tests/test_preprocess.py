import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from diffusers import AutoencoderKLWan

from fvtrain_plugins.data import preprocess
from fvtrain_plugins.data.clips import list_items, read_clip
from helpers import flags, quick
from made_data import noise_clip, write_clip
from processes import command, on_ranks
from tiny_pipeline import VAE, save_pipeline

SHAPE = ("--frames", 5, "--height", 16, "--width", 16)
T2V_COLUMNS = """id vae_latent_bytes vae_latent_shape vae_latent_dtype text_embedding_bytes
text_embedding_shape text_embedding_dtype file_name caption media_type width height num_frames
duration_sec fps"""


def make_clips(count):
    for number in range(count):
        write_clip(f"clips/{number}.mp4", noise_clip(number))
        Path(f"clips/{number}.txt").write_text(f"clip {'abcdefgh'[number]}\n")


def rows(folder):
    return [
        row
        for path in sorted(Path(folder).rglob("*.parquet"))
        for row in pq.read_table(path).to_pylist()
    ]


def test_latents_are_the_vaes_and_skipped_clips_are_listed(cli, pipeline):
    make_clips(5)
    Path("clips/1.mp4").write_bytes(Path("clips/1.mp4").read_bytes()[:300])
    write_clip("clips/2.mp4", noise_clip(0, frames=3))
    Path("clips/3.txt").unlink()
    said = cli("preprocess", "clips", "--model", pipeline, *SHAPE, "--output", "data").err
    for reason in (
        "1.mp4: it cannot be read",
        "2.mp4: it is too short: 3 frames",
        "3.mp4: it has no caption",
    ):
        assert reason in said
    assert len(Path("data/skipped.jsonl").read_text().splitlines()) == 3
    first, last = rows("data")
    assert list(first) == T2V_COLUMNS.split()
    assert (last["file_name"], last["caption"], last["num_frames"]) == ("4.mp4", "clip e", 2)
    pixels = torch.from_numpy(noise_clip(4)[:5]).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = AutoencoderKLWan.from_pretrained(pipeline / "vae").encode(pixels).latent_dist.mean[0]
    stored = np.frombuffer(last["vae_latent_bytes"], last["vae_latent_dtype"]).reshape(
        last["vae_latent_shape"]
    )
    torch.testing.assert_close(torch.tensor(stored), expected)
    assert last["text_embedding_shape"] == [len("▁clip▁e") + 1, 16]


def test_frames_are_taken_at_the_rate_and_from_the_centre():
    frames = noise_clip(0, frames=12, width=32)
    write_clip("wide.mp4", frames, fps=24)
    expected = torch.from_numpy(frames[[0, 1, 3, 4, 6], :, 8:24]).permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(read_clip(Path("wide.mp4"), (5, 16, 16), 16), expected)


@pytest.mark.parametrize(
    "files",
    [
        {"videos2caption.json": '[{"path": "a b.mp4", "cap": ["one, two"], "fps": 16}]'},
        {
            "merge.txt": "videos,list.json\n",
            "list.json": '[{"path": "a b.mp4", "cap": "one, two"}]',
        },
        {"metadata.csv": 'File_Name,Caption\r\nvideos/a b.mp4,"one, two"\r\n'},
        {"metadata.jsonl": '{"video": "a b.mp4", "prompt": "one, two"}\n'},
        {"videos/a b.txt": "\ufeffone, two\r\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_every_kind_of_listing(files):
    Path("set/videos").mkdir(parents=True)
    for name, text in (files | {"videos/a b.mp4": ""}).items():
        Path("set", name).write_text(text)
    (item,) = list_items(Path("set"), text_only=False)
    assert (item.video, item.caption) == (Path("set/videos/a b.mp4"), "one, two")


def test_it_resumes_and_refuses_another_job(cli, pipeline, monkeypatch):
    make_clips(5)
    monkeypatch.setattr(preprocess, "SHARD_ITEMS", 2)
    arguments = ("preprocess", "clips", "--model", pipeline, *SHAPE, "--output")
    cli(*arguments, "whole")
    read = []

    def interrupted(path, *rest):
        read.append(path.stem)
        if read == ["0", "1", "2", "3"]:
            raise KeyboardInterrupt
        return read_clip(path, *rest)

    monkeypatch.setattr(preprocess, "read_clip", interrupted)
    cli(*arguments, "data", status=130)
    parquet = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data"]
    assert "is not finished" in cli("check", "finetune", *flags(parquet), status=2).err
    cli(*arguments, "data")
    assert read[4:] == ["2", "3", "4"]
    assert rows("data") == rows("whole")
    assert "begun with another shape" in cli(*arguments, "data", "--frames", 9, status=2).err


@pytest.mark.slow
def test_ranks_share_prompts(cli):
    Path("prompts.txt").write_text("a red ring moving up\na blue disc moving left\n" * 300)
    on_ranks(2, command, "preprocess", "prompts.txt", "--recipe", "dmd", "--output", "two")
    cli("preprocess", "prompts.txt", "--recipe", "dmd", "--output", "one")
    assert rows("two") == rows("one")
    data = ["plugins.prompts.enabled=false", "plugins.parquet.path=two"]
    assert json.loads(cli("check", "dmd", *flags(data), "--json").out)["samples"] == 600


def test_latents_from_another_vae_are_refused(cli, pipeline):
    make_clips(4)
    other = save_pipeline(Path("other").resolve(), vae=VAE | {"base_dim": 8})
    cli("preprocess", "clips", "--model", other, *SHAPE, "--output", "data")
    model = f"plugins.wan={{model='{pipeline}', frames=5}}"
    overrides = quick(
        "plugins.nano.enabled=false",
        "plugins.nano_videos.enabled=false",
        "plugins.parquet.path=data",
        model,
    )
    assert (
        "data_chunk_0.parquet holds latents from another VAE"
        in cli("finetune", *flags(overrides), status=2).err
    )


def test_with_every_clip_skipped_it_fails_and_can_be_run_again(cli, pipeline):
    make_clips(1)
    arguments = ("preprocess", "clips", "--model", pipeline, *SHAPE, "--output", "data")
    assert "every clip was skipped" in cli(*arguments, "--frames", 81, status=2).err
    cli(*arguments)
    assert len(rows("data")) == 1
