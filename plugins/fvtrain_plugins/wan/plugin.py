"""The `wan` plugin: which weights each role starts from, and the video's shape."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
from pydantic import Field

from fvtrain import (
    Blueprint,
    Download,
    Location,
    Options,
    Role,
    Run,
    UsageError,
    hookimpl,
    suggest,
)
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.models.family import Codec
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.keys import to_diffusers, to_original
from fvtrain_plugins.wan.role_weights import RoleSource, RoleWeights
from fvtrain_plugins.wan.sources import ModelFolder
from fvtrain_plugins.weights.files import header_of
from fvtrain_plugins.weights.loading import GENERATOR_KEYS

__all__ = ["GENERATOR_KEYS", "RoleSource", "WanFamily"]

MAX_LATENT_CELLS = 2**24  # frames × height × width of the latents; 81 frames of 720p have 302,400
Pixels = Annotated[int, Field(gt=0, le=8192)]


class WanFamily:
    """Wan2.1 and Wan2.2 text-to-video models."""

    kind = "model"
    provides = ("family",)
    reads_shards = True
    own_name, original_name = staticmethod(to_diffusers), staticmethod(to_original)

    class Options(Options):
        model: Location
        """A diffusers pipeline folder or Hub id: text encoder, VAE and every role's default."""
        frames: Annotated[int, Field(gt=0, le=10_001)] = 81
        """Video length, in pixel frames."""
        height: Pixels = 480
        """In pixels."""
        width: Pixels = 832
        """In pixels."""
        text_encoder: Literal["device", "cpu"] = "device"
        """Where the text encoder runs."""
        roles: dict[str, RoleSource] = {}
        """Other starting weights, for a role (`teacher`) or one expert (`student_low`)."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl(tryfirst=True)
    def configure(self, run: Run) -> None:
        options = self.options
        self.weights = RoleWeights(run, options.model, options.roles)
        self.codec: Codec = run.services.get("codec") or WanCodec(
            ModelFolder(options.model), run.device, options.text_encoder == "cpu"
        )
        time, height, width = self.codec.stride
        if (options.frames - 1) % time:
            problem = f"must be one more than a multiple of {time}, not {options.frames}"
            raise run.recipe.error(("plugins", "wan", "frames"), problem)
        frames = (options.frames - 1) // time + 1
        self.latent_shape = (
            self.codec.channels,
            frames,
            options.height // height,
            options.width // width,
        )
        if math.prod(self.latent_shape[1:]) > MAX_LATENT_CELLS:
            problem = f"frames × height × width of the latents may be at most {MAX_LATENT_CELLS:,}"
            raise run.recipe.error(("plugins", "wan"), problem)

    @hookimpl
    def downloads(self, run: Run) -> list[Download]:
        found = self.codec.downloads() if isinstance(self.codec, WanCodec) else []
        for role in Denoiser.roles_of(run):
            found += self.weights.downloads(role)
        return [download for download in found if download]

    @hookimpl
    def check(self, run: Run) -> None:
        roles = Denoiser.roles_of(run)
        known = {name for role in roles for name in (role.name, role.kind)}
        if run.training and (unknown := sorted(self.options.roles.keys() - known)):
            problem = f"no plugin uses this role. {suggest(unknown[0], known)}"
            raise run.recipe.error(("plugins", "wan", "roles", unknown[0]), problem)
        for role in roles:
            self._check_config(run, role, self.config(run, role))

    def config(self, run: Run, role: Role) -> dict[str, Any]:
        config, sketch = self.weights.config(role), run.services.get("sketch")
        depth = config["num_layers"]
        return config | {"num_layers": sketch.depths.get(depth, depth)} if sketch else config

    def blueprint(self, run: Run, role: Role, weights: Path | None) -> Blueprint:
        from fvtrain_plugins.wan.transformer import Wan

        config = self.config(run, role)
        with torch.device("meta"):
            model = Wan.build(config)
        # `check` builds the model too, and has no job to split tokens over.
        model.sequence_group = run.ranks.sequence_group if dist.is_initialized() else None
        source = self.weights.source(role)
        if weights:
            source = RoleSource(weights=Location(weights), strict=source.strict)
        if "sketch" in run.services:  # a dry run needs shapes only
            tensors, key = {n: torch.empty(t.shape) for n, t in model.state_dict().items()}, None
        else:
            tensors, key = self.weights.read(role, source, model.state_dict().keys())
        if weights and run.resuming:
            key = header_of(weights).get("source_key")
        return Blueprint(
            model,
            tensors,
            source=f"{source.weights or source.model or self.options.model} (role '{role.name}')",
            blocks=model.blocks,
            exact=[model.condition_embedder.time_embedder],
            metadata={"config": json.dumps(config), "source_key": key or ""},
        )

    def check_base(self, role: Role) -> None:
        self.weights.check_base(role)

    def origin(self, role: Role) -> RoleSource:
        """Equal for two roles that start from the same weights."""
        source = self.weights.source(role)
        is_pt = source.weights and not source.weights.endswith(".safetensors")
        key = source.key or (role.kind if is_pt else None)
        return RoleSource(model=source.model or self.options.model, weights=source.weights, key=key)

    def weight_keys(self, role: Role) -> list[tuple[str, ...]]:
        """The keys of this plugin's table that name weights for `role`."""
        return [
            ("roles", name, key)
            for name in dict.fromkeys((role.kind, role.name))
            for key in ("model", "weights")
            if getattr(self.options.roles.get(name), key, None)
        ]

    def source_in(self, table: dict[str, Any], name: str, kind: str) -> dict[str, Any]:
        """Where a role of an earlier run came from, given this plugin's table there."""
        source = {"model": table["model"]}
        for each in (kind, name):
            stored = RoleSource(**table["roles"].get(each, {}))
            source |= stored.model_dump(mode="json", exclude_defaults=True)
        return source

    def _check_config(self, run: Run, role: Role, config: dict[str, Any]) -> None:
        channels, text_width = self.codec.channels, self.codec.text_shape[1]
        subject = f"the model of role '{role.name}'"
        if config.get("image_dim") or config["patch_size"][0] != 1:
            raise UsageError(f"{subject} is not a Wan text-to-video transformer")
        if (config["in_channels"], config["text_dim"]) != (channels, text_width):
            raise UsageError(
                f"{subject} takes {config['in_channels']} latent channels and text of width "
                f"{config['text_dim']}, but VAE and text encoder give {channels} and {text_width}"
            )
        if config["num_attention_heads"] % run.ranks.sequence:
            problem = f"must divide the {config['num_attention_heads']} heads of {subject}"
            raise run.recipe.error(("parallel", "sequence"), problem)
        for axis, name in ((1, "height"), (2, "width")):
            multiple = self.codec.stride[axis] * config["patch_size"][axis]
            if getattr(self.options, name) % multiple:
                raise run.recipe.error(
                    ("plugins", "wan", name), f"must be a multiple of {multiple}"
                )
