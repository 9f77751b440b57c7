"""`fvtrain eval` and validation, on a stock pipeline with small feature models."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import fvtrain
from fvtrain import UsageError
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.checking import downloads_of
from fvtrain_plugins.evaluation.cost import count_flops
from fvtrain_plugins.evaluation.cost_chart import cost_chart
from fvtrain_plugins.evaluation.features import Dino, Siglip
from fvtrain_plugins.evaluation.scores import evaluate
from fvtrain_plugins.nano.plugin import Nano
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_for_scoring, open_source
from helpers import MAIN, PLAIN_FORM, build, flags, plugin, quick, read_log, train
from made_data import SMALL_STEP, noise_clip, shorten_judge, write_clip
from processes import command, on_ranks
from shallow import one_block

pytestmark = pytest.mark.slow

PROMPTS = ["a cat runs", "a dog runs", "a bird", "a fish moving up", "a red cat"]
QUICK_TEACHER = "plugins.scores.teacher_steps=2"
DECODER = "decoder.conv_out.weight"
WITH_INTERVALS = {
    "kernel_distance",
    "kernel_distance_of_changes",
    "detail",
    "detail_of_changes",
    "paired_distance",
    "diversity",
    "motion",
    "consistency",
    "prompt_match",
    "prompt_first",
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pipeline):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    model = f"plugins.wan={{model='{pipeline}', frames=5}}"
    own = ["plugins.nano.enabled=false", f"plugins.prompts.path={folder / 'prompts.txt'}"]
    train("dmd", folder / "run", model, *own, "run.steps=1", "roles.student.lr=0.02", SMALL_STEP)
    return folder


@pytest.fixture
def arguments(trained, features):
    prompts = ["--prompts", trained / "prompts.txt", "--samples", 10, "--output", "out"]
    return ["eval", trained / "run", *prompts, *flags(features), "--json"]


def repeatable(rows):
    return {(row, n): v for row, item in rows.items() for n, v in item.items() if n != "seconds"}


def stored(number):
    return json.loads(Path(f"out/eval_{number:03d}.json").read_text())["scores"]


def test_it_scores_a_stock_pipeline_alike_on_one_rank_and_two(cli, arguments):
    arguments += ["--limit", 3, "--samples", 6, "--set", "plugins.scores.teacher_steps=1"]
    rows = json.loads(cli(*arguments).out)
    assert list(rows) == ["FF", "F", "teacher"] and rows == stored(0)
    named = {name + end for name in WITH_INTERVALS for end in ("", "_low", "_high")}
    assert rows["F"].keys() == named | {"tflop", "seconds"}
    assert all(np.isfinite(value) for value in repeatable(rows).values())
    assert rows["FF"]["paired_distance"] == pytest.approx(0, abs=1e-9)
    assert rows["F"]["paired_distance_low"] > 0
    assert rows["FF"]["tflop"] == pytest.approx(2 * rows["F"]["tflop"])
    assert "kernel_distance" in ElementTree.parse("out/eval_000.svg").find("{*}text").text

    for number, layout in enumerate(([], ["parallel.shard=2"], ["parallel.sequence=2"]), 1):
        own = flags([f"plugins.scores.cache=cache_{number}", *layout])
        on_ranks(2, in_small_batches, *arguments, *own)
        assert repeatable(stored(number)) == pytest.approx(repeatable(rows), rel=1e-3, abs=1e-6)


def assert_only_rank_0_decodes(source, frames, layout):
    counts, decode = [], Nano.decode

    def counted(nano, latents):
        counts.append(len(latents) * latents.shape[2])
        return decode(nano, latents)

    with pytest.MonkeyPatch.context() as patch:
        shorten_judge(patch)
        patch.setattr(Nano, "decode", counted)
        run = open_for_scoring(source, False, layout, by_features=False)
        run.ranks.connect()
        run.call("setup")
        evaluate(run, ["F"], 4, frames=frames)
    assert sum(counts) == (4 * (frames or 6) if run.is_main else 0)


@pytest.mark.parametrize("frames", [None, 12])
@pytest.mark.parametrize("layout", [[], ["parallel.sequence=2"]], ids=["no share", "a sequence"])
def test_a_rank_that_reports_nothing_decodes_nothing(on_two_ranks, layout, frames):
    on_two_ranks(assert_only_rank_0_decodes, one_block("self_forcing_dmd"), frames, layout)


def in_small_batches(*arguments):
    """So that both ranks have work, but not in every turn."""
    from fvtrain_plugins.evaluation import scores

    scores.EVAL_BATCH = 2
    command(*arguments)


def test_the_teachers_features_are_cached_until_anything_changes(cli, few, monkeypatch):
    sampled = []
    latents = Request.latents

    def counted(request, sampler, schedule):
        sampled.append(sampler.denoiser.name)
        return latents(request, sampler, schedule)

    monkeypatch.setattr(Request, "latents", counted)

    def teacher_batches(*more):
        sampled.clear()
        rows = json.loads(cli(*few, *more).out)
        return sampled.count("teacher"), repeatable(rows)

    count, first = teacher_batches()
    assert count == 2 and teacher_batches() == (0, first)
    next(Path("cache").iterdir()).write_bytes(b"cut short")
    assert teacher_batches() == (1, first)
    student = few[1] / "latest" / "student.safetensors"
    for change in (
        ["--seed", 1],
        ["--set", "plugins.scores.teacher_guidance=2"],
        ["--set", "plugins.scores.dino_size=14"],
        ["--set", "plugins.sampler.negative_prompt=dull"],
        ["--set", f"plugins.wan.roles.teacher.weights={student}"],
    ):
        count, changed = teacher_batches(*change)
        assert count == 2 and changed != first, change


def test_a_judge_with_only_score_is_refused_before_any_sampling():
    run = open_source(one_block("dmd"))  # never set up, so it could not sample
    run.services["judge"] = SimpleNamespace(prompts=PROMPTS, score=lambda videos, prompts: {})
    with pytest.raises(UsageError, match=r"needs `measure\(.*`summarise\("):
        evaluate(run, ["F"], 10)


def write_clips(count=5):
    for number in range(count):
        write_clip(f"clips/{number}.mp4", noise_clip(number) // (number + 1))
        Path(f"clips/{number}.txt").write_text(PROMPTS[number])


def test_clips_are_the_reference_and_bring_their_captions(cli, trained, features):
    write_clips()
    Path("clips/4.mp4").write_text("no video")
    cli("export", trained / "run", "--output", "export")
    printed = cli(
        "eval", "export", "--prompts", trained / "prompts.txt", *flags(features), status=2
    )
    assert "holds no teacher" in printed.err

    by_clips = ["eval", "export", "--clips", "clips", "--samples", 10, *flags(features), "--json"]
    by_clips += ["--schedule", "F"]
    printed = cli(*by_clips, "--output", "out")
    assert "1 clips are left out, such as 4.mp4" in printed.err
    record = json.loads(Path("out/eval_000.json").read_text())
    assert list(record["inputs"]["clips_left_out"]) == ["4.mp4"]
    assert "Without 20%" in cli(*by_clips, "--set", "plugins.scores.max_left_out=0.1", status=2).err
    write_clip("clips/4.mp4", noise_clip(4, 9, 96, 16))
    assert "4.mp4: the crop" in cli(*by_clips).err
    frames = [noise_clip(number)[:5] // (number + 1) / 255 for number in range(4)]
    motion = np.abs(np.diff(frames, axis=1)).mean()
    assert json.loads(printed.out)["clips"]["motion"] == pytest.approx(motion, rel=1e-4)
    Path("clips/3.txt").unlink()
    printed = cli("eval", "export", "--clips", "clips", *flags(features), status=2)
    assert "four or more usable clips" in printed.err


def test_a_plugin_can_supply_the_features(cli, trained):
    own = [plugin("colour", "MeanColour"), "plugins.scores={siglip=false, cache='cache'}"]
    options = ["eval", trained / "run", "--prompts", trained / "prompts.txt", "--limit", 2]
    options += ["--samples", 4]
    options += [*flags([*own, QUICK_TEACHER]), "--output", "out"]
    table = cli(*options).out
    assert "kernel_distance" in table and " to " in table and "prompt_match" not in table
    assert "has no effect" in cli(*options, "--set", "plugins.scores.dino_size=14", status=2).err


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (["--samples", 9], "at least 10"),
        (["--samples", 30_000], "at most 20,000"),
        (["--limit", 1], "two or more prompts"),
        (["--against", "FFF"], "at most the model's 2 steps"),
        (["--schedule", "F/FF"], "bidirectional"),
        (["--set", "plugins.scores.dino=/absent"], "does not exist"),
        (["--set", "plugins.wan.frames=1"], "more than one frame"),
    ],
)
def test_what_cannot_be_scored_is_refused(cli, arguments, more, expected):
    assert expected in cli(*arguments, *more, status=2).err


def test_a_model_with_no_judge_needs_prompts_and_the_right_networks(cli, arguments, features):
    assert "give --prompts" in cli(*arguments[:2], status=2).err
    swapped = features[1].replace("scores.siglip", "scores.dino")
    assert "where a dinov2 is needed" in cli(*arguments, "--set", swapped, status=2).err


def test_results_are_kept_in_the_run_folder(cli, monkeypatch):
    shorten_judge(monkeypatch)
    train(one_block(MAIN), "run", "run.steps=1", SMALL_STEP)
    for seed in (0, 1):
        rows = json.loads(cli("eval", "run", "--samples", 4, "--seed", seed, "--json").out)
        record = json.loads(Path(f"run/eval/eval_00{seed}.json").read_text())
        assert (record["scores"], record["step"], record["options"]["seed"]) == (rows, 1, seed)
    shutil.rmtree("run/eval")
    Path("run/eval").touch()
    printed = cli("eval", "run", "--samples", 4, status=2)
    assert "--output" in printed.err and not printed.out


def test_scores_that_cannot_be_stored_are_printed_and_fail_the_command(cli, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_room)
    options = ["--samples", 48, "--schedule", "F", "--output", "out", "--json"]
    printed = cli("eval", one_block("dmd"), *options, status=1)
    assert "not stored" in printed.err and "error" in json.loads(printed.out)["F"]
    assert list(Path("out").iterdir()) == []


def edited(folder, part, name, change):
    """A copy of `folder`, in which one tensor has changed."""
    shutil.copytree(folder, copy := Path(f"edited_{len(list(Path().glob('edited_*')))}"))
    path = next((copy / part).glob("*.safetensors"))
    tensors = load_file(path)
    save_file(tensors | {name: change(tensors[name])}, path, {"format": "pt"})
    return f"./{copy}"


def with_config(folder, part, **entries):
    shutil.copytree(folder, copy := Path(f"configured_{part}"))
    path = copy / part / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return f"./{copy}"


@pytest.fixture
def few(arguments):
    quickly = flags(["plugins.scores.teacher_steps=1", "plugins.scores.siglip=false"])
    return [*arguments, "--limit", 2, "--samples", 4, "--schedule", "F", *quickly]


def test_images_for_a_text_model_are_refused_unless_they_are_to_be_ignored(cli, few):
    Path("listed.csv").write_text("prompt,image\na cat,cat.png\na dog,dog.png\n")
    assert "--ignore-images" in cli(*few, "--prompts", "listed.csv", status=2).err
    assert "F" in json.loads(cli(*few, "--prompts", "listed.csv", "--ignore-images").out)


def test_no_cached_reference_outlives_what_it_was_made_from(cli, few, pipeline, features):
    def teachers_row(*overrides):
        return json.loads(cli(*few, *flags(overrides)).out)["teacher"]

    first, dino = teachers_row(), features[0].partition("=")[2]
    one, other = Path("cache").iterdir()
    one.write_bytes(other.read_bytes())
    other.write_bytes(other.read_bytes()[:-8] + bytes(8))
    assert teachers_row() == first
    for change in (
        f"plugins.wan.model={edited(pipeline, 'vae', DECODER, lambda weight: weight * 3)}",
        f"plugins.wan.model={with_config(pipeline, 'transformer', eps=0.5)}",
        f"plugins.scores.dino={with_config(dino, '', layer_norm_eps=0.5)}",
    ):
        assert teachers_row(change) != first, change


def test_no_score_comes_from_values_that_are_not_finite(cli, few, pipeline, features):
    dino = features[0].partition("=")[2]
    for key, folder, part, name, culprit in (
        ("wan.model", pipeline, "vae", DECODER, "VAE"),
        ("scores.dino", dino, "", "layernorm.weight", "plugins.scores.dino"),
        ("wan.roles.teacher.model", pipeline, "transformer", "proj_out.bias", "teacher"),
    ):
        broken = edited(folder, part, name, lambda weight: weight * torch.nan)
        printed = cli(*few, "--set", f"plugins.{key}={broken}", status=1 if part == "vae" else 2)
        assert "finite" in printed.err and culprit in printed.err.splitlines()[-1]
    assert not list(Path().glob("out/*")) and not list(Path().glob("cache/*"))


def test_the_chart_puts_dearer_to_the_right_and_worse_higher_and_keeps_text_as_text():
    rows = {"FF": {"<b>": 0.1, "tflop": 2.0}, "F": {"<b>": 0.3, "tflop": 1.0}}
    chart = ElementTree.fromstring(cost_chart(rows))
    dear, cheap = ({n: float(v) for n, v in c.items()} for c in chart.findall(".//{*}circle"))
    assert dear["cx"] > cheap["cx"] and dear["cy"] > cheap["cy"]
    assert chart.find("{*}text").text == "<b>"


@pytest.mark.parametrize("schedule", ["FFFF", "F--F/FPPP"])
def test_tflop_is_what_pytorch_counts(schedule):
    run = build(one_block(MAIN), PLAIN_FORM)
    request = Request.of(run, ["a red disc moving up"], 0)
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mapping = {attention: lambda query, key, *_, **__: 4 * np.prod(query) * key[2]}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        request.latents(sampler_of(run).sampler, schedule)
    counted = count_flops(run, lambda: request.latents(sampler_of(run).sampler, schedule))
    assert counted == pytest.approx(counter.get_total_flops(), rel=2e-3)


def test_frames_reach_the_networks_as_their_stock_processors_would_give_them(features):
    from transformers import BitImageProcessorPil, SiglipImageProcessorPil

    run = fvtrain.Run(fvtrain.load_recipe("dmd", quick()))
    folders = [fvtrain.Location(item.partition("=")[2]) for item in features[:2]]
    dino, siglip = Dino(run, folders[0], 14), Siglip(run, folders[1])
    coarse = torch.from_numpy(noise_clip(0, 2, 4, 8)).permute(0, 3, 1, 2).float()
    pixels = torch.nn.functional.interpolate(coarse, (40, 84), mode="bilinear").round()
    images, frames = list(pixels.byte().permute(0, 2, 3, 1).numpy()), pixels / 127.5 - 1
    whole = BitImageProcessorPil(
        size={"height": 14, "width": 28},
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    stock = dino.pretrained.model(**whole(images, return_tensors="pt")).pooler_output
    assert torch.allclose(dino.of_frames(frames), stock, atol=0.03)

    square = SiglipImageProcessorPil(size={"height": 16, "width": 16})(images, return_tensors="pt")
    tokens = torch.tensor([[3, 4] + [1] * 62])  # "a red", padded with </s>
    stock = siglip.pretrained.model(input_ids=tokens, **square)
    unit = torch.nn.functional.normalize
    assert torch.allclose(unit(siglip.of_frames(frames)), stock.image_embeds, atol=0.01)
    assert torch.allclose(unit(siglip.of_prompts(["a red"])), stock.text_embeds, atol=1e-6)


def test_fetch_knows_the_networks():
    def repositories(*overrides):
        run = fvtrain.Run(fvtrain.load_recipe("dmd", overrides), check=False)
        return [download.repository for download in downloads_of(run)]

    both = ["facebook/dinov2-small", "google/siglip-base-patch16-224"]
    assert repositories() == [] and repositories("plugins.scores={}") == both
    assert repositories("plugins.scores.siglip=false") == both[:1]


SHOWN = ["a red disc moving left", "a green ring moving down", "a blue disc moving up"]
ONE_STEP = ["run.steps=1", SMALL_STEP, "checkpoint.enabled=false"]
VALIDATION = f"plugins.validation={{enabled=true, prompts={SHOWN}, schedules=['FFFF', 'F--F/F']}}"


def train_with_scores(recipe, output, *overrides):
    train(recipe, output, VALIDATION, QUICK_TEACHER, *ONE_STEP, *overrides)


def test_validation_logs_the_scores_alike_on_two_ranks_and_leaves_training_alone(
    on_two_ranks, features
):
    recipe = one_block("self_forcing_dmd")
    train_with_scores(recipe, "one", *features)
    at_the_end = "plugins.scores.cache=other", "plugins.validation.at_start=false"
    on_two_ranks(train_with_scores, recipe, "two", *features, *at_the_end)
    train(recipe, "plain", *ONE_STEP)
    one, two, plain = (read_log(name)[-1] for name in ("one", "two", "plain"))
    scores = {name: value for name, value in one.items() if name.startswith("scores/")}
    assert {name.split("/")[1] for name in scores} == {"FFFF", "F--F+F", "teacher"}
    assert scores["scores/F--F+F/paired_distance"] > 0
    assert scores == pytest.approx({name: two[name] for name in scores}, rel=1e-2, abs=1e-5)
    assert one == plain | scores


def test_validation_needs_something_to_compare_with(features):
    with pytest.raises(UsageError, match="no teacher to compare with"):
        build("finetune", *features)
