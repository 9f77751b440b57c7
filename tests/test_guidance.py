"""Each of two experts has its own guidance."""

from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

from fvtrain import UsageError
from fvtrain_plugins.api import Expert, sampler_of
from fvtrain_plugins.model import flow
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import sampling_run
from helpers import relative_error, train
from shallow import one_block


def student(model, guidance, experts=True):
    tables = {
        "wan": {"model": str(model), "frames": 5, "height": 16, "width": 32},
        "sampler": {"steps": 4, "shift": 5.0, "solver": "euler", "negative_prompt": "dull"},
    }
    tables |= {"moe_boundary": {}} if experts else {}
    return sampling_run(tables, model, [f"plugins.sampler.guidance={guidance}"])


class Euler(FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, steps, device):
        super().set_timesteps(sigmas=[1.0, 0.75, 0.5, 0.25], device=device)


@torch.no_grad()
def stock_latents(model, noise, high, low):
    pipe = WanPipeline.from_pretrained(model, scheduler=Euler(shift=5.0))
    size = {"num_frames": 5, "height": 16, "width": 32, "max_sequence_length": 512}
    scales = {"guidance_scale": high, "guidance_scale_2": low}
    return pipe("a cat", "dull", latents=noise, output_type="latent", **size, **scales).frames


@pytest.mark.parametrize(
    ("guidance", "scales"), [("[4, 3]", (4, 3)), ("[4, 1]", (4, 1)), ("4", (4, None))]
)
def test_samples_as_the_stock_pipeline(two_expert_pipeline, guidance, scales):
    run = student(two_expert_pipeline, guidance)
    run.call("setup")
    request = Request.of(run, ["a cat"], seed=0)
    ours = request.latents(sampler_of(run).sampler, "FFFF")
    stock = stock_latents(two_expert_pipeline, request.noise("noise.0"), *scales)
    assert relative_error(ours, stock) < 1e-5


def test_one_network_refuses_two_scales(pipeline):
    with pytest.raises(UsageError, match=r"plugins\.sampler\.guidance: .* is for two experts"):
        student(pipeline, "[4, 3]", experts=False)
    assert sampler_of(student(pipeline, "[1, 1]", experts=False)).sampler.guidance == 1


@pytest.fixture
def scales(monkeypatch):
    """The pairs of an expert's role and the scale that its velocities were guided with."""
    called, used, forward, guided = [], set(), Expert.forward, flow.guided

    def watched_forward(expert, *inputs, **extras):
        called.append(expert.role.name)
        return forward(expert, *inputs, **extras)

    def watched_guided(conditional, unconditional, scale):
        used.add((called[-1], scale))
        return guided(conditional, unconditional, scale)

    monkeypatch.setattr(Expert, "forward", watched_forward)
    monkeypatch.setattr(flow, "guided", watched_guided)
    return used


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dmd", ["plugins.dmd={guidance=[4, 3], shift=7.0}", "run.critic_updates=1"]),
        ("ode_init", ["plugins.ode_regression={guidance=[4, 3], substeps=1}"]),
        ("causal_cd", ["plugins.causal_cd={guidance=[4, 3], steps=2}"]),
    ],
)
def test_a_method_guides_each_of_the_teachers_experts(scales, recipe, overrides):
    small = "run={steps=5, global_batch=1}", "checkpoint.enabled=false"
    train(one_block(recipe), "run", "plugins.moe_boundary.boundary=0.9", *small, *overrides)
    used = {(role.removeprefix("causal_"), scale) for role, scale in scales}
    assert used == {("teacher_high", 4), ("teacher_low", 3)}


@pytest.mark.parametrize(("given", "expected"), [([], (4, 3)), (["--guidance", "2,6"], (2, 6))])
def test_teacher_videos_guides_each_expert(cli, scales, two_expert_pipeline, given, expected):
    wan = f"wan={{model='{two_expert_pipeline}', frames=5, height=16, width=16}}"
    Path("recipe.toml").write_text(f"[plugins]\n{wan}\nsampler={{}}\nmoe_boundary={{}}")
    Path("prompts.txt").write_text("a cat")
    for _ in range(2):  # the second finds the same pair in the folder's record
        flags = "--prompts", "prompts.txt", "--steps", 4, "--output", "data"
        cli("teacher-videos", "recipe.toml", *flags, *given)
    assert scales == set(zip(("teacher_high", "teacher_low"), expected, strict=True))
