"""`sample` loses no video, writes none that is useless, and ignores nothing that it is told."""

import errno
import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fvtrain import RunError, UsageError, write_file
from fvtrain.system.signals import interrupting
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling import growing, media, numbered
from fvtrain_plugins.sampling.growing import GrowingVideo
from fvtrain_plugins.sampling.options import SampleOptions
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.sample import sample
from fvtrain_plugins.sampling.source import open_role
from helpers import build, flags, train
from shallow import one_block

PROMPTS = ["a red disc moving left", "a blue ring moving up", "a green disc moving down"]
ASKED = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
SAMPLE = ["sample", one_block("dmd"), *ASKED, "--schedule", "F"]
LONG = ["sample", one_block("long_tuning"), *ASKED[:2], "--schedule", "F", "--output", "videos"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def frames_in(path):
    with av.open(str(path)) as file:
        return [frame.time for frame in file.decode(video=0)]


def before_call(monkeypatch, owner, name, number, action):
    """Run `action` before the call of that number, counted from 1."""
    calls, function = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, counted)


def interrupt():
    raise KeyboardInterrupt


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_two_jobs_in_one_folder_lose_no_video(cli, monkeypatch):
    """The second runs while the first is writing its second video."""
    other = [*SAMPLE, "--seed", 1, "--output", "both"]
    before_call(monkeypatch, media, "as_mp4", 2, lambda: cli(*other))
    cli(*SAMPLE, "--output", "both")
    both, alone = contents("both"), {}
    for seed in (0, 1):
        cli(*SAMPLE, "--seed", seed, "--output", seed)
        alone |= {
            (seed, p): Path(f"{seed}/0000{n}.mp4").read_bytes() for n, p in enumerate(PROMPTS)
        }
    entries = [json.loads(line) for line in both.pop("prompts.jsonl").splitlines()]
    assert {(entry["seed"], entry["prompt"]): both[entry["file"]] for entry in entries} == alone
    assert len(both) == len(entries) == 6


@pytest.mark.slow
def test_an_interrupted_job_is_finished_by_repeating_it(cli, monkeypatch):
    cli(*SAMPLE, "--batch", 2, "--output", "unbroken")
    for owner, name, number, failure, status in (
        (media, "as_mp4", 2, interrupt, 130),  # within a batch
        (numbered, "append_file", 3, fill_disk, 1),  # before the second video appears
        (numbered, "append_file", 6, fill_disk, 1),  # after the last has, but is not listed
    ):
        command = *SAMPLE, "--batch", 2, "--output", f"{name}_{number}"
        with monkeypatch.context() as patch:
            before_call(patch, owner, name, number, failure)
            cli(*command, status=status)
        cli(*command)
        assert contents(command[-1]) == contents("unbroken"), (name, number)


@pytest.mark.parametrize("change", ["seed", "deleted"])
def test_a_job_counts_only_on_its_own_videos(cli, monkeypatch, change):
    before_call(monkeypatch, media, "as_mp4", 2, interrupt)
    cli(*SAMPLE, "--output", "videos", status=130)
    if change == "deleted":
        Path("videos/00000.mp4").write_text("another video")
    cli(*SAMPLE, "--seed", int(change == "seed"), "--output", "videos")
    assert len(list(Path("videos").glob("*.mp4"))) == 4


def test_a_full_disk_leaves_no_half_line_in_the_list():
    numbered._append(Path("list"), {"file": "first"})
    with pytest.raises(OSError, match="list"), files_of_at_most(25):
        numbered._append(Path("list"), {"file": "second"})
    assert Path("list").read_text() == '{"file": "first"}\n'


def test_ranks_share_the_videos(cli, monkeypatch):
    cli(*SAMPLE, "--output", "alone")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        cli(*SAMPLE, "--output", "both")
    alone, both = (sorted(map(Path.read_bytes, Path(f).glob("*.mp4"))) for f in ("alone", "both"))
    assert both == alone


def test_the_function_makes_the_commands_videos(cli):
    cli(*SAMPLE, "--output", "command")
    sample(
        SampleOptions(source=one_block("dmd"), prompts=PROMPTS, schedule="F", output=Path("call"))
    )
    assert contents("call") == contents("command")
    with pytest.raises(UsageError, match="prompts must be a list"):
        SampleOptions(source="dmd", prompts=PROMPTS[0], output=Path("letters"))


def test_a_file_of_prompts_is_not_taken_for_the_list(cli):
    write_file(Path("prompts.jsonl"), '{"prompt": "a red disc moving left"}\n')
    printed = cli("sample", "dmd", "--prompts", "prompts.jsonl", "--output", ".", status=2).err
    assert "prompts.jsonl exists and is not the list" in printed


