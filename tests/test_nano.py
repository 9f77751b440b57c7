"""Nano's judge, its shipped weights, and the commands that show them."""

import json
import re
from pathlib import Path

import av
import pytest
import torch
from PIL import Image

from fvtrain import load_recipe
from fvtrain_plugins.nano import judge, world
from helpers import MAIN, ROOT, V4, flags, quick, train
from shallow import shallow

SCENES = world.SCENES * 20
NANO = ROOT / "plugins" / "fvtrain_plugins" / "nano"
FEW_SAMPLES = ("run={steps=2, global_batch=1, critic_updates=1}", "plugins.ema.start=0")
STOPS_ONCE = """
from fvtrain import hookimpl

class Stop:
    kind = "observer"

    @hookimpl
    def after_step(self, run):
        run.stop_requested = True
"""


def score(videos, scenes):
    return judge.summarise(judge.measure(videos, scenes), scenes)


@pytest.fixture(scope="module")
def real():
    chance = torch.rand(len(SCENES), 3, generator=torch.Generator().manual_seed(0))
    return world.decode(world.encode(world.film(SCENES, chance)))


def test_real_videos_pass(real):
    scores = score(real, SCENES)
    assert scores["pass"] == 1
    assert scores["error"] < 0.003
    assert scores["diversity"] == pytest.approx(1, abs=0.06)


SPOILT = {
    "static": lambda videos: videos[:, :, :1].expand_as(videos),
    "wrong colour": lambda videos: videos.roll(1, 1),
    "white": lambda videos: videos.amax(1, keepdim=True).expand_as(videos),
    "noise": lambda videos: torch.rand_like(videos) * 2 - 1,
    "backwards": lambda videos: videos.flip(2),
    "sideways": lambda videos: videos.transpose(3, 4),
    "wrong shape": lambda videos: videos.unflatten(0, (-1, 2, 4)).flip(1).flatten(0, 2),
    "two blobs": lambda videos: torch.maximum(videos, videos.roll((8, 8), (3, 4))),
    "black": lambda videos: torch.full_like(videos, -1),
}


@pytest.mark.parametrize("spoil", SPOILT)
def test_spoilt_videos_fail(real, spoil):
    assert score(SPOILT[spoil](real[:96]), SCENES[:96])["pass"] == 0


def test_videos_that_are_all_alike_pass_but_have_no_diversity(real):
    scores = score(real[:24].repeat(4, 1, 1, 1, 1), SCENES[:96])
    assert (scores["pass"], scores["diversity"]) == (1, 0)


def test_error_is_relative_to_the_shapes_energy(real):
    assert score((real + 1) * 0.7 - 1, SCENES)["error"] == pytest.approx(0.3**2, abs=0.005)


@pytest.mark.slow
def test_glides_shipped_weights_are_good(cli):
    scores = json.loads(cli("eval", MAIN, *flags(V4), "--json", "--samples", 240).out)
    assert list(scores) == ["FFFF", "FPPP", "F--F", "F"]
    ends = ("", "_low", "_high")
    judged = [name + end for name in ("pass", "error", "diversity") for end in ends]
    assert list(scores["F"]) == [*judged, "tflop", "seconds"]
    assert scores["FFFF"]["pass"] > 0.95
    assert scores["FFFF"]["diversity"] > 0.8
    assert scores["FFFF"]["error"] < scores["F"]["error"]


@pytest.mark.slow
def test_the_shipped_predictor_is_as_good_as_full_for_less_than_skipping_steps(cli):
    full, predicted, skipping, one = json.loads(
        cli("eval", MAIN, "--json", "--samples", 240).out
    ).values()
    assert full["distance"] < 0.022 and predicted["diversity"] > 0.85
    assert predicted["distance"] < min(1.1 * full["distance"], 0.6 * one["distance"])
    for part in ("texture_still", "texture_fresh"):
        assert 0.8 < predicted[part] / full[part] < 1.25
    assert predicted["moves"] > skipping["moves"] - 0.03
    assert predicted["tflop"] < skipping["tflop"]


def decode(path):
    with av.open(str(path)) as container:
        frames = [
            torch.from_numpy(frame.to_ndarray(format="rgb24"))
            for frame in container.decode(video=0)
        ]
    return torch.stack(frames).permute(3, 0, 1, 2) / 127.5 - 1


def test_sample_writes_videos_that_show_their_prompts(cli):
    Path("prompts.txt").write_text("\n".join(scene.caption for scene in SCENES[:48]))
    cli(
        "sample",
        MAIN,
        *flags(V4),
        "--prompts",
        "prompts.txt",
        "--schedule",
        "FFFF",
        "--batch",
        24,
        "--output",
        "videos",
    )
    videos = torch.stack([decode(path) for path in sorted(Path("videos").glob("*.mp4"))])
    assert score(torch.nn.functional.avg_pool3d(videos, (1, 8, 8)), SCENES[:48])["pass"] > 0.9


