"""Builds a denoiser's blueprint from its start, for training, sampling and export alike."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from fvtrain import Blueprint, Hook, Location, Role, Run, Service, UsageError
from fvtrain.errors import listed
from fvtrain.roles.placement import check_fit
from fvtrain_plugins.protocols.abilities import CarriesSources, ReadsWeightFiles, Sketches
from fvtrain_plugins.protocols.family import family_of, family_with
from fvtrain_plugins.protocols.planning import DRY_RUN, is_dry
from fvtrain_plugins.weights.controls import add_controls, refuse_unlearned
from fvtrain_plugins.weights.files import read_tensors
from fvtrain_plugins.weights.lora_files import NamesAdapters, OverlayFile, TensorNames, read_overlay
from fvtrain_plugins.weights.lora_layers import LORA
from fvtrain_plugins.weights.mapping import one_tensor_at_a_time
from fvtrain_plugins.weights.migrations import load_on_stored_base, reload_as_0_2
from fvtrain_plugins.weights.overlays import Overlay, with_overlays
from fvtrain_plugins.weights.rules import CURRENT_RULES, Rules, reading_by
from fvtrain_plugins.weights.stack import Stack
from fvtrain_plugins.weights.starts import Start, start_of
from fvtrain_plugins.weights.verifying import verify

GENERATOR_KEYS = ("generator_ema", "generator", "model")
_NOTES = Service[set[str]]("weight_notes")  # those that `note_once` has shown


@Hook
def adapt_blueprint(run: Run, role: Role, blueprint: Blueprint) -> None:
    """Change a denoiser's model before its stored adapters are laid over it."""


@Hook
def added_layers(run: Run, role: Role) -> list[str] | None:
    """Name the layers that `adapt_blueprint` adds, so that `strict = false` keeps their weights."""


@Hook
def load_denoiser_role(run: Run, role: Role) -> bool | None:
    """Load `role` in a way of your own, if it is not loaded yet, and return True."""


