"""Where a role's weights come from: the family's own model, and the files that lie over it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from fvtrain import Checkpoint, Hook, Location, Role, Run, Service, UsageError
from fvtrain.config.recipe import walk
from fvtrain_plugins.weights.files import file_exists, is_available, is_whole
from fvtrain_plugins.weights.migrations import base_of_version_1
from fvtrain_plugins.weights.verifying import checkpoint_of

EXPORT_RECIPE, EXPORT_VERSION = "fvtrain.json", 1

# `--from`, checkpoints and exports all name the plugin so, whether or not a run has selected it.
STORED_TABLE = ("plugins", "stored_weights")


@dataclass(frozen=True)
class Start:
    """A role's files. `top` is what it learned, and the rest is its base, with a fingerprint."""

    top: Location | None = None
    files: tuple[Location, ...] = ()  # the lowest first
    source: dict[str, Any] | None = None  # the family's keys for the role. None: the recipe's
    fingerprint: str | None = None
    strict: bool = True  # whether a changed base is refused

    @property
    def is_pinned(self) -> bool:
        """Whether a run has recorded the base's values, and other values are refused."""
        return self.strict and self.fingerprint is not None

    @property
    def all_files(self) -> list[Location]:
        return [*self.files, self.top] if self.top else list(self.files)

    @property
    def layers(self) -> list[Location]:
        """The files that count, the lowest first. A whole model hides all that is under it."""
        visible: list[Location] = []
        for file in reversed(self.all_files):
            if file in self.files and not file_exists(file.path):
                raise UsageError(
                    f"{file} is gone, and a role stands on it. Put it back, or name its new place "
                    "with --set 'plugins.stored_weights.bases.ROLE.files=[\"PATH\"]'"
                )
            visible.insert(0, file)
            if is_whole(file.path):
                break
        return visible

    @property
    def whole(self) -> Path | None:
        """The file that replaces the family's weights, if there is one."""
        layers = self.layers
        return layers[0].path if layers and is_whole(layers[0].path) else None

    def base_table(self) -> dict[str, Any]:
        table = {"files": list(self.files), "source": self.source, "fingerprint": self.fingerprint}
        table = {key: value for key, value in table.items() if value}
        return table if self.strict else table | {"strict": False}


class Starts(Protocol):
    def start_of(self, run: Run, role: Role) -> Start:
        """Return the start that the recipe asks for."""


STORED_WEIGHTS = Service[Starts]("stored_weights")
DefaultStart = Callable[[Role], Start]


def default_start(kind: str) -> Service[DefaultStart]:
    """Name the service that starts roles of `kind` if the recipe and `--from` do not."""
    return Service(f"default_start.{kind}")


@Hook
def weight_options(run: Run, role: Role) -> list[tuple[str, ...]] | None:
    """Return this plugin's keys that name weights for `role`. `--from` gives way to them."""


@dataclass
class Trained:
    """The models of an earlier run, read from one of its checkpoints or from its export."""

    path: Path
    tables: dict[str, Any]  # of the plugins that make up its models
    starts: dict[str, Start]
    descriptions: dict[str, str]  # of the roles that learned
    precision: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub repositories that it read

    @classmethod
    def at(cls, path: Path, raw: bool = False) -> "Trained":
        if (path / EXPORT_RECIPE).is_file():
            if raw:
                problem = "is an export, with one set of weights; --raw does not apply"
                raise UsageError(f"{path} {problem}")
            return cls._exported(path)
        if not path.is_dir():
            raise UsageError(f"{path} is no run folder, checkpoint or export")
        return cls.saved(Checkpoint.at(path), raw)

    @classmethod
    def saved(cls, checkpoint: Checkpoint, raw: bool) -> "Trained":
        state, starts, descriptions = checkpoint.state, {}, {}
        for role in state["recipe"]["roles"]:
            top = None
            if role in state["updates"]:
                averaged = not raw and checkpoint.holds(f"{role}_ema.safetensors")
                stem = f"{role}_ema" if averaged else role
                top = Location(checkpoint.path / f"{stem}.safetensors")
                descriptions[role] = f"{'EMA' if averaged else 'raw'} weights of {role}"
            if "bases" in state:
                base = state["bases"].get(role, {})
            else:
                base = base_of_version_1(state, role, top)
            files = tuple(map(Location, base.get("files", ())))
            starts[role] = Start(top, files, base.get("source"), base.get("fingerprint"))
        tables = {
            name: table
            for name, table in state["recipe"]["plugins"].items()
            if state["plugin_kinds"][name] == "model"
        }
        precision, commits = state["recipe"]["precision"], state["commits"]
        return cls(checkpoint.path, tables, starts, descriptions, precision, checkpoint, commits)

    @classmethod
    def _exported(cls, folder: Path) -> "Trained":
        path = folder / EXPORT_RECIPE
        try:
            export = json.loads(path.read_bytes())
            if (version := export["format_version"]) > EXPORT_VERSION:
                raise UsageError(f"{path} has format_version {version}; upgrade fvtrain")
            tables = dict(export["plugins"])
            files = dict(tables["stored_weights"]["roles"])
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged: {error!r}") from None
        has_two_experts = (folder / "transformer_2").is_dir()
        students = ("student_high", "student_low") if has_two_experts else ("student",)
        starts = {name: Start(source={"model": str(folder)}) for name in students}
        for name, file in files.items():
            starts[name] = replace(starts.get(name, Start()), top=Location(folder / file))
        descriptions = {name: f"weights of {name}" for name in starts}
        precision, commits = export.get("precision", {}), export.get("commits", {})
        return cls(folder, tables, starts, descriptions, precision, commits=commits)

    def commits_under(self, start: Start) -> dict[str, str]:
        """Return the commits of the Hub repositories that hold the base of `start`."""
        locations = [*(start.source or {}).values(), *start.files]
        return {
            source: commit
            for source, commit in self.commits.items()
            if any(name == source or str(name).startswith(f"hf://{source}/") for name in locations)
        }

    @property
    def provenance(self) -> dict[str, list[str]]:
        return dict(self.checkpoint.state["provenance"]) if self.checkpoint else {}

    def __str__(self) -> str:
        step = f", step {self.checkpoint.state['student_step']}" if self.checkpoint else ""
        return f"{self.path}{step}"