@pytest.mark.slow
def test_an_interrupted_long_video_keeps_its_frames_for_good(cli, monkeypatch):
    for frames in (6, 12):
        with monkeypatch.context() as patch:
            before_call(patch, Request, "continued", frames // 6 + 1, interrupt)
            assert ".part.mp4" in cli(*LONG, "--frames", 100, status=130).err
    cli(*LONG, "--frames", 20)
    lengths = {path.name: len(frames_in(path)) for path in Path("videos").glob("*.mp4")}
    assert lengths == {"00000.part.mp4": 6, "00001.part.mp4": 12, "00000.mp4": 20}
    assert frames_in("videos/00000.mp4") == pytest.approx([n / 6 for n in range(20)])
    with av.open("videos/00000.mp4") as file:
        assert (file.streams.video[0].frames, file.metadata["title"]) == (20, PROMPTS[0])


def test_a_signal_in_the_middle_of_a_write_repeats_no_frame(monkeypatch):
    video, append_file = GrowingVideo(Path(), 0), growing.append_file

    def signalled(*arguments):
        monkeypatch.setattr(growing, "append_file", append_file)
        append_file(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(growing, "append_file", signalled)
    made = 0
    with pytest.raises(KeyboardInterrupt), interrupting(), video.appending(6, "") as append:
        while made < 600:
            made += 6
            append(torch.zeros(3, 6, 16, 16))
    assert len(frames_in(video.path)) == made


def test_a_growing_video_plays_at_any_moment_and_on_a_full_disk():
    video, noise = GrowingVideo(Path(), 0), torch.rand(3, 6, 16, 16)
    with pytest.raises(OSError, match=r"00000\.part\.mp4"), video.appending(6, "") as append:
        while not video.path:
            append(noise)
        after_a_kill = len(frames_in(video.path))
        with files_of_at_most(4 * video.path.stat().st_size):
            for _ in range(100):
                append(noise)
    assert 0 < after_a_kill < len(frames_in(video.path))
    with pytest.raises(OSError, match="too large"), files_of_at_most(2000):
        video.copy_to(Path("whole.mp4"))


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """The overrides for a model whose weights are finite, so that it loads, but which overflows."""
    folder = shutil.copytree(
        Path(one_block("dmd")).parents[1] / "weights", tmp_path_factory.mktemp("overflow") / "model"
    )
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["blocks.0.attn1.to_v.weight"].fill_(1e38)
    save_file(weights, path)
    return [f"plugins.wan.model={folder}"]


@pytest.mark.parametrize(
    "command",
    [
        ["sample", *ASKED],
        ["sample", *ASKED, "--vbench"],
        ["sample", *ASKED, "--frames", 12, "--set", "plugins.sampler.chunk_frames=2"],
        ["eval", "--schedule", "F", "--samples", 48],
        ["teacher-videos", "--prompts", "prompts.txt", "--steps", 1],
    ],
)
def test_nothing_is_made_of_a_model_that_is_not_finite(cli, damaged, command):
    Path("prompts.txt").write_text(PROMPTS[0])
    printed = cli(
        command[0], one_block("dmd"), *command[1:], *flags(damaged), "--output", "out", status=2
    )
    assert "latents are not finite: the model has overflowed" in printed.err
    assert not [path for path in Path("out").rglob("*") if path.suffix in (".mp4", ".parquet")]


def test_validation_stops_a_run_whose_model_is_not_finite(damaged):
    validation = "plugins.validation={enabled=true, prompts=['a red disc moving left']}"
    with pytest.raises(RunError, match="latents are not finite"):
        train(one_block("dmd"), "run", *damaged, validation)


def test_a_weight_that_is_no_longer_finite_is_named():
    run = build(one_block("finetune"))
    run.roles["student"].module.get_parameter("proj_out.bias").data[0] = torch.nan
    with pytest.raises(RunError, match=r"proj_out\.bias of 'student'"):
        Request.of(run, PROMPTS, seed=0).latents(sampler_of(run).sampler, "F")


def test_pixels_that_are_not_finite_are_not_written():
    with pytest.raises(RunError, match="not finite"):
        media.write_video(Path("0.mp4"), torch.full((3, 1, 16, 16), torch.inf), 6)
    assert not Path("0.mp4").exists()


@pytest.mark.slow
def test_a_student_takes_an_image_only_if_it_has_learned_to(cli):
    Path("prompts.txt").write_text(PROMPTS[0])
    Image.new("RGB", (16, 16), "red").save("start.png")
    short = "run={steps=1, global_batch=1, critic_updates=1}", "plugins.prompts.path=prompts.txt"
    train(one_block("i2v_dmd"), "run", *short, "!plugins.wan.images")
    command = "sample", "run", *ASKED[:2], "--output", "videos"
    assert "saw no images" in cli(*command, "--image", "start.png", status=2).err
    cli(*command)
    cli(*command, "--image", "start.png", "--set", "plugins.wan.images=first")


COMMANDS = {
    "sample": ASKED,
    "eval": [],
    "export": [],
    "teacher-videos": ["--prompts", "prompts.txt"],
}


@pytest.mark.parametrize(
    ("commands", "key", "value"),
    [
        (COMMANDS, "run.seed", 1),
        (COMMANDS, "checkpoint.every", 1),
        (COMMANDS, "roles.student.lr", 0.1),
        (COMMANDS, "plugins.dmd.guidance", 2),
        (COMMANDS, "plugins.scores.teacher_steps", 2),
        (COMMANDS, "plugins.vsa.linear_steps", 2),
        (["sample", "eval"], "plugins.wan.roles.critic.weights", "false"),
        (["sample"], "plugins.sampler.negative_prompt", "dull"),
        (["teacher-videos"], "plugins.sampler.guidance", 2),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(cli, commands, key, value):
    Path("prompts.txt").write_text(PROMPTS[0])
    for command in commands:
        options = *COMMANDS[command], "--set", f"{key}={value}", "--output", "out"
        printed = cli(command, one_block("dmd"), *options, status=2).err
        assert f"--set {key} would have no effect on `{command}`" in printed


def test_weights_for_a_misspelt_role_are_refused(cli):
    write_file(Path("mine.toml"), 'extends = "dmd"\n[plugins.wan.roles.studnet]\nweights = false')
    assert "'student'" in cli("sample", "mine.toml", *ASKED, "--output", "out", status=2).err


def test_a_roles_placement_is_taken_from_the_command_line():
    offload = ["roles.teacher.offload=true"]
    run, _ = open_role("teacher-videos", one_block("dmd"), False, offload, "teacher")
    assert [run.roles[name].options.offload for name in ("student", "teacher")] == [False, True]
