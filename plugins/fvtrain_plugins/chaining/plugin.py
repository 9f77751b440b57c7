"""The `stored_weights` plugin, which also carries out `--from`."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from fvtrain import Blueprint, Download, Location, Options, Role, Run, UsageError, hookimpl
from fvtrain.config.recipe import walk
from fvtrain.errors import listed, suggest
from fvtrain_plugins.api import CarriesSources, Denoiser, dry_run_options, family_of, is_dry
from fvtrain_plugins.data.frame_rate import inherit_rate
from fvtrain_plugins.protocols.family import name_of_family
from fvtrain_plugins.weights.files import is_available, is_whole, read_tensors
from fvtrain_plugins.weights.lora_folders import download_of
from fvtrain_plugins.weights.starts import (
    STORED_WEIGHTS,
    Start,
    Trained,
    default_start,
    keys_on_command_line,
    run_that_saved,
    weight_keys,
)
from fvtrain_plugins.weights.verifying import verify

T = TypeVar("T")


class Base(Options):
    files: list[Location] = []
    """The files under the role's adapter, lowest first: a whole model, and adapters to merge."""
    source: dict[str, Any] | None = None
    """The family's keys for the role, in place of the recipe's. A checkpoint fills this in."""
    fingerprint: str | None = None
    """The fingerprint that the base's weights must have. A checkpoint fills this in."""
    strict: bool = True
    """False lets an adapter lie on another base than it was trained on, with a warning."""


class Inherited(NamedTuple):
    start: Start
    earlier: Trained
    description: str


class StoredWeights:
    """Starts roles from earlier runs and weight files. `sample`, `eval` and `export` use it too."""

    kind = "model"
    provides = (STORED_WEIGHTS,)
    free_keys = ("bases", "bases.*")  # a base may move, as its fingerprint still guards its values

    class Options(Options):
        runs: list[Path] = []
        """Runs, checkpoints or exports to start each role from; the last wins. `--from` sets it."""
        roles: dict[str, Location] = {}
        """For each role, a file such as `runs/a/latest/student_ema.safetensors`, or a LoRA."""
        bases: dict[str, Base] = {}
        """For each role, the base model that its file in `roles` is laid over."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def start_of(self, run: Run, role: Role) -> Start:
        inherited = self._inherited(run, role)
        top = self._entry_for(self.options.roles, role)
        start = inherited.start if inherited else Start(top)
        base = self._entry_for(self.options.bases, role) or Base()
        start = Start(
            start.top,
            tuple(base.files) or start.files,
            base.source or start.source,
            base.fingerprint or start.fingerprint,
            base.strict,
        )
        if not run.training and _names_other_weights(run, role):
            # A frozen role may be given other weights. An adapter stays bound to its base.
            start = replace(start, strict=start.strict and start.top is not None)
            if keys_on_command_line(run, role):
                start = replace(start, source=None, files=_adapters_of(start))
        # A whole model replaces a checkpoint's base, but not the adapters that the user has named.
        key = run.key_of(self, "bases", role.name, "files")
        if not (start.top and _is_whole(start.top)) or run.recipe.is_filled_in(key):
            return start
        adapters = _adapters_of(start)
        return Start(files=(start.top, *adapters), strict=start.strict) if adapters else start

    def earlier_run_of(self, run: Run, role: Role) -> Trained | None:
        """Return the run of `--from` that `role` takes its weights from."""
        inherited = self._inherited(run, role)
        return inherited.earlier if inherited else None

    @hookimpl
    def downloads(self) -> list[Download]:
        in_bases = (file for base in self.options.bases.values() for file in base.files)
        downloads = map(download_of, (*self.options.roles.values(), *in_bases))
        return [download for download in downloads if download]

    @hookimpl(tryfirst=True)
    def check(self, run: Run) -> None:
        known = {name for role in run.roles.values() for name in (role.name, role.kind)}
        for table in ("roles", "bases"):
            unknown = sorted(getattr(self.options, table).keys() - known)
            if unknown and run.training:
                key = run.key_of(self, table, unknown[0])
                raise run.recipe.error(key, f"no such role. {suggest(unknown[0], known)}")
        if run.resuming:
            return
        for role in run.roles.values():
            self._refuse_ignored_keys(run, role)
        if self.options.runs:
            self._note_inherited(run)

    @hookimpl(specname="check", tryfirst=True)
    def keep_frame_rate(self, run: Run) -> dict[str, float]:
        if not run.training or is_dry(run):
            return {}
        return inherit_rate(run, None if run.resuming else self._run_that_sets_the_rate(run))

    def _run_that_sets_the_rate(self, run: Run) -> Trained | None:
        """A distilled student takes its teacher's frame rate, and any other keeps its own."""
        teacher = Denoiser.find(run, "teacher")
        if teacher is None:
            students = (role for role in run.roles.values() if role.kind == "student")
            earlier_runs = (self.earlier_run_of(run, role) for role in students)
            return next(filter(None, earlier_runs), None)
        role = teacher.experts[0].role
        start, values = self.start_of(run, role), dict(walk(run.resolved_recipe()))
        locations = [*reversed(start.all_files), *(start.source or {}).values()]
        locations += [values.get(key) for key in weight_keys(run, role)]
        paths = (Location(location) for location in locations if isinstance(location, str))
        return next(filter(None, map(run_that_saved, paths)), None)

    @hookimpl(tryfirst=True)
    def setup(self, run: Run) -> None:
        if run.resuming or is_dry(run):
            return
        tops = (self.start_of(run, role).top for role in run.roles.values())
        verify((top.path for top in tops if top), run.ranks)

    @hookimpl(trylast=True)
    def before_load(self, run: Run, role: Role, blueprint: Blueprint) -> None:
        """Load the files of roles that other plugins build. Denoisers have theirs by now."""
        if run.resuming or is_dry(run) or Denoiser.find(run, role.kind):
            return
        for file in self.start_of(run, role).layers:
            weights = blueprint.weights or blueprint.module.state_dict()
            blueprint.weights, blueprint.source = {**weights, **read_tensors(file.path)}, str(file)

    @dry_run_options.impl
    def dry_run_options(self) -> dict[str, Any]:
        """Keep the files that exist, as their headers give their models' sizes."""
        files = {role: file for role, file in self.options.roles.items() if is_available(file)}
        return {"roles": files, "bases": {}}

    @cached_property
    def _earlier_runs(self) -> list[Trained]:
        return [Trained.at(path) for path in self.options.runs]

    def _entry_for(self, table: dict[str, T], role: Role) -> T | None:
        return table.get(role.name) or table.get(role.kind)

    def _inherited(self, run: Run, role: Role) -> Inherited | None:
        if self._entry_for(self.options.roles, role):
            return None
        for earlier in reversed(self._earlier_runs):
            if inherited := _inherit(run, role, earlier):
                run.recipe.commits.update(earlier.commits_under(inherited.start))
                return inherited
        return None

    def _refuse_ignored_keys(self, run: Run, role: Role) -> None:
        whole = self.start_of(run, role).whole
        if whole and (keys := keys_on_command_line(run, role)):
            problem = (
                f"would not be used, as {whole} is a whole model. To replace that, or to lay a "
                f"LoRA over it, name the file as {'.'.join(run.key_of(self, 'roles', role.name))}"
            )
            raise run.recipe.error(keys[0], problem)

    def _note_inherited(self, run: Run) -> None:
        by_role = {role.name: self._inherited(run, role) for role in run.roles.values()}
        if not any(by_role.values()):
            runs = listed(map(str, self._earlier_runs))
            raise UsageError(f"--from: no role of this recipe takes anything from {runs}")
        if is_dry(run) or not run.training:
            return
        for name, inherited in by_role.items():
            role = run.roles[name]
            if inherited:
                start = inherited.start
                base_names = [*map(str, (start.source or {}).values()), *start.files]
                base = f" ({', '.join(base_names)})" if base_names else ""
                run.note(f"{name}: {inherited.description} from {inherited.earlier}{base}")
            # A role with a default start follows another role, which has its own note.
            elif default_start(role.kind) not in run.services or weight_keys(run, role):
                run.note(f"{name}: not from an earlier run, but as the recipe says")


