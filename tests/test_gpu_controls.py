"""Controls, the tiny decoder and a causal export's pipeline in bf16, against the CPU in fp32."""

import os
from pathlib import Path

import torch

import fvtrain
from helpers import MAIN, relative_error, train
from shallow import shallow
from simulated import on_any_gpu, run_command
from steered import ALL, steered_wan, write_prompts
from tiny_pipeline import save_decoder


@on_any_gpu
def test_a_steered_model_trains_streams_and_stands_alone(gpu_pipeline):
    settings = [*steered_wan(gpu_pipeline, ALL), write_prompts(13, ALL, fps=16)]
    settings += ["plugins.wan.roles.critic.weights=false", "plugins.predictor_v4.init=false"]
    settings += ["plugins.sampler={window=4, sink=1}", "run={steps=1, global_batch=2}"]
    run = train(shallow(MAIN), "run", *settings, "plugins.rollout.exit_step=1")
    assert run.compute_dtype == torch.bfloat16 and run.roles["predictor"].updates == 1

    def streamed(device, **options):
        model = fvtrain.load("run", overrides=[f"run.device={device}"], decoder=save_decoder())
        stream = model.stream("a cat", frames=29, controls={"control": video}, **options)
        stream.set_control("actions", {"left": 1})
        return torch.cat(list(stream))

    video = torch.zeros(29, 3, 16, 16)
    latents = streamed("cpu", latents=True)
    assert relative_error(streamed("cuda", latents=True), latents) < 0.05
    assert relative_error(streamed("cuda"), streamed("cpu")) < 0.05

    from diffusers import DiffusionPipeline
    from diffusers.utils import dynamic_modules_utils

    dynamic_modules_utils.HF_MODULES_CACHE = os.fspath(Path("modules").resolve())
    run_command("export", "run", "--output", "export")
    options = {"trust_remote_code": True, "torch_dtype": torch.bfloat16}
    pipe = DiffusionPipeline.from_pretrained("export", **options).to("cuda")
    controls = {"control": (video + 1) / 2, "actions": [[1, 0, 0, 0]] * 29}
    found = pipe("a cat", num_frames=29, controls=controls, output_type="latent").frames
    assert relative_error(found[0].transpose(0, 1).cpu(), latents) < 0.05
