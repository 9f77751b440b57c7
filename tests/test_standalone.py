"""A causal export's own pipeline gives fvtrain's videos."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import fvtrain
from fvtrain_plugins.api import family_of
from helpers import MAIN, REFINER, V4, flags, relative_error, train
from made_data import noise_image
from shallow import one_block, shallow
from steered import ALL, cameras, keys, steered_nano, steered_wan, write_prompts

pytestmark = pytest.mark.slow
PROMPTS = ["a red disc moving left", "a blue ring moving up"]
LATENTS = {"output_type": "latent"}


@pytest.fixture(autouse=True)
def modules_in_scratch(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "m")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("diffusers_modules")]:
        del sys.modules[name]


def exported(cli, source, *overrides, name="export", more=()):
    cli("export", source, *flags(overrides), *more, "--output", name)
    return fvtrain.load(name)


def text_of(model):
    return {"prompt_embeds": family_of(model.run).codec.encode_text(PROMPTS)}


def pipeline_of(folder="export"):
    return DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)


def table(camera):
    return np.concatenate([camera["viewmats"].reshape(-1, 16), camera["Ks"].reshape(-1, 9)], 1)


def test_without_fvtrain_it_gives_the_samplers_latents(cli, pipeline):
    jobs, expected = {}, {}
    model = exported(cli, MAIN, name="main")
    jobs["main"] = "main", text_of(model) | LATENTS | {"seed": 3}
    expected["main"] = model.generate(PROMPTS, seed=3, latents=True)

    # With a text encoder and a VAE, a window and a sink, all three controls and a Predictor.
    settings = [*steered_wan(pipeline, ALL), "plugins.sampler={window=4, sink=1}", "run.steps=1"]
    write_prompts(13, ALL, fps=16)
    train(shallow("predictor_v4_stage1"), "run", *settings, "plugins.prompts.path=prompts.csv")
    model, video = exported(cli, "run", name="steered"), torch.rand(33, 3, 16, 16)
    controls = {"actions": keys(0, 33), "camera": table(cameras(0, 33))}
    arguments = {"prompt": PROMPTS, "num_frames": 33, "controls": controls | {"control": video}}
    ours = {"frames": 33, "controls": controls | {"control": 2 * video - 1}}
    jobs["steered"] = "steered", arguments | LATENTS
    expected["steered"] = fvtrain.load("run").generate(PROMPTS, **ours, latents=True)
    jobs["pixels"] = "steered", arguments | {"output_type": "pt"}
    expected["pixels"] = (model.generate(PROMPTS, **ours) + 1) / 2

    torch.save(jobs, "jobs.pt")
    script = Path(__file__).with_name("without_fvtrain.py")
    subprocess.run(
        [sys.executable, script],
        check=True,
        env=os.environ | {"HF_MODULES_CACHE": str(Path("m").resolve())},
    )
    results = torch.load("results.pt")
    for name, wanted in expected.items():
        found = results[name] if name == "pixels" else results[name].transpose(1, 2)
        assert (found - wanted).abs().max() < 1e-4, name
    skipping = model.generate(PROMPTS, **ours, latents=True, schedule="F")
    assert relative_error(skipping, expected["steered"]) > 1e-2


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("predictor_v4_only", V4),
        ("predictor_v4_only", REFINER),
        (shallow("self_forcing_dmd"), ["plugins.sampler={context_noise=200, solver='euler'}"]),
        (shallow("self_forcing_dmd"), ["plugins.sampler={context_pass=false, guidance=2}"]),
        (
            shallow("self_forcing_dmd"),
            ["plugins.moe_boundary={}", "plugins.sampler.guidance=[2, 3]"],
        ),
        (shallow("long_tuning"), []),
    ],
    ids=["v4", "refiner", "context_noise", "guided", "experts", "relative"],
)
def test_each_kind_of_sampler_is_followed(cli, recipe, overrides):
    model = exported(cli, recipe, *overrides)
    negative = {"negative_prompt_embeds": torch.zeros(1, 2, 16)}
    found = pipeline_of()(**text_of(model), **negative, **LATENTS, num_frames=13).frames
    expected = model.generate(PROMPTS, frames=13, latents=True)
    assert (found.transpose(1, 2) - expected).abs().max() < 1e-4


def test_a_first_frame_is_taken(cli, image_pipeline):
    wan = f"plugins.wan={{model='{image_pipeline('replacing')}', frames=13, height=32, width=32}}"
    settings = ["plugins.nano.enabled=false", wan, "plugins.wan.roles.student.weights=false"]
    model = exported(cli, one_block("self_forcing_dmd"), *settings, "plugins.wan.images=first")
    image = noise_image("cat.png")
    found = pipeline_of()("a cat", image=image, **LATENTS).frames[0].transpose(0, 1)
    assert (found - model.generate("a cat", image=image, latents=True)).abs().max() < 1e-4


def test_the_cards_code_runs_and_merges_an_adapter(cli, pipeline, monkeypatch):
    settings = [*steered_wan(pipeline, ["actions"]), write_prompts(13, ["actions"])]
    lora = ["plugins.lora={rank=2}", "roles.student.lr=0.05", "run.steps=1"]
    train(shallow("self_forcing_dmd"), "run", *settings, *lora)
    expected = (exported(cli, "run", more=["--adapter"]).generate("a cat") + 1) / 2
    section = Path("export/README.md").read_text().split("### diffusers")[1].split("###")[0]
    code = textwrap.dedent("\n".join(x for x in section.split("\n") if x.startswith("    ")))
    monkeypatch.chdir("export")
    exec(code, names := {})
    assert np.abs(names["video"] - expected.permute(0, 2, 3, 1).numpy()).max() < 1e-4
    assert np.abs(pipeline_of(".")("a cat").frames[0] - names["video"]).max() > 1e-3


def test_a_plugins_layer_keeps_a_method_named_like_one_of_ours_for_training(cli):
    source = """
        from torch import nn
        from fvtrain_plugins.api import Control

        GAIN = 3

        class Pedal(nn.Linear):
            def __init__(self, channels, width, patch):
                super().__init__(channels, width)

            def work(self):
                return GAIN

        class Driving:
            kind = "model"
            control = Control(name="pedal", layer=Pedal, adds_to="time", columns={"gas": ()})
    """
    Path("driving.py").write_text(textwrap.dedent(source))
    driving = [*steered_nano([]), "plugins.driving.plugin_file=driving.py:Driving"]
    cli("export", shallow("self_forcing_dmd"), *flags(driving), "--output", "export")
    (control,) = pipeline_of().controls
    assert control.layer(1, 1, 1).work() == 3


def test_what_it_cannot_run_is_said_and_gets_no_pipeline(cli):
    sparse = "plugins.vsa={sparsity=0.5, tile=[2, 2, 2]}"
    out = cli("export", shallow("self_forcing_dmd"), "--set", sparse, "--output", "sparse").err
    assert "only fvtrain runs the changes that plugins.vsa makes to it" in out
    Path("depth.py").write_text(
        "import einops, torch\nfrom fvtrain_plugins.api import Control\n"
        "def layer(channels, width, patch):\n"
        "    return torch.nn.Sequential(torch.nn.Linear(channels, width)) if einops else None\n"
        "class Depth:\n    kind = 'model'\n"
        "    control = Control(name='depth', layer=layer, adds_to='tokens')"
    )
    depth = [*steered_nano([]), "plugins.depth.plugin_file=depth.py:Depth"]
    out = cli("export", shallow("self_forcing_dmd"), *flags(depth), "--output", "depth").err
    assert "cannot be copied into a pipeline" in out and "needs einops" in out
    for folder in ("sparse", "depth"):
        assert not Path(folder, "pipeline.py").exists()
        assert "settings" not in json.loads(Path(folder, "model_index.json").read_text())
