"""Wan's VAE decoding in fp32 and channels first, as fvtrain does, against bf16 and channels last.

Its weights are random unless --model names a pipeline, so only then is the error a real one.
"""

import json
from argparse import ArgumentParser
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor, nn

from fvtrain import Random
from fvtrain_plugins.api import load_pretrained
from measuring import default_device, hardware, median_seconds, peak_bytes

FORMS = {
    "fp32": (torch.float32, False),
    "fp32, channels last": (torch.float32, True),
    "bf16": (torch.bfloat16, False),
    "bf16, channels last": (torch.bfloat16, True),
}


def in_form(vae: Any, dtype: torch.dtype, channels_last: bool) -> Any:
    vae = nn.Module.to(deepcopy(vae), dtype)
    if channels_last:
        nn.utils.convert_conv3d_weight_memory_format(vae, torch.channels_last_3d)
        nn.utils.convert_conv2d_weight_memory_format(vae, torch.channels_last)
    return vae


@torch.no_grad()
def decode(vae: Any, latents: Tensor) -> Tensor:
    video: Tensor = vae.decode(latents.to(vae.dtype)).sample
    return video


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default=default_device())
    add("--model", type=Path, metavar="DIR", help="a diffusers pipeline of Wan2.1")
    text = "of the latents (default: 21 60 104, which is 81 frames of 480×832)"
    add("--shape", type=int, nargs=3, default=(21, 60, 104), metavar=("F", "H", "W"), help=text)
    add("--rounds", type=int, default=2)
    options = parser.parse_args()
    device, model = options.device, options.model
    with Random("vae").seeded():
        vae = load_pretrained(AutoencoderKLWan, model / "vae") if model else AutoencoderKLWan()
    latents = Random("latents").normal((1, 16, *options.shape), device)
    work = {
        name: partial(decode, in_form(vae, *form).to(device), latents)
        for name, form in FORMS.items()
    }
    times, expected = median_seconds(work, device, options.rounds), work["fp32"]()
    found = {
        name: {
            "seconds": times[name],
            "speedup": times["fp32"] / times[name],
            "peak_gib": peak_bytes(each, device) / 2**30,
            "relative_error": float((each() - expected).norm() / expected.norm()),
        }
        for name, each in work.items()
    }
    print(json.dumps({"forms": found, "real_weights": bool(model), "hardware": hardware(device)}))


if __name__ == "__main__":
    main()
