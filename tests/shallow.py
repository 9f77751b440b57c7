"""The shipped recipes on two of nano's eight blocks, for tests that need no good model."""

import json
import os
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

import fvtrain_plugins
from fvtrain.config.recipe import shipped_recipes
from fvtrain_plugins.weights.files import read_metadata

NANO = Path(fvtrain_plugins.__file__).parent / "nano"
KEPT = {"2": "0", "6": "1"}  # the blocks that stay, and their new numbers
FOLDER = TemporaryDirectory()
BUILT = "FVTRAIN_TEST_SHALLOW"  # tells child processes where their parent has put the recipes


def _cut(tensors):
    kept = {}
    for name, tensor in tensors.items():
        block = re.search(r"(?<=blocks\.)\d+", name)
        if block is None:
            kept[name] = tensor
        elif block[0] in KEPT:
            kept[name[: block.start()] + KEPT[block[0]] + name[block.end() :]] = tensor
    return kept


@cache
def _weights(name):
    source, folder = NANO / name, Path(FOLDER.name, name)
    (folder / "transformer").mkdir(parents=True)
    config, teacher = "transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"
    shape = json.loads((source / config).read_text()) | {"num_layers": len(KEPT)}
    (folder / config).write_text(json.dumps(shape))
    save_file(_cut(load_file(source / teacher)), folder / teacher)
    for path in source.glob("*.json"):
        (folder / path.name).write_text(path.read_text())
    if (source / "i2v").is_dir():
        _weights(f"{name}/i2v")
    for path in source.glob("*.pt"):
        models = torch.load(path, weights_only=True)
        torch.save({key: _cut(model) for key, model in models.items()}, folder / path.name)
    for path in source.glob("predictor.safetensors"):
        header = read_metadata(path) | {"source_blocks": "[0, 1]"}
        header.pop("full_fingerprints", None)  # those are of the uncut Full
        save_file(load_file(path), folder / path.name, header)
    return folder


@cache
def _recipes():
    """A copy of the shipped recipes that points at the cut weights."""
    if BUILT in os.environ:
        return Path(os.environ[BUILT])
    source, folder = shipped_recipes()["finetune"].parent, Path(FOLDER.name, "recipes")
    for path in [*source.glob("*.toml"), *source.glob("base/*.toml")]:
        text = path.read_text()
        for name in ("weights", "swerve_weights"):
            text = text.replace(f"fvtrain_plugins:nano/{name}", str(_weights(name)))
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"(source_blocks|layers) = \[.*\]", r"\1 = [0, 1]", text))
    os.environ[BUILT] = str(folder)
    return folder


def shallow(recipe):
    return str(_recipes() / f"{recipe}.toml")
