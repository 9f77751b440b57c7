"""The code on a model card. It has to run as it stands, and to sample as fvtrain does."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fvtrain import Run
from fvtrain_plugins.api import Clients, Control, family_of, images_of, sampler_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.exporting.steps import guidances, renoises, visited_sigmas
from fvtrain_plugins.weights.role_names import is_low_noise

PROMPT, SCHEDULER = "a cat", "FlowMatchEulerDiscreteScheduler"
IMAGES = (("image", "cat.png"), ("last_image", "last.png"))


class File(NamedTuple):
    name: str
    role: str
    base: str | None  # what an adapter must be laid over

    @property
    def is_low(self) -> bool:
        return is_low_noise(self.role)


def quoted(value: object) -> str:
    """Format a string or a number as a literal of both JSON and Python."""
    return json.dumps(value, ensure_ascii=False)


def images_needed(run: Run) -> Sequence[tuple[str, str]]:
    images = images_of(run)
    return IMAGES[: images.count if images else 0]


def sample_command(run: Run, left_out: Mapping[str, str]) -> str:
    words = ["fvtrain", "sample", ".", "--prompt", PROMPT]
    for argument, file in images_needed(run):
        words += [f"--{argument.replace('_', '-')}", file]
    for control in Control.all_of(run):
        words += ["--control", f"{control.name}=FILE"] * (control.rest is None)
    words += ["--output", "videos"]
    for key, name in left_out.items():
        if key.endswith(".plugin_file"):  # a stored file never chooses code to run
            words += ["--set", f"{key}={name}"]
    return shlex.join(words)


def pipeline_lines(has_custom_code: bool) -> list[str]:
    trust = ", trust_remote_code=True" if has_custom_code else ""
    return [
        "from diffusers import DiffusionPipeline",
        f'pipe = DiffusionPipeline.from_pretrained("."{trust})',
    ]


def causal_lines(run: Run, files: Sequence[File], has_codec: bool) -> list[str]:
    lines, images = pipeline_lines(has_custom_code=True), images_needed(run)
    if files:
        lines += [*adapter_lines(files), "pipe.fuse_lora()", "pipe.unload_lora_weights()"]
    if not has_codec:
        shape = ", ".join(map(str, family_of(run).codec.text_shape))
        lines.insert(0, "import torch")
        lines.append(f"text = torch.zeros(1, {shape})  # this export has no text encoder or VAE")
    arguments = [quoted(PROMPT)] if has_codec else ["prompt_embeds=text", 'output_type="latent"']
    if images:
        lines.insert(0, "from diffusers.utils import load_image")
        arguments.append(f"image=load_image({quoted(images[0][1])})")
    frames, controls = video_shape(run)[0], []
    for control in Control.all_of(run):
        if control.rest is None:
            lines.append(f"{control.name} = ...  # a picture or a row for each of {frames} frames")
        else:
            columns = ", ".join(control.columns or ())
            lines.append(f"{control.name} = [{list(control.rest)}] * {frames}  # {columns}")
        controls.append(f"{quoted(control.name)}: {control.name}")
    if controls:
        arguments.append(f"controls={{{', '.join(controls)}}}")
    return [*lines, f"video = pipe({', '.join(arguments)}, num_frames={frames}, seed=0).frames[0]"]


def single_file_lines(files: Sequence[File], model_class: str) -> list[str]:
    lines = [f"from diffusers import {model_class}"]
    for file in files:
        part = "transformer_2" if file.is_low else "transformer"
        lines += [
            f'{part} = {model_class}.from_single_file({quoted(file.name)}, config=".")',
            f"pipe.{part} = {part}.to(pipe.device)",
        ]
    return lines


def adapter_lines(files: Sequence[File]) -> list[str]:
    return [
        f'pipe.load_lora_weights(".", weight_name={quoted(file.name)}'
        + (", load_into_transformer_2=True)" if file.is_low else ")")
        for file in files
    ]


def scheduler_lines(run: Run, clients: Clients) -> list[str]:
    imported = f"from diffusers import {SCHEDULER}"
    if clients.scheduler is not None:
        arguments = ", ".join(f"{key}={value!r}" for key, value in clients.scheduler.items())
        return [imported, f"pipe.scheduler = {SCHEDULER}({arguments})"]
    return [
        imported,
        f"class ListedScheduler({SCHEDULER}):",
        "    def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, **_):",
        f"        super().set_timesteps(device=device, sigmas={visited_sigmas(run)})",
        f"pipe.scheduler = ListedScheduler(stochastic_sampling={renoises(run)})",
    ]


def call_lines(run: Run, clients: Clients) -> list[str]:
    (high, low), images = guidances(run), images_needed(run)
    values: dict[str, object] = {"prompt": PROMPT}
    if (high, low) != (1, 1):
        values["negative_prompt"] = sampler_of(run).negative_prompt
    if getattr(family_of(run).codec, "stride", None):
        values |= zip(("num_frames", "height", "width"), video_shape(run), strict=True)
    values |= {"num_inference_steps": len(visited_sigmas(run)), "guidance_scale": high}
    if low != high:
        values["guidance_scale_2"] = low
    arguments = [f"{argument}=load_image({quoted(file)})" for argument, file in images]
    arguments += [f"{key}={quoted(value)}" for key, value in values.items()]
    arguments += [f"{key}={value!r}" for key, value in clients.arguments.items()]
    imports = ["from diffusers.utils import load_image"] if images else []
    return [*imports, f"video = pipe({', '.join(arguments)}).frames[0]"]
