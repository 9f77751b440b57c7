"""Wan's VAE decoding as fvtrain does on a GPU, against diffusers' own, bf16 and a tiny decoder.

Its weights are random unless --model names a pipeline, so only then is the error a real one. The
tiny decoder's are always random.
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

from fvtrain.randomness import Random
from fvtrain_plugins.api import load_pretrained
from fvtrain_plugins.performance.timing import median_seconds
from fvtrain_plugins.sampling.tiny_decoder import LATENTS_AT_ONCE, Layers
from fvtrain_plugins.wan.vae import streamlined
from measuring import default_device, hardware, peak_bytes


@torch.no_grad()
def decode(vae: Any, latents: Tensor) -> Tensor:
    video: Tensor = vae.decode(latents.to(vae.dtype)).sample
    return video


@torch.no_grad()
def decode_tiny(layers: Layers, latents: Tensor) -> Tensor:
    memory: dict[nn.Module, Tensor] = {}
    parts = latents.type_as(next(layers.parameters())).split(LATENTS_AT_ONCE, dim=2)
    return torch.cat([layers(part, memory).float() for part in parts], dim=2)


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
    forms = {
        "diffusers": vae,
        "fvtrain": streamlined(deepcopy(vae)),
        "fvtrain in bf16": streamlined(nn.Module.to(deepcopy(vae), torch.bfloat16)),
    }
    work = {name: partial(decode, form.to(device), latents) for name, form in forms.items()}
    tiny = Layers(16, 1).to(device, torch.float16 if device.type == "cuda" else torch.float32)
    work["tiny"] = partial(decode_tiny, tiny, latents)
    times, expected = median_seconds(work, device, options.rounds), work["diffusers"]()
    results = {
        name: {
            "seconds": times[name],
            "speedup": times["diffusers"] / times[name],
            "peak_gib": peak_bytes(call, device) / 2**30,
            "relative_error": float((call() - expected).norm() / expected.norm()),
        }
        for name, call in work.items()
    }
    del results["tiny"]["relative_error"]
    print(json.dumps({"forms": results, "real_weights": bool(model), "hardware": hardware(device)}))


if __name__ == "__main__":
    main()
