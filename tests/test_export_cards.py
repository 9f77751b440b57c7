"""Every line of code on a model card runs as it stands, and samples what fvtrain samples."""

import json
import re
import shlex
import textwrap
from contextlib import chdir
from functools import partialmethod
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fvtrain_plugins.api import images_of, sampler_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.image_prompts import read_images
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from helpers import flags, relative_error
from made_data import noise_image
from tiny_pipeline import VAE, save_pipeline

pytestmark = pytest.mark.slow
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
LAYER = "blocks.0.attn1.to_v"
FORMS = {
    "pipeline": [],
    "adapter": ["--adapter"],
    "no base": ["--adapter", "--no-base"],
    "comfy": ["--format", "comfy"],
    "comfy adapter": ["--format", "comfy", "--adapter"],
    "extracted": ["--extract-lora", "2"],
}
UNEVEN = "plugins.sampler={steps=[1000, 990, 400, 390], shift=1.0}"
GUIDED = "plugins.sampler={solver='euler', guidance=3.0, negative_prompt='dull \"and\" grey'}"
# The third of these steps lies on the experts' boundary.
EXPERTS = "plugins.moe_boundary={}", "plugins.sampler={shift=7.0, guidance=[4.0, 3.0]}"
CAUSAL = "plugins.sampler.chunk_frames=1"


def recipe(model, *settings):
    """The arguments that name a four-step student: `model` under a LoRA."""
    torch.manual_seed(0)
    factors = {f"{LAYER}.lora_A.weight": (2, 24), f"{LAYER}.lora_B.weight": (24, 2)}
    save_file({name: torch.randn(shape) for name, shape in factors.items()}, "lora.safetensors")
    Path("student.toml").write_text(
        f"""[plugins]
wan = {{ model = "{model}", frames = 5, height = 16, width = 32 }}
sampler = {{ steps = 4, shift = 5.0 }}
lora = {{ rank = 2, targets = ["to_v"] }}
stored_weights.roles.student = "lora.safetensors"
"""
    )
    return ["student.toml", *flags(settings)]


def code_of(card):
    """Its shell commands, and its Python."""
    loading = card.partition("## Loading it")[2].splitlines()
    lines = textwrap.dedent("\n".join(x for x in loading if x.startswith("    "))).splitlines()
    commands = [line for line in lines if line.startswith("fvtrain ")]
    return commands, "\n".join(line for line in lines if line not in commands)


@pytest.fixture
def follow_card(cli, monkeypatch, tmp_path):
    """Export, run the card, and return how far diffusers' latents are from fvtrain's."""
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def follow(model, form, *settings):
        cli("export", *recipe(model, *settings), *FORMS[form], "--output", "out")
        card, run = (
            Path("out/README.md").read_text(),
            open_source("student.toml", overrides=settings),
        )
        run.call("setup")
        paths = [Path("out/cat.png"), Path("out/last.png")][: getattr(images_of(run), "count", 0)]
        size = video_shape(run)[1:]
        for seed, path in enumerate(paths):
            noise_image(path, seed, *size)
        images = [read_images(paths, size)] if paths else ()
        request, sampler = Request.of(run, ["a cat"], 0, images=images), sampler_of(run).sampler
        schedule = sampler.default_schedule
        noises = [request.noise(f"noise.{i}") for i, step in enumerate(schedule) if step != "-"]

        for pipeline in (diffusers.WanPipeline, diffusers.WanImageToVideoPipeline):
            given = {"latents": noises[0], "output_type": "latent"}
            monkeypatch.setattr(pipeline, "__call__", partialmethod(pipeline.__call__, **given))
        later = iter([*noises[1:], noises[0]])  # the last step draws some too, and adds none
        scheduling = "diffusers.schedulers.scheduling_flow_match_euler_discrete"
        monkeypatch.setattr(f"{scheduling}.randn_tensor", lambda *_, **__: next(later))

        commands, python = code_of(card)
        assert len(commands) == (form in ("pipeline", "adapter"))
        names = {}
        if needed := re.search(r"`pipe` is a `(\w+)`", card):
            names["pipe"] = getattr(diffusers, needed[1]).from_pretrained(model)
        with chdir("out"):
            for command in commands:
                cli(*shlex.split(command)[1:])
                assert Path("videos/00000.mp4").exists()
            exec(python, names)
        if not python:
            return None
        return relative_error(names["video"], request.latents(sampler, schedule)[0])

    return follow


@pytest.mark.parametrize("form", FORMS)
def test_each_forms_card_gives_the_students_video(follow_card, pipeline, form):
    assert follow_card(pipeline, form) < 1e-4


@pytest.mark.parametrize(
    ("form", "setting"),
    [
        ("pipeline", UNEVEN),
        ("no base", UNEVEN),
        ("pipeline", "plugins.sampler.schedule=F--F"),
        ("pipeline", GUIDED),
    ],
)
def test_a_card_follows_the_sampler(follow_card, pipeline, form, setting):
    assert follow_card(pipeline, form, setting) < 1e-4


def test_a_pipeline_never_loads_with_other_timesteps(cli, pipeline):
    cli("export", *recipe(pipeline, UNEVEN), "--output", "out")
    with pytest.raises(ValueError, match="trust_remote_code"):
        diffusers.DiffusionPipeline.from_pretrained("out")


