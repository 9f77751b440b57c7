"""The `nano_videos` plugin: an endless dataset, filmed on demand."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import CODEC, DATA, FAMILY, Control, family_of, images_of
from fvtrain_plugins.nano import steer, swerve, weave, world
from fvtrain_plugins.nano.plugin import Nano
from fvtrain_plugins.nano.world import Scene
from fvtrain_plugins.protocols.data import controlled_shape
from fvtrain_plugins.protocols.images import FIRST_FRAME

Share = Annotated[float, Field(ge=0, le=1)]


class NanoVideos:
    """Captioned videos of nano's world. An epoch shows each caption once, always in a new video."""

    provides = (DATA,)
    needs = (CODEC, FAMILY)
    fields: tuple[str, ...] = ("prompts", "text", "latents")

    class Options(Options):
        caption_dropout: Share = 0.0
        """The share of samples whose text is zeroed, for guidance."""
        brightness: Annotated[float, Field(gt=0, le=1)] = 1.0
        """Below 1, the videos are dimmer than any that nano knows, so there is more to learn."""
        first_frame: Share = 0.0
        """The share of updates whose first frame is given. Their captions name a random look."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl(specname="configure", trylast=True)
    def configure_fields(self, run: Run) -> None:
        codec, images = run.get(CODEC), images_of(run)
        self.world = codec.world if isinstance(codec, Nano) else "glide"
        self.scenes = steer.SCENES if self.world == "steer" else world.SCENES
        if self.world == "steer":
            self.fields = (*self.fields, "actions")
        if images and images.count and images.replaces:
            self.fields = (*self.fields, FIRST_FRAME)

    @hookimpl
    def check(self, run: Run) -> dict[str, Any]:
        self.frames = family_of(run).latent_shape[1]
        if self.world == "glide" and self.frames > world.FRAMES:
            raise UsageError(
                f"nano's videos have only {world.FRAMES} frames, unless plugins.nano.world is "
                "'swerve', 'weave' or 'steer'"
            )
        key = run.key_of(self, "first_frame")
        if self.options.first_frame and self.frames == 1:
            raise run.recipe.error(key, "leaves nothing to learn in a video of one frame")
        if self.options.first_frame and FIRST_FRAME in self.fields:
            raise run.recipe.error(key, "has no effect, as the model's `images` gives every first")
        return {"samples": len(self.scenes)}

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        order = run.random.at("data")
        scenes = [
            self.scenes[order.shuffled(position, len(self.scenes))] for position in batch.positions
        ]
        keys = self._keys(run, batch) if self.world == "steer" else None
        latents = world.encode(self._film(batch, scenes, keys))[:, :, : self.frames]
        latents = latents * self.options.brightness  # the codec is linear
        latents = latents.to(run.device, non_blocking=True)
        data: dict[str, Any] = {"latents": latents}
        for control in Control.all_of(run):
            if control.name == "actions" and keys is not None:
                values = torch.stack([control.for_latents(rows, stride=1) for rows in keys])
                data["actions"] = values.to(run.device, non_blocking=True)
        if FIRST_FRAME in self.fields:
            data[FIRST_FRAME] = latents[:, :, :1]
            scenes = _with_any_look(scenes, batch.uniform("look"))
        elif batch.shared.at("first_frame").uniform() < self.options.first_frame:
            data["given"] = latents[:, :, :1]
            scenes = _with_any_look(scenes, batch.uniform("look"))
        dropped = (draw < self.options.caption_dropout for draw in batch.uniform("caption_dropout"))
        captions = (scene.caption if keys is None else steer.caption(scene) for scene in scenes)
        prompts = ["" if drop else text for text, drop in zip(captions, dropped, strict=True)]
        return {"prompts": prompts, "text": family_of(run).codec.encode_text(prompts), **data}

    def _keys(self, run: Run, batch: Batch) -> Tensor:
        draws = (batch.shared.at("keys", index) for index in batch.indices)
        return torch.stack([steer.draw_keys(draw, controlled_shape(run)[1]) for draw in draws])

    def _film(self, batch: Batch, scenes: list[Scene], keys: Tensor | None) -> Tensor:
        def chance(*purposes: str) -> Tensor:
            return torch.tensor([batch.uniform(purpose) for purpose in purposes]).T

        if keys is not None:
            return steer.film(scenes, chance("row", "column"), keys[:, : self.frames])
        if self.world == "glide":
            return world.film(scenes, chance("speed", "along", "across"))
        coins = chance(*(f"coin.{chunk}" for chunk in range(swerve.chunks_in(self.frames))))
        videos = swerve.film(scenes, chance("row", "column"), coins, self.frames)
        if self.world == "swerve":
            return videos
        draws = (batch.shared.at("texture", index) for index in batch.indices)
        normal = torch.stack([draw.normal((1 + self.frames, weave.PLACES)) for draw in draws])
        return videos + weave.background(scenes, weave.strengths_from(normal))


def _with_any_look(scenes: list[Scene], draws: list[float]) -> list[Scene]:
    """Keep each scene's direction, and replace its colour and shape at random."""
    return [
        world.SCENES[int(draw * len(world.SCENES))]._replace(direction=scene.direction)
        for scene, draw in zip(scenes, draws, strict=True)
    ]
