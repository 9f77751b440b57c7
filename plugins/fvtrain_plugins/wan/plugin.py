"""The `wan` plugin: which weights each role starts from, and the video's shape."""

import json
import math
from collections.abc import Collection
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
    listed,
    suggest,
)
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.models.family import Codec
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.keys import to_diffusers, to_original
from fvtrain_plugins.wan.sources import CONFIGS, ModelFolder, read_weights, weight_patterns
from fvtrain_plugins.weights.files import header_of, is_pickle, is_there, read_tensors
from fvtrain_plugins.weights.loading import GENERATOR_KEYS
from fvtrain_plugins.weights.lora_files import Names, holds_adapter, read_overlay
from fvtrain_plugins.weights.starts import start_of

MAX_LATENT_CELLS = 2**24  # frames × height × width of the latents; 81 frames of 720p have 302,400
Pixels = Annotated[int, Field(gt=0, le=8192)]


class RoleSource(Options):
    model: Location | None = None
    """A folder or Hub id, in diffusers' or Wan's original layout. Unset: `plugins.wan.model`."""
    weights: Location | Literal[False] = False
    """A `.safetensors` or Self-Forcing `.pt` file in place of its weights, or a LoRA to merge."""
    key: str | None = None
    """The entry of a `.pt`. Unset: the role's name, `generator_ema`, `generator` or `model`."""
    strict: bool = True
    """False drops unknown tensors, and takes those that `weights` lacks from the model."""


class WanFamily:
    """Wan2.1 and Wan2.2 text-to-video models."""

    kind = "model"
    provides = ("family",)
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
        self.run, options = run, self.options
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
            start = start_of(run, role)
            is_known = all(file.exists() or not file.download for file in start.named)
            if is_known and start.whole:
                continue
            source = self._source(role)
            folder = ModelFolder(source.model or self.options.model)
            found.append(folder.download(*CONFIGS))
            if source.weights:
                found.append(source.weights.download)
            if not (source.weights and source.strict) or self._is_adapter(source.weights):
                found.append(folder.download(*weight_patterns(_subfolder(folder, role))))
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
        config, sketch = self._stored_config(run, role), run.services.get("sketch")
        depth = config["num_layers"]
        return config | {"num_layers": sketch.depths.get(depth, depth)} if sketch else config

    def _stored_config(self, run: Run, role: Role) -> dict[str, Any]:
        source, file = self._source(role), start_of(run, role).whole
        # A dry run does without a file that is not there yet.
        if (
            not file
            and source.weights
            and ("sketch" not in run.services or source.weights.exists())
        ):
            file = self._checked_file(run, role, source)
        if file and "config" in (header := header_of(file)):
            return dict(json.loads(header["config"]))
        folder = ModelFolder(source.model or self.options.model)
        if folder.subfolder(low_noise=True):
            self._check_boundary(run, role, folder)
        return folder.transformer(role.name.endswith("_low"))[1]

    def _checked_file(self, run: Run, role: Role, source: RoleSource) -> Path:
        assert source.weights
        file = source.weights.path
        if not is_there(file):
            raise UsageError(f"the weights of role '{role.name}' do not exist: {file}")
        if source.key and not is_pickle(file):
            has_own = "key" in self.options.roles.get(role.name, RoleSource()).model_fields_set
            key = ("plugins", "wan", "roles", role.name if has_own else role.kind, "key")
            problem = f"is for a .pt file, which {file} is not; pass --unset {'.'.join(key)}"
            raise run.recipe.error(key, problem)
        return file

    def blueprint(self, run: Run, role: Role, weights: Path | None) -> Blueprint:
        from fvtrain_plugins.wan.transformer import Wan

        config = self.config(run, role)
        with torch.device("meta"):
            model = Wan.build(config)
        model.sequence_group = run.ranks.sequence_group if dist.is_initialized() else None
        weights = weights or start_of(run, role).whole
        source = RoleSource(weights=Location(weights)) if weights else self._source(role)
        if "sketch" in run.services:  # a dry run needs shapes only
            tensors, key = {n: torch.empty(t.shape) for n, t in model.state_dict().items()}, None
        else:
            tensors, key = self._read(run, role, source, model.state_dict().keys())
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

    def _read(
        self, run: Run, role: Role, source: RoleSource, wanted: Collection[str]
    ) -> tuple[dict[str, torch.Tensor], str | None]:
        folder = ModelFolder(source.model or self.options.model)
        if not source.weights:
            tensors = folder.weights(_subfolder(folder, role))
            return tensors if source.strict else _without_unknown(run, role, tensors, wanted), None
        path, preferred = source.weights.path, (role.kind, *GENERATOR_KEYS)
        if self._is_adapter(source.weights):
            adapter = read_overlay(path, Names(wanted, to_diffusers, to_original), preferred)
            run.note(f"{role.name}: the adapter {source.weights} is merged into its weights")
            return adapter.applied(folder.weights(_subfolder(folder, role))), None
        tensors, key = read_weights(path, source.key, preferred)
        if key and run.training:
            run.note(f"{role.name}: '{key}' of {source.weights}")
        if source.strict:
            return tensors, key
        tensors = _without_unknown(run, role, tensors, wanted)
        if not tensors:
            raise UsageError(f"{source.weights} holds no tensor of the model of '{role.name}'")
        if missing := [name for name in wanted if name not in tensors]:
            run.note(f"{role.name}: {len(missing)} tensors from the model: {listed(missing)}")
        return folder.weights(_subfolder(folder, role)) | tensors, key

    def _is_adapter(self, weights: Location) -> bool:
        if not weights.exists():
            return False
        path = weights.path
        return path.is_dir() or (not is_pickle(path) and holds_adapter(read_tensors(path)))

    def origin(self, role: Role) -> RoleSource:
        """Equal for two roles that start from the same weights."""
        source = self._source(role)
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

    def _source(self, role: Role) -> RoleSource:
        if carried := start_of(self.run, role).source:
            at = ("plugins", "stored_weights", "bases", role.name, "source")
            return self.run.recipe.validate(RoleSource, carried, at)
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


def _subfolder(folder: ModelFolder, role: Role) -> str:
    return folder.transformer(role.name.endswith("_low"))[0]


def _without_unknown(
    run: Run, role: Role, tensors: dict[str, torch.Tensor], wanted: Collection[str]
) -> dict[str, torch.Tensor]:
    """Tensors of a layer that another plugin adds, such as VSA's gates, are known too."""
    added = [
        f".{layer}."
        for name, service in run.services.items()
        if name.startswith("adapter.") and hasattr(service, "layers_for")
        for layer in service.layers_for(role)
    ]
    dropped = [n for n in tensors if n not in wanted and not any(layer in n for layer in added)]
    if dropped:
        run.note(f"{role.name}: {len(dropped)} tensors dropped: {listed(dropped)}")
    return {name: tensor for name, tensor in tensors.items() if name not in dropped}
