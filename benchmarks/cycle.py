"""The Self-Forcing cycle that `step.py` and `peak.py` measure: 5 critic updates, 1 student update.

small: nano, batch 16, in fp32 on any device.
wide:  width 512, 4 blocks, 21 frames of 7×7 tokens in 7 chunks, 32 text tokens, batch 1.
wan:   Wan2.1 1.3B at 21×30×52 tokens, with a 1.3B teacher. It needs a GPU of 80 GB.
"""

from pathlib import Path

import torch
from torch import Tensor

from fvtrain import Options, Recipe, Run, hookimpl, load_recipe
from fvtrain.randomness import Random
from fvtrain_plugins.wan.files import save_transformer
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.wan.transformer import Wan

WAN = DEFAULTS | PUBLISHED["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["transformer/config.json"]
WIDE = WAN | {"num_attention_heads": 4, "num_layers": 4, "ffn_dim": 2048, "text_dim": 512}
# The model's config, the latent's height and width, and the text's length.
RANDOM_MODELS = {"wide": (WIDE, 14, 14, 32), "wan": (WAN, 60, 104, 512)}
SIZES = ("small", *RANDOM_MODELS)
RATE, BETAS = 2e-6, (0.0, 0.999)


class RandomText:
    """A codec for random weights, whose pixels are its latents."""

    kind = "model"
    provides = ("codec",)
    channels, stride, negative_prompt = 16, (1, 1, 1), ""

    class Options(Options):
        shape: tuple[int, int]

    def __init__(self, options: Options) -> None:
        self.text_shape = options.shape

    @hookimpl
    def configure(self, run: Run) -> None:
        self.device = run.device

    def encode_text(self, prompts: list[str]) -> Tensor:
        return torch.stack([Random(p).normal(self.text_shape, self.device) for p in prompts])


def cycle_recipe(size: str, device: torch.device, folder: Path) -> Recipe:
    """A random model is written into `folder`."""
    learner = f"{{lr = {RATE}, betas = {list(BETAS)}, recompute_every = 1}}"
    settings = [f"run.device={device.type}", "run.critic_updates=5", "plugins.ema.start=0"]
    settings += [f"roles.student={learner}", f"roles.critic={learner}"]
    # The critic starts as the teacher, so with little guidance DMD's loss would be rounding.
    settings += ["plugins.dmd.guidance=4"]
    recipe = load_recipe("self_forcing_dmd", settings)
    if size not in RANDOM_MODELS:
        # In bf16, rounding alone moves a trained rollout's DMD loss by a tenth, and hides faults.
        recipe.override('precision={compute = "float32", tf32 = false}')
        return recipe
    config, height, width, length = RANDOM_MODELS[size]
    with Random(size).seeded(), device:
        save_transformer(folder / "transformer", config, Wan(config).state_dict())
    shape = {"frames": 21, "height": height, "width": width}
    # The text is random, so `plan` must not count an encoder on the GPU.
    start = {"model": str(folder), "allow_bidirectional_start": True, "text_encoder": "cpu"}
    plugins = {
        "nano": {"enabled": False},
        "random_text": {"shape": [length, config["text_dim"]]},
        "wan": {**start, "roles": {"student": {"weights": False}}, **shape},
        "sampler": {"chunk_frames": 3},
        # Beside the whole training state, one GPU has no room for five 1.3B rollouts at once.
        "rollout": {"batch_critic_limit": 3} if size == "wan" else {},
    }
    recipe.merge({"run": {"global_batch": 1}, "plugins": plugins}, size, folder)
    recipe.classes["random_text"] = RandomText
    return recipe
