"""Builds a denoiser's blueprint from its start, for training, sampling and export alike."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fvtrain import Blueprint, Hook, Location, Role, Run, UsageError, check_fit, fingerprint
from fvtrain_plugins.api import earlier
from fvtrain_plugins.api.abilities import CarriesSources, ReadsWeightFiles, Sketches
from fvtrain_plugins.api.adapters import LORA
from fvtrain_plugins.api.family import family_of, unsupported
from fvtrain_plugins.api.planning import DRY_RUN, is_dry
from fvtrain_plugins.weights.files import header_of, read_tensors
from fvtrain_plugins.weights.lora_files import Names, read_overlay
from fvtrain_plugins.weights.overlays import Overlay
from fvtrain_plugins.weights.starts import Start, start_of

GENERATOR_KEYS = ("generator_ema", "generator", "model")


@Hook
def adapt_blueprint(run: Run, role: Role, blueprint: Blueprint) -> None:
    """Change a denoiser's model before its stored adapters are laid over it."""


@Hook
def added_layers(run: Run, role: Role) -> list[str] | None:
    """The names of the layers that `adapt_blueprint` adds, for a family that sifts a file."""


@Hook
def load_denoiser_role(run: Run, role: Role) -> bool | None:
    """Load `role` in a way of your own, if it is not loaded yet, and return True."""


@dataclass
class Loaded:
    run: Run
    role: Role
    start: Start
    blueprint: Blueprint
    own: dict[str, Tensor]  # the family's weights, or the whole file's
    overlays: list[tuple[Location, Overlay]] = field(default_factory=list)
    # The last overlay, if the role's LoRA goes on with it. The blueprint then lacks it.
    adapter: Overlay | None = None

    def merged(self) -> dict[str, Tensor]:
        """The weights that the role starts with, its adapter included."""
        weights = self.blueprint.weights or self.own
        return self.adapter.applied(weights) if self.adapter else weights

    def base_of_adapter(self) -> str:
        """In words: the model, and the files that are merged into it."""
        merged = [each for each in self.overlays if each[1] is not self.adapter]
        return self._describe(merged).replace(f" (role '{self.role.name}')", "")

    def check_base(self) -> None:
        """Notice if a file is not on the base that it was trained on. Call it on all ranks."""
        start, name, family = self.start, self.role.name, family_of(self.run)
        if isinstance(family, ReadsWeightFiles):
            family.check_base(self.role)
        if not self.overlays and start.top:
            return  # a whole model stands on nothing
        under = self.overlays[:-1] if start.top else self.overlays
        expected, strict = start.fingerprint, start.strict
        if expected is None and start.top:
            expected, strict = header_of(start.top.path).get("base_fingerprint"), False
        if expected is None or expected == (found := self._fingerprint(under)):
            return
        problem = (
            f"the base of role '{name}' has changed: {self._describe(under)} has the fingerprint "
            f"{found}, but {start.top or 'the run'} was trained on {expected}"
        )
        if strict:
            flag = f"--set plugins.stored_weights.bases.{name}.strict=false"
            flag = "--allow-changes" if self.run.resuming else flag
            raise UsageError(f"{problem}. Put those weights back, or pass {flag}")
        self.run.note(f"warning: {problem}")

    def record_base(self) -> None:
        """Say, for checkpoints, what the role needs besides its own file. Call it on all ranks."""
        role, metadata = self.role, self.blueprint.metadata
        if role.trainable and metadata["whole"] == "True":
            return
        files, under = self.start.layers, self.overlays
        if role.trainable and under and (self.adapter or self.run.resuming):
            files, under = files[:-1], under[:-1]  # the role's own file takes its place
        metadata["base_fingerprint"] = found = self._fingerprint(under)
        role.base = Start(None, tuple(files), self.start.source, found).base_table()

    def _fingerprint(self, overlays: Sequence[tuple[Location, Overlay]]) -> str:
        if len(overlays) not in self._fingerprints:
            weights = _applied(self.own, [overlay for _, overlay in overlays])
            self._fingerprints[len(overlays)] = fingerprint(weights, self.run.ranks)
        return self._fingerprints[len(overlays)]

    def _describe(self, overlays: Sequence[tuple[Location, Overlay]]) -> str:
        return " with ".join([self._source, *(file for file, _ in overlays)])

    def __post_init__(self) -> None:
        self._fingerprints: dict[int, str] = {}
        self._source = self.blueprint.source


