"""`fvtrain sample --vbench`."""

import json
import shutil
from pathlib import Path

import av
import pytest
from safetensors.torch import load_file, save_file

from fvtrain import UsageError
from fvtrain_plugins.sampling import vbench
from fvtrain_plugins.sampling.options import SampleOptions
from processes import command, on_ranks
from shallow import one_block

SHORT = ["In a still frame, a cat.", "a  dog: 100% (猫)", "In a still frame, a cat."]
LONG = [f"a {colour} disc moving left" + " the" * 80 for colour in ("red", "blue", "green")]


@pytest.fixture
def arguments():
    Path("short.txt").write_text("\n".join(SHORT))
    Path("long.txt").write_text("\n".join(LONG))
    return [
        "sample",
        one_block("dmd"),
        "--vbench",
        "--prompts",
        "short.txt",
        "--extended",
        "long.txt",
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_videos_are_named_by_the_short_prompts_and_made_from_the_long(cli, arguments):
    cli(*arguments, "--output", "videos")
    made = contents("videos")
    assert made.keys() == {f"{prompt}-{index}.mp4" for prompt in SHORT for index in range(5)}
    assert len(set(made.values())) == 10
    with av.open(f"./videos/{SHORT[0]}-3.mp4") as container:
        assert container.metadata["title"] == LONG[0]


@pytest.mark.slow
def test_it_resumes_at_any_number_of_ranks_with_the_same_videos(cli, arguments):
    cli(*arguments, "--output", "one")
    on_ranks(2, command, *arguments, "--output", "two")
    assert contents("two") == contents("one")
    for path in sorted(Path("two").iterdir())[::4]:
        path.unlink()
    assert "3 videos made; 10 of 10" in cli(*arguments, "--output", "two").out
    assert contents("two") == contents("one")


def test_the_tools_own_list_gives_flicker_prompts_more_videos(cli):
    entries = [
        {"prompt_en": "a wall", "dimension": ["temporal_flickering"]},
        {"prompt_en": "a cat", "dimension": ["color"], "auxiliary_info": {"color": "red"}},
    ]
    Path("info.json").write_text(json.dumps(entries))
    cli(
        "sample",
        one_block("dmd"),
        "--vbench",
        "--prompts",
        "info.json",
        "--output",
        "v",
        "--batch",
        30,
    )
    counts = {"a wall": 25, "a cat": 5}
    assert contents("v").keys() == {f"{p}-{i}.mp4" for p, n in counts.items() for i in range(n)}


@pytest.mark.slow
def test_a_folder_is_never_finished_by_another_job(cli, arguments):
    cli(*arguments, "--output", "videos", "--batch", 10)
    for change, expected in (
        (["--seed", 1], "another seed"),
        (["--schedule", "F"], "another schedule"),
        (["--set", "plugins.wan.model=fvtrain_plugins:nano/weights"], "another model"),
        (["--extended", "short.txt"], "another list of prompts"),
        (["--set", "precision.compute=bfloat16"], "another compute type"),
    ):
        assert expected in cli(*arguments, "--output", "videos", *change, status=2).err


def test_options_of_the_models_plugins_are_recorded(cli, arguments):
    options = *arguments[:3], "--prompt", "a", "--batch", 5, "--schedule", "F", "--output", "videos"
    cli(*options, "--set", "plugins.vsa.sparsity=0.5")
    printed = cli(*options, "--set", "plugins.vsa.sparsity=0.8", status=2).err
    assert "another plugins.vsa.sparsity" in printed


@pytest.mark.parametrize(
    ("part", "weight", "expected"),
    [("vae", "decoder.conv_out.bias", "VAE"), ("text_encoder", "shared.weight", "text encoder")],
)
def test_the_networks_around_the_model_are_recorded(cli, pipeline, part, weight, expected):
    (path,) = shutil.copytree(pipeline, Path("model")).glob(f"{part}/*.safetensors")
    wan = "wan={model='model', frames=1, height=16, width=16}"
    Path("recipe.toml").write_text(f"[plugins]\n{wan}\nsampler.steps=1")
    options = (
        "sample",
        "recipe.toml",
        "--vbench",
        "--prompt",
        "a",
        "--batch",
        5,
        "--output",
        "videos",
    )
    cli(*options)
    tensors = {name: tensor + (name == weight) for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    assert f"another {expected}" in cli(*options, status=2).err


def test_of_two_jobs_that_begin_a_folder_together_one_has_it(cli, arguments, monkeypatch):
    options = *arguments[:3], "--prompt", "a", "--batch", 5, "--schedule", "F", "--output"
    encode = vbench.as_mp4

    def after_another_job(*video):
        monkeypatch.setattr(vbench, "as_mp4", encode)
        cli(*options, "videos", "--seed", 1)
        return encode(*video)

    monkeypatch.setattr(vbench, "as_mp4", after_another_job)
    assert "another seed" in cli(*options, "videos", status=2).err
    for draft in (".a-1.mp4.part", ".a-2.mp4.lock"):  # as a kill leaves them
        Path("videos", draft).touch()
    assert "0 videos made" in cli(*options, "videos", "--seed", 1).out
    cli(*options, "alone", "--seed", 1)
    assert contents("videos") == contents("alone")


def test_what_the_tool_would_misread_is_refused(cli, arguments):
    def refusal(*more):
        return cli(*arguments, "--output", "videos", *more, status=2).err

    Path("slash.txt").write_text("../a\nb\nc")
    Path("two.txt").write_text("a\nb")
    assert "slash" in refusal("--prompts", "slash.txt")
    assert "too long for a file's name" in refusal("--prompts", "long.txt")
    assert "one for each of the 3" in refusal("--extended", "two.txt")
    Path("videos").mkdir()
    Path("videos/old.mp4").touch()
    assert "already holds other videos" in refusal()
    Path("videos/notes.txt").touch()
    assert "videos alone" in refusal()


def test_python_callers_cannot_extend_prompts_without_vbench():
    with pytest.raises(UsageError, match="--extended goes with --vbench"):
        SampleOptions(source="run", prompts=["a"], output=Path("out"), extended=Path("long.txt"))
