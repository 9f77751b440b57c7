"""The `wan` plugin: which weights each role starts from, and the video's shape."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from fvtrain import Blueprint, Location, Options, Role, Run, UsageError, hookimpl, suggest
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.models.family import Codec
from fvtrain_plugins.models.stored import is_whole, read_metadata, stored_path
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.sources import ModelFolder, read_weights

GENERATOR_KEYS = ("generator_ema", "generator", "model")


class RoleSource(Options):
    model: Location | None = None
    """A folder or Hub id, in diffusers' or Wan's original layout. Unset: `plugins.wan.model`."""
    weights: Location | Literal[False] = False
    """A `.safetensors` or Self-Forcing `.pt` file to load in place of the model's weights."""
    key: str | None = None
    """The entry of a `.pt`. Unset: the role's name, `generator_ema`, `generator` or `model`."""
    strict: bool = True
    """False drops unknown tensors of `weights`, and takes missing ones from the model."""


class WanFamily:
    """Wan2.1 and Wan2.2 text-to-video models."""

    kind = "model"
    provides = ("family",)

    class Options(Options):
        model: Location
        """A diffusers pipeline folder or Hub id: text encoder, VAE and every role's default."""
        frames: PositiveInt = 81
        """Video length, in pixel frames."""
        height: PositiveInt = 480
        """In pixels."""
        width: PositiveInt = 832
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

    @hookimpl
    def check(self, run: Run) -> None:
        roles = [expert.role for denoiser in Denoiser.all_of(run) for expert in denoiser.experts]
        known = {name for role in roles for name in (role.name, role.kind)}
        for name in self.options.roles.keys() - known if run.training else ():
            problem = f"no plugin uses this role. {suggest(name, known)}"
            raise run.recipe.error(("plugins", "wan", "roles", name), problem)
        for role in roles:
            self._check_config(run, role, self.config(run, role))

    def config(self, run: Run, role: Role) -> dict[str, Any]:
        config, sketch = self._stored_config(run, role), run.services.get("sketch")
        depth = config["num_layers"]
        return config | {"num_layers": sketch.depths.get(depth, depth)} if sketch else config

    def _stored_config(self, run: Run, role: Role) -> dict[str, Any]:
        stored, source = stored_path(run, role), self._source(role)
        file = stored if stored and is_whole(stored) else source.weights and source.weights.path
        if file and not file.is_file():
            if "sketch" not in run.services:
                raise UsageError(f"the weights of role '{role.name}' do not exist: {file}")
        elif file and file.suffix == ".safetensors" and "config" in (header := read_metadata(file)):
            return dict(json.loads(header["config"]))
        folder = ModelFolder(source.model or self.options.model)
        if folder.subfolder(low_noise=True):
            self._check_boundary(run, role, folder)
        return folder.transformer(role.name.endswith("_low"))[1]

    def blueprint(self, run: Run, role: Role, weights: Path | None) -> Blueprint:
        from fvtrain_plugins.wan.transformer import Wan

        config = self.config(run, role)
        with torch.device("meta"):
            model = Wan.build(config)
        model.sequence_group = run.ranks.sequence_group
        source = RoleSource(weights=Location(weights)) if weights else self._source(role)
        if "sketch" in run.services:  # a dry run needs shapes only
            tensors, key = {n: torch.empty(t.shape) for n, t in model.state_dict().items()}, None
        else:
            tensors, key = self._read(run, role, source)
        return Blueprint(
            model,
            tensors,
            source=f"{source.weights or source.model or self.options.model} (role '{role.name}')",
            blocks=model.blocks,
            exact=[model.condition_embedder.time_embedder],
            metadata={"config": json.dumps(config), "source_key": key or ""},
        )

    def _read(
        self, run: Run, role: Role, source: RoleSource
    ) -> tuple[dict[str, torch.Tensor], str | None]:
        folder = ModelFolder(source.model or self.options.model)
        tensors: dict[str, torch.Tensor] = {}
        if not source.weights or not source.strict:
            tensors = folder.weights(folder.transformer(role.name.endswith("_low"))[0])
        if not source.weights:
            return tensors, None
        own, key = read_weights(source.weights.path, source.key, (role.kind, *GENERATOR_KEYS))
        if not source.strict:
            dropped, kept = own.keys() - tensors.keys(), tensors.keys() - own.keys()
            run.note(f"{role.name}: {len(dropped)} tensors dropped, {len(kept)} from the model")
            own = {name: tensor for name, tensor in own.items() if name not in dropped}
        if key and run.training:
            run.note(f"{role.name}: '{key}' of {source.weights}")
        return tensors | own, key

    def origin(self, role: Role) -> RoleSource:
        """Equal for two roles that start from the same weights."""
        source = self._source(role)
        key = source.key or (
            role.kind if source.weights and source.weights.path.suffix != ".safetensors" else None
        )
        return RoleSource(model=source.model or self.options.model, weights=source.weights, key=key)

    def _source(self, role: Role) -> RoleSource:
        tables = (self.options.roles.get(name, RoleSource()) for name in (role.kind, role.name))
        return RoleSource(**{key: getattr(t, key) for t in tables for key in t.model_fields_set})

    def _check_boundary(self, run: Run, role: Role, folder: ModelFolder) -> None:
        if role.name == role.kind:
            raise UsageError(
                f"{folder.location} has two experts, but role '{role.name}' has one; select "
                "plugins.moe_boundary, or name one transformer's folder as the role's model"
            )
        trained = (folder.read_json("model_index.json") or {}).get("boundary_ratio")
        wanted = run.services["experts"].options.boundary
        if trained is not None and trained != wanted:
            if not role.trainable:
                problem = f"is {wanted}, but the frozen '{role.name}' was trained for {trained}"
                raise run.recipe.error(("plugins", "moe_boundary", "boundary"), problem)
            run.note(f"{role.name}: the boundary moves from {trained} to {wanted}")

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
