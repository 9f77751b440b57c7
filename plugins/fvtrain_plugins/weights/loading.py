"""Builds a denoiser's blueprint from its start, for training, sampling and export alike."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fvtrain import Blueprint, Hook, Location, Role, Run, Service, UsageError, fingerprint
from fvtrain.roles.placement import check_fit
from fvtrain_plugins.protocols.abilities import CarriesSources, ReadsWeightFiles, Sketches
from fvtrain_plugins.protocols.family import family_of, unsupported
from fvtrain_plugins.protocols.planning import DRY_RUN, is_dry
from fvtrain_plugins.weights.files import header_of, read_tensors
from fvtrain_plugins.weights.lora_files import Names, read_overlay
from fvtrain_plugins.weights.lora_folders import adapter_file
from fvtrain_plugins.weights.lora_layers import LORA
from fvtrain_plugins.weights.migrations import reading_as_0_2
from fvtrain_plugins.weights.overlays import Overlay
from fvtrain_plugins.weights.starts import Start, refuse_other_base, start_of
from fvtrain_plugins.weights.verifying import verify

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
class LoadedModel:
    run: Run
    role: Role
    start: Start
    blueprint: Blueprint
    own: dict[str, Tensor]  # the family's weights, or the whole file's
    overlays: list[tuple[Location, Overlay]] = field(default_factory=list)
    # The last overlay, if the role's LoRA goes on with it. The blueprint then lacks it.
    adapter: Overlay | None = None
    _fingerprints: dict[int, str] = field(init=False, default_factory=dict)  # by number of overlays

    def merged(self) -> dict[str, Tensor]:
        """The weights that the role starts with, its adapter included."""
        weights = self.blueprint.weights or self.own
        return self.adapter.applied(weights) if self.adapter else weights

    def base_of_adapter(self) -> str:
        """In words: the model, and the files that are merged into it."""
        merged = [each for each in self.overlays if each[1] is not self.adapter]
        return self._describe(merged).replace(f" (role '{self.role.name}')", "")

    def check_base(self) -> None:
        """Refuse a damaged file, or one that is not on its base. Call it on all ranks."""
        self.check_files()
        start = self.start
        if start.fingerprint is None or (start.top and not self.overlays):
            return  # a whole model stands on nothing
        found = self._fingerprint(self._base_overlays())
        if found == start.fingerprint or self._take_base_of_release_0_2():
            return
        problem = (
            f"the base of role '{self.role.name}' has changed: "
            f"{self._describe(self._base_overlays())} has the fingerprint {found}, but "
            f"{start.top or 'the run'} was trained on {start.fingerprint}"
        )
        refuse_other_base(self.run, self.role, start, problem, "Put those weights back")

    def check_files(self) -> None:
        """The part of `check_base` that is about files which no stored fingerprint covers."""
        run, start, family = self.run, self.start, family_of(self.run)
        files = [file for file in start.layers if file == start.top or not start.is_pinned]
        verify((file.path for file in files), run.ranks)
        if isinstance(family, ReadsWeightFiles):
            family.check_base(self.role)
        for index, (file, _) in enumerate(self.overlays):
            if not run.resuming and (file == start.top or start.fingerprint is None):
                self._check_adapter(index)

    def _check_adapter(self, index: int) -> None:
        """fvtrain's adapters name their base. It may lie under further ones, as LoRAs add up."""
        file = self.overlays[index][0]
        expected = header_of(file.path).get("base_fingerprint")
        if expected in (None, self.start.fingerprint):
            return
        stacks = (self.overlays[:height] for height in range(index, -1, -1))
        if not any(self._fingerprint(stack) == expected for stack in stacks):
            problem = (
                f"{file} was trained on another base ({expected}) than "
                f"{self._describe(self.overlays[:index])}"
            )
            remedy = "--from with its run brings both"
            refuse_other_base(self.run, self.role, self.start, problem, remedy)

    def _base_overlays(self) -> list[tuple[Location, Overlay]]:
        return self.overlays[:-1] if self.start.top else self.overlays

    def _take_base_of_release_0_2(self) -> bool:
        """Whether the files, as that release read them, are the base. If so, they are read so."""
        try:
            then = _load_start(self.run, self.role, self.start, base_as_0_2=True)
        except UsageError:
            return False
        if then._fingerprint(then._base_overlays()) != self.start.fingerprint:
            return False
        self.own, self.overlays, self.adapter = then.own, then.overlays, then.adapter
        self.blueprint.weights, self._fingerprints = then.blueprint.weights, then._fingerprints
        self.run.services[_base_of_release_0_2(self.start)] = True
        self.run.note(f"{self.role.name}: its base is read as release 0.2 did, which trained on it")
        return True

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
        self._source = self.blueprint.source


def load_start(run: Run, role: Role, start: Start | None = None) -> LoadedModel:
    """The family's model for `role`, as plugins adapt it, under the files that it starts from."""
    start = start or start_of(run, role)
    if run.find(_base_of_release_0_2(start)):
        return _load_start(run, role, start, base_as_0_2=True)
    try:
        return _load_start(run, role, start)
    except UsageError:
        if start.is_pinned:  # a run may stand on a file that is refused today
            with suppress(UsageError):
                return _load_start(run, role, start, base_as_0_2=True)
        raise


def _base_of_release_0_2(start: Start) -> Service[bool]:
    return Service(f"base_of_release_0_2.{start.fingerprint}")


def _load_start(run: Run, role: Role, start: Start, base_as_0_2: bool = False) -> LoadedModel:
    if is_dry(run):
        blueprint, files = _sketch(run, role), []
    else:
        with reading_as_0_2(base_as_0_2):
            blueprint = _with_whole_weights(run, role, start)
        files = start.layers[1:] if start.whole else start.layers
    before = blueprint.module.state_dict()
    loaded = LoadedModel(run, role, start, blueprint, dict(blueprint.weights or before))

    adapt_blueprint(run, role, blueprint)
    wanted = blueprint.module.state_dict()
    added = sorted(wanted.keys() - before.keys())
    blueprint.metadata["added"] = json.dumps(added)
    blueprint.metadata["whole"] = str(all(p.requires_grad for p in blueprint.module.parameters()))
    if files:
        _lay_over(loaded, files, wanted, added, base_as_0_2)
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
    loaded: LoadedModel,
    files: list[Location],
    wanted: dict[str, Tensor],
    added: list[str],
    base_as_0_2: bool,
) -> None:
    run, role, blueprint = loaded.run, loaded.role, loaded.blueprint
    family, lora = family_of(run), run.find(LORA)
    names = Names(wanted.keys())
    if isinstance(family, ReadsWeightFiles):
        names = Names(wanted.keys(), family.own_name, family.original_name)
    alpha = lora.alpha if lora else None
    overlays = []
    for file in files:
        with reading_as_0_2(base_as_0_2 and file != loaded.start.top):
            path = adapter_file(file.path, role.name)
            overlays.append(read_overlay(path, names, (role.kind, *GENERATOR_KEYS), alpha))
    loaded.overlays = list(zip(files, overlays, strict=True))
    weights = _applied(blueprint.weights or wanted, overlays[:-1])
    if lora and lora.has_adapter(role) and lora.can_go_on_with(overlays[-1], added):
        loaded.adapter = overlays.pop()
        loaded.adapter.check(weights)
    else:
        weights = overlays[-1].applied(weights)
    blueprint.weights = weights
    blueprint.source = " with ".join([blueprint.source, *files])


def say_what_is_laid_over(loaded: LoadedModel) -> None:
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


def prepare_role(loaded: LoadedModel) -> None:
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
