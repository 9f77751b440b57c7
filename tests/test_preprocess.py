import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLWan

from fvtrain import UsageError
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.footage import open_footage, read_clip
from fvtrain_plugins.data.listings import list_items
from fvtrain_plugins.nano.plugin import Nano
from fvtrain_plugins.preprocessing import encoding, writer
from fvtrain_plugins.preprocessing.options import PreprocessOptions
from helpers import flags, quick
from made_data import noise_clip, noise_image, read_rows, tensor_in, write_clip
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


def test_latents_are_the_vaes_and_skipped_clips_are_listed(cli, pipeline):
    make_clips(5)
    Path("clips/1.mp4").write_bytes(Path("clips/1.mp4").read_bytes()[:300])
    write_clip("clips/2.mp4", noise_clip(0, frames=3))
    Path("clips/3.txt").unlink()
    printed = cli("preprocess", "clips", "--model", pipeline, *SHAPE, "--output", "data").err
    for reason in (
        "1.mp4: it cannot be read",
        "2.mp4: it is too short: 3 frames",
        "3.mp4: it has no caption",
    ):
        assert reason in printed
    assert len(Path("data/skipped.jsonl").read_text().splitlines()) == 3
    first, last = read_rows("data")
    assert list(first) == T2V_COLUMNS.split()
    assert (last["file_name"], last["caption"], last["num_frames"]) == ("4.mp4", "clip e", 2)
    pixels = torch.from_numpy(noise_clip(4)[:5]).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = AutoencoderKLWan.from_pretrained(pipeline / "vae").encode(pixels).latent_dist.mean[0]
    torch.testing.assert_close(torch.tensor(tensor_in(last, "vae_latent")), expected)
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
        {"metadata.csv": 'File Name,Caption\nvideos\\a b.mp4,"one, two"\n'},
        {"metadata.csv": 'My clips\npath,caption\na b.mp4,"one,\xa0two"\n'},
        {"videos.txt": "videos/a b.mp4\n", "prompt.txt": "one, two\n"},
        {"captions.json": '{"a b.mp4": "one, two"}'},
        {"captions.json": '{"a b": {"caption": "one, two", "tags": "x"}}'},
        {"videos/a b.mp4.txt": "one, two"},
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


@pytest.mark.parametrize("listed", ["caf\xe9.mp4", "cafe\u0301.mp4"])
@pytest.mark.parametrize("stored", ["caf\xe9.mp4", "cafe\u0301.mp4"])
def test_a_file_is_found_however_its_accents_are_encoded(listed, stored):
    write_files({stored: "it", "listing.csv": f"path,caption\n{listed},a\nno {listed},b"})
    actual, missing = list_items(Path("listing.csv"), text_only=False)
    assert actual.video.read_text() == "it" and missing.video == Path(f"no {listed}")


def test_it_resumes_and_refuses_another_job(cli, pipeline, monkeypatch):
    make_clips(5)
    monkeypatch.setattr(writer, "FEWEST_SHARDS", 2)
    arguments = ("preprocess", "clips", "--model", pipeline, *SHAPE, "--output")
    cli(*arguments, "whole")
    read = []

    def interrupted(path, part):
        read.append(path.stem)
        if read == ["0", "1", "2", "3"]:
            raise KeyboardInterrupt
        return open_footage(path, part)

    monkeypatch.setattr(encoding, "open_footage", interrupted)
    cli(*arguments, "data", status=130)
    parquet = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data"]
    assert "is not finished" in cli("check", "finetune", *flags(parquet), status=2).err
    cli(*arguments, "data")
    assert read[4:] == ["2", "3", "4"]
    assert read_rows("data") == read_rows("whole")
    assert "begun with another shape" in cli(*arguments, "data", "--frames", 9, status=2).err


@pytest.mark.slow
def test_ranks_share_prompts(cli):
    Path("prompts.txt").write_text("a red ring moving up\na blue disc moving left\n" * 300)
    on_ranks(2, command, "preprocess", "prompts.txt", "--recipe", "dmd", "--output", "two")
    cli("preprocess", "prompts.txt", "--recipe", "dmd", "--output", "one")
    assert read_rows("two") == read_rows("one")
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
    assert len(read_rows("data")) == 1


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"list.csv": "Clip,Caption\na.mp4,one\n"}, "but 'clip' names clips"),
        ({"list.jsonl": '{"source": "a.png", "prompt": "one"}'}, "but 'source' names clips"),
        ({"list.csv": "path,description\na.mp4,one\n"}, "no column named caption"),
        ({"list.csv": "path,caption\na.mp4,one\n,two\n"}, "line 3 names no file"),
        ({"list.txt": "a.mp4|one\nb.mp4|two\n"}, "is not just the name of one"),
        ({"list.txt": "a.mp4\nb.mp4\n", "prompt.txt": "one\n"}, "names 2 clips, but prompt.txt"),
        ({"list.toml": '[[datasets]]\nvideo_directory = "videos"\n'}, "is a configuration"),
    ],
)
def test_a_listing_is_never_taken_for_prompts(files, expected):
    write_files(files)
    with pytest.raises(UsageError, match=expected):
        list_items(Path(next(iter(files))), text_only=False)