@dataclass(kw_only=True)
class LoadedModel(Stack):
    blueprint: Blueprint
    # The last overlay, if the role's LoRA trains it further. The blueprint then lacks it.
    adapter: Overlay | None = None
    # The family's model and the LoRA that its options name, if `bottom` was merged from those.
    family_stack: Stack | None = None
    controls: dict[str, str] = field(default_factory=dict)  # the control of each of their tensors

    @property
    def merged_overlays(self) -> list[tuple[Location, Overlay]]:
        return [(file, overlay) for file, overlay in self.overlays if overlay is not self.adapter]

    def merged(self) -> dict[str, Tensor]:
        """Return the weights that the role starts with, its adapter included."""
        weights = self.blueprint.weights or self.bottom
        return self.adapter.applied(weights) if self.adapter else weights

    def base_of_adapter(self) -> str:
        """Name the model, and the files that are merged into it."""
        return self.describe(self.merged_overlays).replace(f" (role '{self.role.name}')", "")

    def check_controls(self) -> None:
        if self.controls and not is_dry(self.run):
            replaced = (name for _, overlay in self.overlays for name in overlay.replacements)
            refuse_unlearned(self.run, self.role, self.controls, [*self.bottom, *replaced])

    def check_base(self) -> None:
        """Refuse a damaged file, or one that is not on its base. Call it on all ranks."""
        self.check_files()
        run, role, start = self.run, self.role, self.start
        if start.fingerprint is None or (start.top and not self.overlays):
            return  # a whole model has no base
        if self.base_fingerprint() == start.fingerprint:
            return
        load = partial(_load, run, role, start)
        if older := reload_as_0_2(run, load, start.fingerprint, Stack.base_fingerprint):
            self.bottom, self.overlays, self.adapter = older.bottom, older.overlays, older.adapter
            self.blueprint.weights = older.blueprint.weights
            self._fingerprints = older._fingerprints
            run.note(f"{role.name}: its base is read as release 0.2 did, which trained on it")
            return
        base = self.describe(self.overlays[: self.base_height])
        problem = (
            f"the base of role '{role.name}' has changed: {base} has the fingerprint "
            f"{self.base_fingerprint()}, but {start.top or 'the run'} was trained on "
            f"{start.fingerprint}"
        )
        self.refuse_other_base(problem, "Put those weights back")

    def check_files(self) -> None:
        """Check the files that no stored fingerprint covers. Call it on all ranks."""
        run, start, family = self.run, self.start, family_of(self.run)
        files = [file for file in start.layers if file == start.top or not start.is_pinned]
        verify((file.path for file in files), run.ranks)
        if isinstance(family, ReadsWeightFiles):
            family.check_base(self.role)
        if run.resuming:
            return
        if self.family_stack and not start.is_pinned:
            self.family_stack.check_adapter(0)
        for index, (file, _) in enumerate(self.overlays):
            if file == start.top or start.fingerprint is None:
                self.check_adapter(index)

    def record_base(self) -> None:
        """Tell checkpoints what the role needs besides its own file. Call it on all ranks."""
        role, metadata = self.role, self.blueprint.metadata
        if role.trainable and metadata["whole"] == "True":
            return
        files, height = self.start.layers, len(self.overlays)
        if role.trainable and height and (self.adapter or self.run.resuming):
            files, height = files[:-1], height - 1  # the role's next file replaces the last one
        metadata["base_fingerprint"] = fingerprint = self.fingerprint(height)
        role.base = Start(None, tuple(files), self.start.source, fingerprint).base_table()

    def note_overlays(self) -> None:
        run, name = self.run, self.role.name
        if not run.training or run.resuming:
            return
        for file, overlay in self.overlays:
            if overlay is self.adapter:
                run.note(f"{name}: its adapter starts as {overlay}")
            elif overlay.is_adapter:
                run.note(f"{name}: the adapter {overlay} is merged into its weights")
            else:
                share = f"{len(overlay.replacements)} of {len(self.bottom)}"
                run.note(f"{name}: {share} tensors from {file}")

    def prepare(self) -> None:
        """Do what comes between `load_start` and `run.load_role`. Call it on all ranks."""
        if is_dry(self.run):
            return
        self.note_overlays()
        self.check_base()
        if self.run.training:
            self.record_base()


def load_role(run: Run, role: Role) -> None:
    """Give a denoiser's role its model. Call it on all ranks."""
    if role.is_loaded or any(load_denoiser_role(run, role)):
        return
    loaded = load_start(run, role)
    loaded.prepare()
    run.load_role(role, loaded.blueprint)


def check_weights(run: Run, roles: Sequence[Role]) -> None:
    """Compare each role's model with the names and shapes in its files. No value is read."""
    for role in roles:
        load_start(run, role)


def load_start(run: Run, role: Role, start: Start | None = None) -> LoadedModel:
    """Build the family's model for `role`, as plugins adapt it, with its starting weights."""
    start = start or start_of(run, role)
    load = partial(_load, run, role, start)
    is_short_of_memory = role.options.stream or run.settings.precision.frozen == "float8"
    with one_tensor_at_a_time() if is_short_of_memory else nullcontext():
        return load_on_stored_base(run, load, start.fingerprint, start.is_pinned)


def note_once(run: Run, message: str) -> None:
    """A role's weights may be read several times, as they are for the Predictor."""
    notes = run.services.setdefault(_NOTES, set())
    if message not in notes:
        run.note(message)
    notes.add(message)


def note_dropped(run: Run, role: Role, names: list[str]) -> None:
    if names:
        note_once(run, f"{role.name}: {len(names)} tensors dropped: {listed(names)}")


