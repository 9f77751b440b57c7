"""Reads a recipe, its parents and its overrides into one table that remembers its sources."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli
from pydantic import BaseModel, ValidationError

from fvtrain.config.hub import Commits
from fvtrain.config.locations import Location
from fvtrain.errors import UsageError, suggest
from fvtrain.system.text_files import read_text_file, with_plain_spaces

MAX_BYTES, MAX_NESTING, MAX_FILES = 1_000_000, 16, 64
OVERRIDE = "--set"  # the source of keys from the command line
Key = tuple[str, ...]
Model = TypeVar("Model", bound=BaseModel)


@dataclass
class Recipe:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    # For each key: the name of the source that set it, and the folder its paths start from.
    origins: dict[Key, tuple[str, Path]] = field(default_factory=dict)
    # Plugin classes by name, for a program that has them at hand and not installed.
    classes: dict[str, type] = field(default_factory=dict)
    # Sources that are not the user's: shipped files, which a later release may retune, and
    # recipes that fvtrain stored, in which every default is filled in.
    shipped_sources: set[str] = field(default_factory=set)
    stored_sources: set[str] = field(default_factory=set)
    # The `provenance` of the recipe that the stored sources were made from.
    inherited: dict[str, list[str]] = field(default_factory=dict)
    # The shipped recipes that the user named, on the command line or in `extends`.
    named: list[str] = field(default_factory=list)
    unset_keys: list[Key] = field(default_factory=list)
    commits: Commits = field(default_factory=Commits)  # of the Hub repositories that it reads
    # For a queued job: what its checks found when it was submitted, and `Run.held` at that time.
    facts: dict[str, Any] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)

    def merge(self, values: dict[str, Any], source: str, folder: Path) -> None:
        """Lay `values` over the recipe. Tables merge; anything else, lists too, is replaced."""
        for key, value in walk(values):
            if len(key) > MAX_NESTING:
                raise UsageError(f"{source}: tables nest more than {MAX_NESTING} deep")
            table = self.values
            for part in key[:-1]:
                table = table[part]
            if not isinstance(value, dict):
                table[key[-1]] = value
            elif not isinstance(table.get(key[-1]), dict):
                table[key[-1]] = {}
            self.origins[key] = (source, folder)
            numbers = _as_list(value)
            if any(isinstance(n, float) and not math.isfinite(n) for n in numbers):
                raise self.error(key, f"must be finite, not {value}")
            if any(isinstance(n, int) and n.bit_length() > 128 for n in numbers):
                raise self.error(key, "is too large")

    def unset(self, key: str, source: str) -> None:
        """Remove a dotted key or table, so that its default applies."""
        parts = tuple(part.strip() for part in key.split("."))
        if not self.remove(parts):
            known = (".".join(known_key) for known_key, _ in walk(self.values))
            raise UsageError(f"{source}: cannot unset {key}: it is not set. {suggest(key, known)}")
        self.origins[parts] = (source, Path.cwd())
        self.unset_keys.append(parts)

    def remove(self, key: Key) -> bool:
        """Remove a key or table. Returns False if it was not there."""
        tables = {(): self.values, **dict(walk(self.values))}
        table = tables.get(key[:-1])
        if not isinstance(table, dict) or key[-1] not in table:
            return False
        del table[key[-1]]
        self.origins = {k: origin for k, origin in self.origins.items() if k[: len(key)] != key}
        return True

    def merge_stored(
        self, values: dict[str, Any], folder: Path, provenance: dict[str, list[str]]
    ) -> None:
        """Merge a resolved recipe that a checkpoint or an export has stored."""
        self.merge(values, str(folder), folder)
        self.stored_sources.add(str(folder))
        self.inherited = provenance

    def overridden(self) -> list[Key]:
        """The keys and tables that `--set` has given."""
        return [key for key, (source, _) in self.origins.items() if source == OVERRIDE]

    def provenance(self) -> dict[str, list[str]]:
        """What the user chose, which the values alone cannot show. A checkpoint stores it."""
        other_sources = self.shipped_sources | self.stored_sources
        sources = {".".join(key): source for key, (source, _) in self.origins.items()}
        chosen = {
            "recipes": self.named,
            "own_keys": [key for key, source in sources.items() if source not in other_sources],
            "command_line_keys": [".".join(key) for key in self.overridden()],
        }
        return {
            kind: sorted({*self.inherited.get(kind, ()), *names}) for kind, names in chosen.items()
        }

    def is_own(self, key: Key) -> bool:
        """Whether the user set `key`, and not a shipped recipe."""
        return ".".join(key) in self.provenance()["own_keys"]

    def is_filled_in(self, key: Key) -> bool:
        """Whether `key` comes from a stored recipe in which the user had not set it."""
        if key not in self.origins:
            return False
        source, _ = self.origins[key]
        is_stored = source in self.stored_sources
        return is_stored and ".".join(key) not in self.inherited.get("own_keys", ())

    def override(self, assignment: str) -> None:
        """Apply one `KEY=VALUE`, where the value is TOML or else a bare string. `!KEY` unsets."""
        if assignment.startswith("!"):
            self.unset(assignment[1:], "--unset")
            return
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not all(key.split(".")):
            raise UsageError(f"--set needs KEY=VALUE, such as run.steps=10, not '{assignment}'")
        if key.count(".") >= MAX_NESTING:
            raise UsageError(f"--set: tables nest more than {MAX_NESTING} deep")
        value: Any
        try:
            (value,) = tomli.loads(f"value = {text}").values()
        except (ValueError, RecursionError):
            value = text
        self.merge(nested(tuple(key.split(".")), value), OVERRIDE, Path.cwd())

    def error(self, key: Key, problem: str) -> UsageError:
        return UsageError(f"{self._origin(key)[0]}: {'.'.join(key)}: {problem}")

    def validate(self, model: type[Model], values: dict[str, Any], at: Key = ()) -> Model:
        """Check the table at key `at` strictly, and make its paths absolute."""
        try:
            # As JSON, strict mode takes strings for paths, yet neither true nor "1" for a number.
            text = json.dumps(values, default=str)
            options = model.model_validate_json(text, strict=True, extra="forbid")
        except ValidationError as error:
            problems = (self._explain(model, at, problem) for problem in error.errors())
            raise UsageError("\n".join(dict.fromkeys(problems))) from None
        anchored: Model = self._anchor(options, at)
        return anchored

    def _origin(self, key: Key) -> tuple[str, Path]:
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key, (self.name, Path.cwd()))

    def _explain(self, model: type[BaseModel], at: Key, problem: Any) -> str:
        place = tuple(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = f"unknown key. {suggest(place[-1], _keys_at(model, place[:-1]))}"
        elif problem["type"] == "missing":
            message = "is required"
        elif not isinstance(problem["input"], dict):
            message += f" (got {problem['input']!r:.80})"
        return str(self.error(at + place, message))

    def _anchor(self, value: Any, key: Key) -> Any:
        match value:
            case Location() | Path() if os.path.expanduser(value).startswith("~"):  # noqa: PTH111
                raise self.error(key, f"{value} starts with the home of no known user")
            case Location():
                return value.anchored(self._origin(key)[1])
            case Path():
                return (self._origin(key)[1] / value.expanduser()).resolve()
            case BaseModel():
                written = {name: getattr(value, name) for name in value.model_fields_set}
                return value.model_copy(update=self._anchor(written, key))
            case dict():
                return {name: self._anchor(item, (*key, name)) for name, item in value.items()}
            case list() | tuple():
                return type(value)(self._anchor(item, key) for item in value)
        return value


def _keys_at(annotation: Any, place: Key) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in get_args(annotation) for key in _keys_at(inner, place)]
    fields = annotation.model_fields
    for index, part in enumerate(place):
        if part in fields:
            return _keys_at(fields[part].annotation, place[index + 1 :])
    return list(fields)


def walk(table: dict[str, Any], at: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every key and value of nested tables, each table before its contents."""
    for name, value in table.items():
        yield (*at, name), value
        if isinstance(value, dict):
            yield from walk(value, (*at, name))


