"""Nano with random layers for three controls, files for them, and an oracle on stock diffusers."""

import json
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import conv3d, linear, scaled_dot_product_attention, silu

from causal_oracle import stock_copy
from made_data import noise_clip, write_clip
from shallow import one_block, shallow

KEYS = ["left", "right", "up", "down"]
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
PLUGINS = {"actions": "actions", "camera": "camera", "control": "control_video"}
BOTH, ALL = ("actions", "camera"), tuple(PLUGINS)


def add_layers(folder, controls, actions=4):
    """Give a pipeline's transformers layers that do something, under their documented names."""
    generator = torch.Generator().manual_seed(0)
    for part in Path(folder).glob("transformer*"):
        config, file = json.loads((part / "config.json").read_text()), part / Path(WEIGHTS).name
        width = config["num_attention_heads"] * config["attention_head_dim"]
        layers = {
            "actions": {
                "controls.actions.linear_1": (width, actions),
                "controls.actions.linear_2": (width, width),
            },
            "camera": {
                f"blocks.{n}.attn1.prope_o": (width, width) for n in range(config["num_layers"])
            },
            "control": {
                "controls.control.patches": (width, config["in_channels"], 1, 2, 2),
                "controls.control.out": (width, width),
            },
        }
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, shape in (layer for control in controls for layer in layers[control].items()):
            weights[f"{name}.weight"] = torch.randn(shape, generator=generator) / 16
            weights[f"{name}.bias"] = torch.randn(width, generator=generator) / 16
        save_file(weights, file)
    return folder


def steered_nano(controls=BOTH, depth=2):
    """The overrides for a cut nano that has those controls, in the current folder."""
    recipes = Path((shallow if depth == 2 else one_block)("dmd")).parent
    if not Path("model").exists():
        add_layers(shutil.copytree(recipes.parent / "swerve_weights", "model"), controls)
    return [
        "plugins.wan.model=./model",
        "plugins.nano.world=swerve",
        "plugins.wan.roles.student.weights=false",
        *(f"plugins.{PLUGINS[name]}={{}}" for name in controls),
    ]


def steered_wan(pipeline, controls=BOTH):
    """Likewise for a tiny stock pipeline, which has Wan's stride, and four latent frames."""
    add_layers(shutil.copytree(pipeline, "model"), controls, actions=16)
    overrides = [each for each in steered_nano(controls) if "plugins.nano" not in each]
    return [*overrides, "plugins.nano.enabled=false", "plugins.wan.frames=13"]


def keys(seed, frames):
    return np.random.default_rng(seed).integers(0, 2, (frames, 4)).astype(float)


def poses(seed, frames, reach=0.5):
    """World-to-camera matrices."""
    generator = torch.Generator().manual_seed(seed)
    skew = torch.randn(frames, 3, 3, generator=generator, dtype=torch.float64) / 3
    views = torch.eye(4, dtype=torch.float64).repeat(frames, 1, 1)
    views[:, :3, :3] = torch.matrix_exp(skew - skew.mT)
    views[:, :3, 3] = reach * torch.randn(frames, 3, generator=generator)
    return views.numpy()


def cameras(seed, frames):
    intrinsics = np.tile([[0.5, 0, 0.5], [0, 0.9, 0.5], [0, 0, 1]], (frames, 1, 1))
    intrinsics[:, 0, 0] += np.arange(frames) / frames / 4  # a zoom
    return {"viewmats": poses(seed, frames), "Ks": intrinsics}


def write_controls(stem, seed, frames, controls=ALL, fps=6):
    """Write `stem_actions.csv` and the others, and return their names."""
    names = {"actions": ".csv", "camera": ".npz", "control": ".mp4"}
    files = {name: f"{stem}_{name}{names[name]}" for name in controls}
    if "actions" in files:
        np.savetxt(
            files["actions"], keys(seed, frames), "%g", ",", header=",".join(KEYS), comments=""
        )
    if "camera" in files:
        np.savez(files["camera"], **cameras(seed, frames))
    if "control" in files:
        write_clip(files["control"], noise_clip(100 + seed, frames), fps)
    return files


