"""Each of two experts has its own guidance."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

from fvtrain import UsageError
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import sampling_run
from helpers import relative_error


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
