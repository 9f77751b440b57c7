"""The shipped recipes on one or two of nano's eight blocks, for tests that need no good model."""

import json
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

import fvtrain_plugins
from fvtrain.config.recipe import shipped_recipes
from fvtrain_plugins.weights.files import read_metadata

NANO = Path(fvtrain_plugins.__file__).parent / "nano"
KEPT = (2, 6)  # the blocks that stay
FOLDER = TemporaryDirectory()


def _cut(tensors, blocks):
    numbers, kept = {str(old): str(new) for new, old in enumerate(blocks)}, {}
    for name, tensor in tensors.items():
        block = re.search(r"(?<=blocks\.)\d+", name)
        if block is None:
            kept[name] = tensor
        elif block[0] in numbers:
            kept[name[: block.start()] + numbers[block[0]] + name[block.end() :]] = tensor
    return kept


def _weights(name, depth):
    source, folder, blocks = NANO / name, Path(FOLDER.name, str(depth), name), KEPT[:depth]
    (folder / "transformer").mkdir(parents=True)
    config, teacher = "transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"
    if (source / config).exists():
        shape = json.loads((source / config).read_text()) | {"num_layers": depth}
        (folder / config).write_text(json.dumps(shape))
        save_file(_cut(load_file(source / teacher), blocks), folder / teacher)
    for path in source.glob("*.json"):
        (folder / path.name).write_text(path.read_text())
    if (source / "i2v").is_dir():
        _weights(f"{name}/i2v", depth)
    for path in source.glob("*.pt"):
        models = torch.load(path, weights_only=True)
        torch.save({key: _cut(model, blocks) for key, model in models.items()}, folder / path.name)
    for path in source.glob("predictor.safetensors"):
        header = read_metadata(path) | {"source_blocks": str(list(range(depth)))}
        header.pop("full_fingerprints", None)  # those are of the uncut Full
        save_file(_cut(load_file(path), range(depth)), folder / path.name, header)
    return folder


def _recipes(depth):
    """A copy of the shipped recipes that points at the cut weights."""
    variable = f"FVTRAIN_TEST_DEPTH_{depth}"  # so that child processes find it too
    if variable in os.environ:
        return Path(os.environ[variable])
    source, folder = shipped_recipes()["finetune"].parent, Path(FOLDER.name, str(depth), "recipes")
    weights = {
        name: _weights(name, depth)
        for name in ("weights", "swerve_weights", "weave_weights", "steer_weights")
    }
    for path in [*source.glob("*.toml"), *source.glob("base/*.toml")]:
        text = path.read_text()
        for name, cut in weights.items():
            text = text.replace(f"fvtrain_plugins:nano/{name}", str(cut))
        text = re.sub(r"(source_blocks|layers) = \[.*\]", rf"\1 = {list(range(depth))}", text)
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text)
    os.environ[variable] = str(folder)
    return folder


def shallow(recipe):
    """With two blocks, for what concerns the network: gradients, caches, sharding."""
    return str(_recipes(2) / f"{recipe}.toml")


def one_block(recipe):
    """For what concerns the run around it. Loading and saving cost by the tensor."""
    return str(_recipes(1) / f"{recipe}.toml")