def load_start(run: Run, role: Role, start: Start | None = None) -> Loaded:
    """The family's model for `role`, as plugins adapt it, under the files that it starts from."""
    start = start or start_of(run, role)
    if is_dry(run):
        blueprint, files = _sketch(run, role), []
    else:
        blueprint = _with_whole_weights(run, role, start)
        files = start.layers[1:] if start.whole else start.layers
    before = blueprint.module.state_dict()
    loaded = Loaded(run, role, start, blueprint, dict(blueprint.weights or before))

    adapt_blueprint(run, role, blueprint)
    earlier.adapt_blueprint(run, role, blueprint)
    wanted = blueprint.module.state_dict()
    added = sorted(wanted.keys() - before.keys())
    blueprint.metadata["added"] = json.dumps(added)
    blueprint.metadata["whole"] = str(all(p.requires_grad for p in blueprint.module.parameters()))
    if files:
        _lay_over(loaded, files, wanted, added)
    if blueprint.weights is not None:
        check_fit(wanted, blueprint.weights, blueprint.source)
    return loaded


def _sketch(run: Run, role: Role) -> Blueprint:
    family = family_of(run)
    if not isinstance(family, Sketches):
        raise unsupported(run, Sketches, "plan")
    depth = family.describe(run, role).depth
    blueprint = family.sketch(run, role, run.get(DRY_RUN).depths.get(depth, depth))
    wanted = blueprint.module.state_dict()
    blueprint.weights = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in wanted.items()}
    return blueprint


def _with_whole_weights(run: Run, role: Role, start: Start) -> Blueprint:
    family, whole = family_of(run), start.whole
    if whole is None:
        if start.source and not isinstance(family, CarriesSources):
            raise unsupported(run, CarriesSources, f"starting from {start.source}")
        return _checked(family.blueprint(run, role, None))
    if isinstance(family, ReadsWeightFiles):
        return family.blueprint(run, role, whole)
    # A family may open the file itself, and could not read one that is still in shards.
    blueprint = family.blueprint(run, role, whole if whole.is_file() else None)
    blueprint.weights, blueprint.source = read_tensors(whole), str(whole)
    return blueprint


def _checked(blueprint: object) -> Blueprint:
    if not isinstance(blueprint, Blueprint):
        raise UsageError(f"the family returns a {type(blueprint).__name__}, and not a Blueprint")
    return blueprint


def _lay_over(
    loaded: Loaded, files: list[Location], wanted: dict[str, Tensor], added: list[str]
) -> None:
    run, role, blueprint = loaded.run, loaded.role, loaded.blueprint
    family, lora = family_of(run), run.find(LORA)
    names = Names(wanted.keys())
    if isinstance(family, ReadsWeightFiles):
        names = Names(wanted.keys(), family.own_name, family.original_name)
    alpha = lora.alpha if lora else None
    overlays = [read_overlay(f.path, names, (role.kind, *GENERATOR_KEYS), alpha) for f in files]
    loaded.overlays = list(zip(files, overlays, strict=True))
    weights = _applied(blueprint.weights or wanted, overlays[:-1])
    if lora and lora.has_adapter(role) and lora.can_go_on_with(overlays[-1], added):
        loaded.adapter = overlays.pop()
        loaded.adapter.check(weights)
    else:
        weights = overlays[-1].applied(weights)
    blueprint.weights = weights
    blueprint.source = " with ".join([blueprint.source, *files])


def say_what_is_laid_over(loaded: Loaded) -> None:
    run, name = loaded.run, loaded.role.name
    if not run.training or run.resuming:
        return
    for file, overlay in loaded.overlays:
        if overlay is loaded.adapter:
            run.note(f"{name}: its adapter starts as {overlay}")
        elif overlay.is_adapter:
            run.note(f"{name}: the adapter {overlay} is merged into its weights")
        else:
            run.note(
                f"{name}: {len(overlay.replacements)} of {len(loaded.own)} tensors from {file}"
            )


def _applied(weights: Mapping[str, Tensor], overlays: Sequence[Overlay]) -> dict[str, Tensor]:
    for overlay in overlays:
        weights = overlay.applied(weights)
    return dict(weights)


def prepare_role(loaded: Loaded) -> None:
    """What comes between `load_start` and `run.load_role`. Call it on all ranks."""
    if is_dry(loaded.run):
        return
    say_what_is_laid_over(loaded)
    loaded.check_base()
    if loaded.run.training:
        loaded.record_base()


def load_role(run: Run, role: Role) -> None:
    """Give a denoiser's role its model. Call it on all ranks."""
    if role.is_loaded or any(load_denoiser_role(run, role)):
        return
    loaded = load_start(run, role)
    prepare_role(loaded)
    run.load_role(role, loaded.blueprint)


def blueprint_of(run: Run, role: Role) -> Blueprint:
    return load_start(run, role).blueprint


def check_weights(run: Run, roles: Sequence[Role]) -> None:
    """Compare each role's model with the names and shapes in its files. No value is read."""
    for role in roles:
        load_start(run, role)