def run_that_saved(location: Location) -> Trained | None:
    """Return the run whose student is at `location`, in a checkpoint or an export."""
    if not is_available(location):
        return None
    path = location.path
    if path.name.startswith("student") and (checkpoint := checkpoint_of(path)):
        return Trained.saved(checkpoint, raw=False)
    for folder in (path, *path.parents[:2]):
        if (folder / EXPORT_RECIPE).is_file():
            return Trained.at(folder)
    return None


def start_of(run: Run, role: Role) -> Start:
    return _resumed_start(run, role, run.resuming) if run.resuming else requested_start(run, role)


def requested_start(run: Run, role: Role) -> Start:
    """Return the start of a role in a run that does not resume."""
    plugin, default = run.find(STORED_WEIGHTS), run.find(default_start(role.kind))
    start = plugin.start_of(run, role) if plugin else Start()
    if default and not (start.all_files or start.source or weight_keys(run, role)):
        return default(role)
    return start


def _resumed_start(run: Run, role: Role, checkpoint: Checkpoint) -> Start:
    """Return the checkpoint's start, with the changes that the user has made since."""
    saved = Trained.saved(checkpoint, raw=True)
    start = saved.starts.get(role.name, Start())
    if start.top and is_whole(start.top.path):
        return start
    old = dict(walk(checkpoint.state["recipe"]))
    new = dict(walk({"plugins": {name: plugin.table for name, plugin in run.plugins.items()}}))

    def changed(*key: str) -> Any:
        """Return the key's new value, or None if it is unchanged."""
        return new.get(key) if new.get(key) != old.get(key) else None

    base = (*STORED_TABLE, "bases", role.name)
    start = replace(start, strict=not run.allow_changes and new.get((*base, "strict"), True))
    if any(changed(*key) for key in weight_keys(run, role)):
        start = replace(start, source=None)
    if files := changed(*base, "files"):
        return replace(start, files=tuple(map(Location, files)))
    keys = ((*STORED_TABLE, "runs"), (*STORED_TABLE, "roles"))
    if not run.allow_changes or all((old.get(k) or None) == (new.get(k) or None) for k in keys):
        return start
    requested = requested_start(run, role)
    files = requested.layers
    if start.top:  # it has replaced any adapter that the role trained further
        fewest = 1 if requested.whole else 0
        files = files[: max(len(start.files), fewest)]
    return replace(start, files=tuple(files), source=requested.source)


def weight_keys(run: Run, role: Role) -> list[tuple[str, ...]]:
    """Return the recipe's keys that name weights for `role`, from all plugins."""
    return [
        ("plugins", name, *key)
        for name, keys in weight_options.by_plugin(run, role).items()
        for key in keys
    ]


def keys_on_command_line(run: Run, role: Role) -> list[tuple[str, ...]]:
    command_line = run.recipe.provenance()["command_line_keys"]
    return [key for key in weight_keys(run, role) if ".".join(key) in command_line]


def stored_table(starts: dict[str, Start]) -> dict[str, Any]:
    """Return the `stored_weights` table that gives each role its start."""
    return {
        "roles": {name: start.top for name, start in starts.items() if start.top},
        "bases": {name: base for name, start in starts.items() if (base := start.base_table())},
    }