def write_prompts(frames, controls=BOTH, fps=6):
    """Four prompts, whose controls have the seeds 0 to 3."""
    lines = [",".join(["prompt", *controls])]
    for seed, direction in enumerate(KEYS):
        files = write_controls(f"prompts{seed}", seed, frames, controls, fps)
        lines.append(",".join([f"a red disc moving {direction}", *files.values()]))
    Path("prompts.csv").write_text("\n".join(lines))
    return "plugins.prompts.path=prompts.csv"


class Oracle:
    """`model` is stock diffusers' in fp64, and `shown` adds the controls to it by hooks."""

    def __init__(self, module):
        tensors = {name: x.detach().double() for name, x in module.state_dict().items()}
        with torch.device("meta"):
            known = WanTransformer3DModel.from_config(module.config).state_dict().keys()
        self.added = {n: x.requires_grad_() for n, x in tensors.items() if n not in known}
        plain = type("Plain", (), {"config": module.config})()
        plain.state_dict = lambda: {name: tensors[name] for name in known}
        self.model = stock_copy(plain)

    def named_parameters(self):
        return [*self.model.named_parameters(), *self.added.items()]

    def _layer(self, name):
        return self.added[f"{name}.weight"], self.added[f"{name}.bias"]

    @contextmanager
    def shown(self, actions=None, matrices=None, video=None):
        """For each frame: the action [B, F, 4] that leads into it, P [B, F, 4, 4], and latents."""
        model, hooks = self.model, []
        if actions is not None:
            hidden = silu(linear(actions.double(), *self._layer("controls.actions.linear_1")))
            added = linear(hidden, *self._layer("controls.actions.linear_2"))
            hooks.append(
                model.condition_embedder.time_embedder.register_forward_hook(
                    lambda _, __, time: time + _by_token(added, time)
                )
            )
        if video is not None:
            patches = conv3d(video.double(), *self._layer("controls.control.patches"), (1, 2, 2))
            tokens = linear(patches.movedim(1, -1), *self._layer("controls.control.out"))
            hooks.append(
                model.patch_embedding.register_forward_hook(
                    lambda _, __, x: x + tokens.movedim(-1, 1)
                )
            )
        for number, block in enumerate(model.blocks if matrices is not None else ()):
            output = self._layer(f"blocks.{number}.attn1.prope_o")
            hooks.append(
                block.attn1.register_forward_hook(
                    lambda attention, given, usual, output=output: (
                        usual + linear(prope(attention, given[0], matrices, given[2]), *output)
                    )
                )
            )
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            yield model


def prope(attention, x, matrices, mask=None):
    """With each token's whole block-diagonal matrix, as the paper writes it."""
    heads = attention.heads
    size = x.shape[2] // heads
    blocks = torch.einsum("gh,btij->btgihj", torch.eye(size // 4).double(), _by_token(matrices, x))
    whole = blocks.reshape(*x.shape[:2], size, size)
    parts = attention.norm_q(attention.to_q(x)), attention.norm_k(attention.to_k(x))
    query, key, value = (
        torch.einsum("btij,bthj->bhti", matrix, part.unflatten(2, (heads, size)))
        for matrix, part in zip(
            (whole.mT, whole.inverse(), whole.inverse()), (*parts, attention.to_v(x)), strict=True
        )
    )
    attended = scaled_dot_product_attention(query, key, value, mask)
    return torch.einsum("btij,bhtj->bthi", whole, attended).flatten(2)


def _by_token(by_frame, tokens):
    return by_frame.repeat_interleave(tokens.shape[1] // by_frame.shape[1], 1)


def leading_in(rows):
    """[1, F, 4]: no action leads into the first frame."""
    return torch.tensor(np.concatenate([0 * rows[:1], rows[:-1]]))[None]


def matrices_of(camera):
    """[1, F, 4, 4], in the file's own world."""
    scales = [np.diag([K[0, 0], K[1, 1], 1, 1]) for K in camera["Ks"]]
    return torch.tensor(np.stack(scales) @ camera["viewmats"])[None]