@pytest.mark.parametrize("form", ["adapter", "comfy"])
def test_two_experts_keep_their_steps_and_their_guidance(follow_card, two_expert_pipeline, form):
    assert follow_card(two_expert_pipeline, form, *EXPERTS) < 1e-4
    if form == "comfy":
        stages = re.findall(r"`cfg` (\S+), .*`(.*)`", Path("out/README.md").read_text())
        assert stages == [("4.0", "1, 0.954545455, 0.875, 0.7"), ("3.0", "0.7, 0")]


@pytest.mark.parametrize(
    ("kind", "form", "setting"),
    [
        ("clip", "comfy", "plugins.wan.images=first"),
        ("first_and_last", "pipeline", "plugins.wan.images=first_and_last"),
        ("replacing", "comfy adapter", "plugins.wan={images='first', height=32}"),
    ],
)
def test_an_image_models_card_passes_its_images(follow_card, image_pipeline, kind, form, setting):
    assert follow_card(image_pipeline(kind), form, setting) < 1e-4


@pytest.mark.parametrize(
    ("form", "setting", "reason"),
    [
        ("no base", CAUSAL, "is causal"),
        ("pipeline", "plugins.vsa={}", "only fvtrain runs the layers to_gate_compress"),
        ("comfy", "plugins.sampler.guidance=0.5", "turns guidance off"),
        ("comfy", "plugins.wan.images=first_and_last", "cannot read this file"),
    ],
)
def test_a_card_has_no_lines_that_diffusers_would_get_wrong(
    follow_card, pipeline, image_pipeline, form, setting, reason
):
    model = image_pipeline("first_and_last") if "images" in setting else pipeline
    assert follow_card(model, form, setting) is None
    assert reason in Path("out/README.md").read_text()


@pytest.fixture(scope="module")
def sixteen_channels(tmp_path_factory):
    vae = VAE | {"z_dim": 16, "latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    shape = {"in_channels": 16, "out_channels": 16, "num_layers": 1}
    return save_pipeline(tmp_path_factory.mktemp("sixteen"), transformer=shape, vae=vae)


def header_of_comfy_file():
    with safe_open("out/out.safetensors", "pt") as file:
        return json.loads(file.metadata().get("config", "{}"))


@pytest.mark.parametrize(
    ("form", "chunks", "header"),
    [
        ("comfy", 2, {"transformer": {"causal_ar": True}}),
        ("comfy adapter", 2, {}),
        ("comfy", None, {}),
    ],
)
def test_comfyui_is_told_of_chunks_and_sigmas(cli, sixteen_channels, form, chunks, header):
    # This window holds the whole video.
    causal = [f"plugins.sampler={{chunk_frames={chunks}, window=2}}"] if chunks else []
    cli("export", *recipe(sixteen_channels, *causal), *FORMS[form], "--output", "out")
    card = Path("out/README.md").read_text()
    assert header_of_comfy_file() == header
    assert "`ManualSigmas`: `1, 0.9375, 0.833333333, 0.625, 0`" in card
    assert ("`SamplerARVideo`, with `num_frame_per_block` 2" if chunks else "`lcm`") in card
    assert ("base's own file must have `causal_ar`" in card) == (form == "comfy adapter")


@pytest.mark.parametrize(
    ("form", "setting", "loss"),
    [
        ("comfy", "plugins.sampler.window=1", "no window"),
        ("extracted", "plugins.sampler.context_noise=100", "no context noise"),
        ("comfy", "plugins.sampler.context_pass=false", "skip the context pass"),
        ("comfy", "plugins.sampler.solver=euler", "no Euler steps"),
        ("comfy", "plugins.sampler.guidance=2", "no guidance"),
        ("comfy", "plugins.sampler.schedule=FFFF/F--F", "for the first chunk"),
        ("comfy", "plugins.moe_boundary={}", "with one expert"),
        ("comfy", "plugins.wan.images=first", "text-to-video"),
        ("comfy adapter", "plugins.vsa={}", "to_gate_compress are left out"),
        ("no base", "plugins.vsa={}", "to_gate_compress are left out"),
    ],
)
def test_a_file_that_would_make_other_videos_is_refused(cli, sixteen_channels, form, setting, loss):
    command = "export", *recipe(sixteen_channels, CAUSAL, setting), *FORMS[form], "--output", "out"
    said = cli(*command, status=2).err
    assert loss in said and "--allow-lossy" in said
    assert not Path("out").exists()
    if loss == "text-to-video":  # with the entry, ComfyUI would not even load it
        cli(*command, "--allow-lossy")
        card = Path("out/README.md").read_text()
        assert header_of_comfy_file() == {} and loss in card and "SamplerARVideo" not in card


def test_an_extracted_lora_says_what_comfyui_drops(cli, pipeline):
    weights = load_file(pipeline / WEIGHTS)
    weights["blocks.0.scale_shift_table"][0, 0, 0] += 1
    weights[f"{LAYER}.weight"][0, 0] += 2
    save_file(weights, "whole.safetensors")
    own = "plugins.wan.roles.student.weights=whole.safetensors"
    plain = "plugins.lora.enabled=false", "plugins.stored_weights.enabled=false"
    cli("export", *recipe(pipeline, own, *plain), *FORMS["extracted"], "--output", "out")
    assert re.search(r"ComfyUI does not apply .* 20\.00%", Path("out/README.md").read_text())