def test_every_captioned_file_is_encoded_or_named_and_hidden_ones_are_neither(cli):
    for name in ("good.mp4", "latin.mp4", "odd.nut"):
        write_clip(f"clips/{name}", noise_clip(0), fps=6)
    for name in ("still.png", "other.webp"):
        noise_image(f"clips/{name}")
    captioned = ("good", "odd", "still", "other", "notes")
    write_files({f"clips/{stem}.txt": "a red disc moving up" for stem in captioned})
    write_files({"clips/latin.txt": "café".encode("latin-1"), "clips/notes.docx": "PK"})
    left = ("._good.mp4", "._good.txt", ".DS_Store", "Thumbs.db", "__MACOSX/a.mp4", "good.json")
    write_files({f"clips/{name}": b"\0\5\26\7" for name in left})
    printed = cli("preprocess", "clips", "--recipe", "finetune", "--output", "data")
    assert [row["file_name"] for row in read_rows("data")] == ["good.mp4", "odd.nut"]
    skipped = map(json.loads, Path("data/skipped.jsonl").read_text().splitlines())
    assert {Path(item["file"]).name: item["reason"].partition(":")[0] for item in skipped} == {
        "latin.mp4": "its caption cannot be read",
        "notes.docx": "it cannot be read",
        "other.webp": "it is a still, which needs --buckets or --frames 1",
        "still.png": "it is a still, which needs --buckets or --frames 1",
    }
    assert "       2  skipped: it is a still\n" in printed.out
    write_files({"data/._data_chunk_0.parquet": b"\0\5\26\7"})
    data = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data", "run.global_batch=2"]
    assert json.loads(cli("check", "finetune", *flags(data), "--json").out)["samples"] == 2


def test_a_call_from_python_needs_a_model_or_a_recipe():
    with pytest.raises(UsageError, match="either --model or --recipe"):
        PreprocessOptions(input=Path("clips"), output=Path("data"))


def test_a_thousand_clips_give_every_rank_work():
    items = [Item("a", Path(f"{number}.mp4")) for number in range(1000)]
    job = writer.DatasetWriter(items, Nano(), (6, 16, 16), 6.0, Path("data"))
    assert [number for shard in job.shards for number in shard] == list(range(1000))
    for ranks in (8, 64):
        shares = [sum(map(len, job.shards[rank::ranks])) for rank in range(ranks)]
        assert max(shares) <= 1.25 * min(shares)


def test_a_job_that_the_release_began_goes_on_in_its_own_shards(cli):
    make_clips(3)
    arguments = ("preprocess", "clips", "--recipe", "finetune", "--fps", 16, "--output", "data")
    cli(*arguments)
    whole, manifest = read_rows("data"), json.loads(Path("data/preprocess.json").read_text())
    del manifest["shard_items"]
    shutil.rmtree("data")
    write_files({"data/preprocess.json": json.dumps(manifest)})
    cli(*arguments)
    assert read_rows("data") == whole and len(list(Path("data").rglob("*.parquet"))) == 1


@pytest.mark.parametrize("source", ["clips", "listing.csv"])
@pytest.mark.parametrize("text_only", [False, True])
def test_the_releases_job_goes_on_though_its_captions_are_now_tidied(cli, source, text_only):
    make_clips(1)
    caption = "a\xa0clip"
    write_files(
        {"clips/0.txt": f"{caption}\n", "listing.csv": f"path,caption\nclips/0.mp4,{caption}"}
    )
    arguments = ("preprocess", source, "--recipe", "finetune", "--fps", 16, "--output", "data")
    arguments += ("--text-only",) * text_only
    cli(*arguments)
    name = "" if text_only else "0.mp4" if source == "clips" else "clips/0.mp4"
    released = {"items_sha256": hashlib.sha256(json.dumps([name, caption]).encode()).hexdigest()}
    manifest = Path("data/preprocess.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | released))
    cli(*arguments)
    assert [row["caption"] for row in read_rows("data")] == ["a clip"]