def _inherit(run: Run, role: Role, earlier: Trained) -> Inherited | None:
    """Return what `role` takes from `earlier`, if anything. Two experts may take one model."""
    name = role.name if role.name in earlier.starts else role.kind
    if name not in earlier.starts:
        if f"{role.kind}_high" in earlier.starts and not keys_on_command_line(run, role):
            raise UsageError(
                f"{earlier} has two experts, but role '{role.name}' has one; select "
                f"plugins.moe_boundary, or name one expert's weights with --set"
            )
        return None
    if keys_on_command_line(run, role):
        return None
    learned = name in earlier.descriptions
    # A recipe that names its teacher means that one, whichever taught the earlier stage.
    if not learned and role.kind != "student" and weight_keys(run, role):
        return None
    start = earlier.starts[name]
    if Denoiser.find(run, role.kind):
        family, plugin = family_of(run), name_of_family(run)
        if plugin not in earlier.tables and not start.whole:
            raise UsageError(f"{earlier} is of another model family: it has no plugins.{plugin}")
        if start.source is None and not start.whole and isinstance(family, CarriesSources):
            source = family.source_in(earlier.tables[plugin], name, role.kind)
            start = replace(start, source=dict(source))
    if not (start.top or start.files or start.source):
        return None
    return Inherited(start, earlier, earlier.descriptions.get(name, f"the frozen {name}"))


def _is_whole(file: Location) -> bool:
    return is_available(file) and is_whole(file.path)


def _adapters_of(start: Start) -> tuple[Location, ...]:
    """Return the files of the base that are not whole models."""
    return tuple(file for file in start.files if not _is_whole(file))


def _names_other_weights(run: Run, role: Role) -> bool:
    names_a_model = any(key[2:] == ("model",) for key in run.recipe.overridden())
    return names_a_model or bool(keys_on_command_line(run, role))