def _load(run: Run, role: Role, start: Start, base_rules: Rules) -> LoadedModel:
    if is_dry(run):
        blueprint, family_stack, files = _sketch(run, role), None, []
    else:
        with reading_by(base_rules):
            blueprint = _with_whole_weights(run, role, start)
            family_stack = _merge_family_adapter(run, role, start, blueprint)
        files = start.layers[1:] if start.whole else start.layers
    before = blueprint.module.state_dict()
    bottom = dict(blueprint.weights or before)
    loaded = LoadedModel(
        run, role, start, blueprint.source, bottom, blueprint=blueprint, family_stack=family_stack
    )

    loaded.controls = add_controls(run, blueprint)
    adapt_blueprint(run, role, blueprint)
    wanted = blueprint.module.state_dict()
    added = sorted(wanted.keys() - before.keys())
    blueprint.metadata["added"] = json.dumps(added)
    blueprint.metadata["whole"] = str(all(p.requires_grad for p in blueprint.module.parameters()))
    if files:
        _lay_over(loaded, files, wanted, added, base_rules)
    if blueprint.weights is not None:
        check_fit(wanted, blueprint.weights, blueprint.source)
    loaded.check_controls()
    return loaded


def _sketch(run: Run, role: Role) -> Blueprint:
    family = family_with(run, Sketches, "plan")
    depth = family.describe(run, role).depth
    blueprint = family.sketch(run, role, run.get(DRY_RUN).depths.get(depth, depth))
    wanted = blueprint.module.state_dict()
    blueprint.weights = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in wanted.items()}
    return blueprint


def _with_whole_weights(run: Run, role: Role, start: Start) -> Blueprint:
    family, whole = family_of(run), start.whole
    if whole is None:
        if start.source:
            family_with(run, CarriesSources, f"starting from {start.source}")
        blueprint = family.blueprint(run, role, None)
        if not isinstance(blueprint, Blueprint):
            kind = type(blueprint).__name__
            raise UsageError(f"the family returns a {kind}, and not a Blueprint")
        return blueprint
    if isinstance(family, ReadsWeightFiles):
        return family.blueprint(run, role, whole)
    # A family may open the file itself, and could not read one that is still in shards.
    blueprint = family.blueprint(run, role, whole if whole.is_file() else None)
    blueprint.weights, blueprint.source = read_tensors(whole), str(whole)
    return blueprint


def _merge_family_adapter(run: Run, role: Role, start: Start, blueprint: Blueprint) -> Stack | None:
    """Merge the LoRA that the family's options name for `role`, if there is one."""
    family = family_of(run)
    if start.whole or not isinstance(family, NamesAdapters):
        return None
    if (named := family.adapter_of(role)) is None:
        return None
    (file, model), wanted = named, blueprint.module.state_dict()
    overlay, weights = read_overlay(file, role.name, _names(run, wanted)), blueprint.weights or {}
    note_once(run, f"{role.name}: the adapter {overlay} is merged into its weights")
    note_dropped(run, role, overlay.dropped)
    blueprint.weights = overlay.applied(weights)
    return Stack(run, role, start, model, weights, [(file.location, overlay)])


def _lay_over(
    loaded: LoadedModel,
    files: list[Location],
    wanted: dict[str, Tensor],
    added: list[str],
    base_rules: Rules,
) -> None:
    run, role, blueprint = loaded.run, loaded.role, loaded.blueprint
    lora, names, preferred = run.find(LORA), _names(run, wanted), (role.kind, *GENERATOR_KEYS)
    alpha = lora.alpha if lora else None
    overlays = []
    for file in files:
        with reading_by(CURRENT_RULES if file == loaded.start.top else base_rules):
            overlays.append(read_overlay(OverlayFile(file, preferred), role.name, names, alpha))
    loaded.overlays = list(zip(files, overlays, strict=True))
    weights = with_overlays(blueprint.weights or wanted, overlays[:-1])
    if lora and lora.has_adapter(role) and lora.can_train_further(overlays[-1], added):
        loaded.adapter = overlays[-1]
        loaded.adapter.check(weights)
    else:
        weights = overlays[-1].applied(weights)
    blueprint.weights = weights
    blueprint.source = " with ".join([blueprint.source, *files])


def _names(run: Run, wanted: dict[str, Tensor]) -> TensorNames:
    family = family_of(run)
    if isinstance(family, ReadsWeightFiles):
        return TensorNames(wanted.keys(), family.own_name, family.original_name)
    return TensorNames(wanted.keys())
