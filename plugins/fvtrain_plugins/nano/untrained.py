"""Nano's size, and the weights that its teachers begin with."""

from typing import Any

import torch
from safetensors.torch import load_file

from fvtrain import Location, Random
from fvtrain_plugins.wan.block import Block
from fvtrain_plugins.wan.published import DEFAULTS
from fvtrain_plugins.wan.transformer import Wan

CONFIG = DEFAULTS | {
    "num_layers": 8,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "ffn_dim": 192,
    "freq_dim": 64,
    "text_dim": 16,
    "in_channels": 12,
    "out_channels": 12,
}


@torch.no_grad()
def for_glide() -> dict[str, torch.Tensor]:
    """Return random weights near the identity, which is most of what a velocity is."""
    with Random("nano").seeded():
        model: Any = Wan(CONFIG)
        # The shipped weights began with this second draw of the blocks.
        model.blocks = torch.nn.ModuleList(Block(CONFIG) for _ in model.blocks)
    passthrough = torch.eye(*model.proj_out.weight.T.shape).unflatten(1, (-1, 2, 2))
    model.patch_embedding.weight.copy_(passthrough[:, :, None])
    model.proj_out.weight.copy_(passthrough.permute(2, 3, 1, 0).flatten(0, 2))
    model.patch_embedding.bias.zero_()
    model.proj_out.bias.zero_()
    # The faster half of the time embedding's waves would only be noise to so short a run.
    waves = model.condition_embedder.time_embedder.linear_1.weight.unflatten(1, (2, 2, -1))
    waves[:, :, 0] = 0
    for block in model.blocks:
        for layer in (block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]):
            layer.weight.mul_(0.3)
            layer.bias.zero_()
        block.scale_shift_table.zero_()
        block.scale_shift_table[0, [2, 5]] = 1  # open both gates
    return dict(model.state_dict())


def for_weave() -> dict[str, torch.Tensor]:
    """Return swerve's teacher, with an attention that averages each place over the frames.

    Weave's still texture needs one, and training does not find it. It replaces block 1's, which
    that teacher hardly uses.
    """
    folder = Location("fvtrain_plugins:nano/swerve_weights/transformer").path
    weights = load_file(folder / "diffusion_pytorch_model.safetensors")
    # Queries and keys are one constant, in the channels that RoPE turns fastest by row and column.
    for part in "qk":
        weights[f"blocks.1.attn1.to_{part}.weight"].zero_()
        by_head = weights[f"blocks.1.attn1.to_{part}.bias"].zero_().unflatten(0, (4, 16))
        by_head[:, [8, 12]] = 20
        weights[f"blocks.1.attn1.norm_{part}.weight"].fill_(2.5)
    weights["blocks.1.attn1.to_v.weight"] = torch.eye(64)
    weights["blocks.1.attn1.to_out.0.weight"].zero_()
    weights["blocks.1.scale_shift_table"][0, :3] = torch.tensor([[0.0], [0.0], [1.0]])
    return weights