def nested(key: Key, value: Any) -> dict[str, Any]:
    """The tables that hold `value` at `key`."""
    if len(key) == 1:
        return {key[0]: value}
    return {key[0]: nested(key[1:], value)}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shipped_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel, in_checkout = package / "recipes", package.parents[1] / "recipes"
    return in_wheel if in_wheel.is_dir() else in_checkout


def shipped_name(path: Path) -> str | None:
    """A shipped recipe's name. A checkout has users' recipes too, so `shipped.txt` decides."""
    folder = _shipped_folder()
    if folder not in path.parents:
        return None
    name = path.relative_to(folder).with_suffix("").as_posix()
    return name if name in (folder / "shipped.txt").read_text().split() else None


def shipped_recipes() -> dict[str, Path]:
    folder = _shipped_folder()
    paths = sorted(folder.rglob("*.toml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def load_recipe(
    source: str | Path, overrides: Sequence[str] = (), overlays: Sequence[str | Path] = ()
) -> Recipe:
    """Read a recipe by path or shipped name, then the overlay files, then `KEY=VALUE` overrides."""
    path = _find(str(source), Path.cwd(), "")
    recipe = Recipe(path.stem)
    _read_into(recipe, path, (), [])
    for overlay in overlays:
        _read_into(recipe, _find(str(overlay), Path.cwd(), "--overlay: "), (), [])
    for assignment in overrides:
        recipe.override(assignment)
    return recipe


def _find(source: str, folder: Path, context: str) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path.resolve()
    shipped = shipped_recipes()
    if source in shipped:
        return shipped[source]
    hint = suggest(Path(source).stem, shipped)
    raise UsageError(f"{context}'{source}' is neither a recipe file nor a shipped recipe. {hint}")


def _read_into(recipe: Recipe, path: Path, children: tuple[Path, ...], read: list[Path]) -> None:
    if path in children:
        raise UsageError(f"`extends` forms a cycle: {' -> '.join(map(str, (*children, path)))}")
    read.append(path)
    if len(read) > MAX_FILES:
        raise UsageError(f"{path}: a recipe may extend at most {MAX_FILES} files")
    values = _parse(path)
    for parent in _as_list(values.pop("extends", [])):
        if not isinstance(parent, str):
            raise UsageError(f"{path}: extends: must be a recipe or a list of recipes")
        parent_path = _find(parent, path.parent, f"{path}: extends: ")
        _read_into(recipe, parent_path, (*children, path), read)
    for key in _as_list(values.pop("unset", [])):
        if not isinstance(key, str):
            raise UsageError(f"{path}: unset: must be a key or a list of keys")
        recipe.unset(key, str(path))
    recipe.merge(values, str(path), path.parent)
    if name := shipped_name(path):
        recipe.shipped_sources.add(str(path))
        if not children or not shipped_name(children[-1]):
            recipe.named.append(name)


def _parse(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path}: a recipe may hold at most {MAX_BYTES:,} bytes")
        return tomli.loads(with_plain_spaces(read_text_file(path)))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
