"""Trains nano's weights with the recipes under `recipes/nano/` and `recipes/swerve/`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file

from fvtrain import Location, Random, UsageError, load_recipe, train, write_file
from fvtrain_plugins.api import write_json
from fvtrain_plugins.wan.block import Block
from fvtrain_plugins.wan.files import save_self_forcing, save_transformer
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
def initial_weights() -> dict[str, torch.Tensor]:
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


def remake(
    world: Literal["glide", "swerve"], output: Path | None = None, overrides: Sequence[str] = ()
) -> Path:
    """Run each stage that is not yet finished in `output`, and return the folder of the weights."""
    recipes = "nano" if world == "glide" else world
    work = (output or Path("runs", recipes)).expanduser().resolve()
    weights = work / ("weights" if world == "glide" else "swerve_weights")
    if weights.exists() and not (work / "teacher" / "checkpoint_final").is_dir():
        raise UsageError(f"{weights} was not made by remake-nano; choose another --output")

    def stage(name: str, **paths: Path) -> dict[str, dict[str, torch.Tensor]]:
        settings = {"plugins.wan.model": weights} | paths
        assignments = [
            f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in settings.items()
        ]
        recipe = load_recipe(f"{recipes}/{name}", [*assignments, *overrides])
        run = train(recipe, work / name, resume="auto")
        if not (run.directory / "checkpoint_final").is_dir():
            run.note("that would finish this stage alone; for all, repeat the remake-nano command")
            raise KeyboardInterrupt
        return {path.stem: load_file(path) for path in run.directory.glob("latest/*.safetensors")}

    student = "plugins.wan.roles.student.weights"
    start: Path = Location("fvtrain_plugins:nano/weights").path
    if world == "glide":
        start = work / "untrained"
        save_transformer(start / "transformer", CONFIG, initial_weights())
    trained = stage("teacher", **{"plugins.wan.model": start})
    _save_teacher(weights, trained["student"], takes_an_image=world == "swerve")

    trained = stage("causal_init")
    save_self_forcing(weights / "causal_init.pt", {"generator": trained["student"]})

    trained = stage("self_forcing_dmd", **{student: weights / "causal_init.pt"})
    distilled = {"generator_ema": trained["student_ema"], "critic": trained["critic"]}
    save_self_forcing(weights / "self_forcing_dmd.pt", distilled)

    starts = {student: weights / "self_forcing_dmd.pt"}
    if world == "glide":
        stage("predictor_first_chunk", **starts)
        first_chunk = work / "predictor_first_chunk" / "latest" / "predictor.safetensors"
        starts["plugins.predictor_v4.init"] = first_chunk
    stage("predictor_v4_stage1", **starts)
    predictor = work / "predictor_v4_stage1" / "latest" / "predictor.safetensors"
    write_file(weights / predictor.name, predictor.read_bytes())

    if world == "swerve":
        tensors = stage("i2v_teacher")["student"]
        halved = {name: tensor.half() for name, tensor in tensors.items()}  # for the wheel's size
        _save_teacher(weights / "i2v", halved, takes_an_image=True)
    return weights


def _save_teacher(folder: Path, tensors: dict[str, torch.Tensor], takes_an_image: bool) -> None:
    save_transformer(folder / "transformer", CONFIG, tensors)
    if takes_an_image:
        write_json(folder / "model_index.json", {"expand_timesteps": True})
