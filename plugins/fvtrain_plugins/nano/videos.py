"""The `nano_videos` plugin: an endless dataset, filmed on demand."""

from typing import Annotated, Any

import torch
from pydantic import Field

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import CODEC, DATA, FAMILY, family_of
from fvtrain_plugins.nano import world


class NanoVideos:
    """Captioned videos of nano's world. An epoch shows each caption once, always in a new video."""

    provides = (DATA,)
    needs = (CODEC, FAMILY)
    fields = ("prompts", "text", "latents")

    class Options(Options):
        caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
        """The share of samples whose text is zeroed, for guidance."""
        brightness: Annotated[float, Field(gt=0, le=1)] = 1.0
        """Below 1, the videos are dimmer than any that nano knows, so there is more to learn."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> dict[str, Any]:
        if family_of(run).latent_shape[1] > world.FRAMES:
            raise UsageError(f"nano's videos have only {world.FRAMES} frames")
        return {"samples": len(world.SCENES)}

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        order, family = run.random.at("data"), family_of(run)
        scenes = [
            world.SCENES[order.shuffled(place, len(world.SCENES))] for place in batch.positions
        ]
        chance = torch.tensor([batch.uniform(name) for name in ("speed", "along", "across")]).T
        dropped = (draw < self.options.caption_dropout for draw in batch.uniform("caption_dropout"))
        prompts = [
            "" if drop else scene.caption for scene, drop in zip(scenes, dropped, strict=True)
        ]
        latents = world.encode(world.film(scenes, chance))[:, :, : family.latent_shape[1]]
        latents = latents * self.options.brightness  # the codec is linear
        return {
            "prompts": prompts,
            "text": family.codec.encode_text(prompts),
            "latents": latents.to(run.device),
        }