@pytest.mark.slow
def test_sample_takes_any_prompt_says_what_it_does_and_keeps_earlier_videos(cli):
    train(shallow(MAIN), "run", *FEW_SAMPLES, "roles.student.lr=0.01")
    command = ("sample", "run", "--prompt", "../a red 猫", "--output", "videos")
    said = cli(*command).err
    assert "does not know the words 猫" in said
    assert "EMA weights of student, EMA weights of predictor" in said
    cli(*command)
    assert "raw weights of student" in cli(*command, "--raw").err
    cli(*command, "--seed", 1)
    cli(*command, "--schedule", "FPPF")
    first, again, *others = (decode(f"videos/0000{number}.mp4") for number in range(5))
    assert torch.equal(first, again)
    assert not any(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("source", "schedule", "expected"),
    [
        (MAIN, "PFFF", "must be F, then"),
        (MAIN, "FXF", "must be F, then"),
        (MAIN, "FFFFF", "at most the model's 4 steps"),
        ("self_forcing_dmd", "FP", "needs a Predictor"),
        ("absent", "F", "no run folder"),
        (".", "F", "holds no checkpoint"),
    ],
)
def test_sample_refuses(cli, source, schedule, expected):
    assert (
        expected
        in cli(
            "sample", source, "--prompt", "x", "--schedule", schedule, "--output", "v", status=2
        ).err
    )


@pytest.mark.slow
def test_the_main_job_ends_with_a_table_videos_and_a_sheet(cli):
    closing = "plugins.before_after={enabled=true, samples=48, teacher_steps=2}"
    overrides = quick(*FEW_SAMPLES, closing)
    printed = cli(shallow(MAIN), *flags(overrides), "--output", "run").out
    scores = json.loads(Path("run/samples/scores.json").read_text())
    before, after = (scores[when]["FPPP"] for when in ("before", "after"))
    (row,) = (line for line in printed.splitlines() if line.startswith("1 step + 3 by the Pred"))
    cost = after["tflop"] / scores["after"]["FFFF"]["tflop"]
    shown = [float(cell) for cell in re.findall(r"[\d.]+(?:e-?\d+)?", row.partition("(FPPP)")[2])]
    headline = ("distance", "texture", "moves", "diversity")
    expected = [round(100 * cost), *(each[name] for name in headline for each in (before, after))]
    assert shown == pytest.approx(expected, rel=0.005, abs=0.001)
    for when, source in (("before", shallow(MAIN)), ("after", "run")):
        evaluated = json.loads(cli("eval", source, "--json", "--samples", 48).out)
        for name in ("error", "error_low", "diversity_high"):
            assert scores[when]["FPPP"][name] == pytest.approx(evaluated["FPPP"][name], rel=1e-5)
    names = {path.stem.rpartition("_")[0] for path in Path("run/samples").glob("*.mp4")}
    assert names == {"teacher"} | {f"{s}_{when}" for s in scores["after"] for when in scores}
    assert len(Image.open("run/samples/contact_sheet.png").getcolors(10**6)) > 500
    assert Image.open("run/samples/animation.png").n_frames == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "folder"),
    [("glide", "weights"), ("swerve", "swerve_weights"), ("weave", "weave_weights")],
)
def test_remade_weights_have_the_shipped_form_and_train(cli, world, folder):
    distilling = load_recipe(f"{'nano' if world == 'glide' else world}/self_forcing_dmd").values
    assert distilling["plugins"]["ema"]["start"] < distilling["run"]["steps"]  # its EMA is shipped
    short = flags(["run.steps=3", "run.global_batch=1", "plugins.ema.start=0"])
    command = ["remake-nano", "--world", world, "--output", "nano", *short]
    Path("stop.py").write_text(STOPS_ONCE)
    stopped = cli(*command, "--set", "plugins.stop.plugin_file=stop.py:Stop", status=130)
    assert "repeat the remake-nano command" in "".join(stopped)
    cli(*command)
    remade = Path("nano", folder)
    listings = [{p.relative_to(f) for p in f.rglob("*")} for f in (NANO / folder, remade)]
    assert listings[0] == listings[1]
    own = [f"model={remade}", f"roles.student.weights={remade}/self_forcing_dmd.pt"]
    init = f"plugins.predictor_v4.init={remade}/predictor.safetensors"
    weights = [init, *(f"plugins.wan.{key}" for key in own)]
    assert train(MAIN, "run", *FEW_SAMPLES, *weights, "checkpoint.enabled=false").step == 2
