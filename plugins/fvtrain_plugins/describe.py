"""Describes plugins and their options from the code, for `fvtrain plugins` and the manual."""

import inspect
import json
from collections.abc import Iterator
from importlib.metadata import EntryPoint
from typing import Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from fvtrain.errors import UsageError, suggest
from fvtrain.system.installed import entry_points


class Option(NamedTuple):
    key: str
    default: str
    text: str


def describe_plugins(name: str | None = None) -> Iterator[str]:
    """Yield lines about every installed plugin, or more about the one that is named."""
    installed = entry_points(group="fvtrain.plugins")
    if name and name not in installed.names:
        raise UsageError(f"no plugin '{name}' is installed. {suggest(name, installed.names)}")
    for entry in sorted(installed, key=lambda entry: entry.name):
        if name in (None, entry.name):
            yield from _describe(entry, in_full=bool(name))


def _describe(entry: EntryPoint, in_full: bool) -> list[str]:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
    heading = f"{entry.name} ({package})"
    try:
        plugin = entry.load()
    except Exception as error:  # one broken package must not hide the others
        return [f"{heading}: cannot be imported: {type(error).__name__}: {error}"]
    options = list(options_of(getattr(plugin, "Options", None)))
    lines = [f"{heading}: {summary_of(plugin)}"]
    sections = {"hooks": hooks_of(plugin)}
    if in_full:
        sections |= {key: list(getattr(plugin, key, ())) for key in ("provides", "needs")}
    else:
        sections["options"] = [f"{option.key}={option.default}" for option in options]
    lines += [f"  {key}: {', '.join(values)}" for key, values in sections.items() if values]
    if in_full:
        for option in options:
            lines += [f"  {option.key} = {option.default}", f"      {option.text}"]
    return lines


def summary_of(plugin: type) -> str:
    return (inspect.getdoc(plugin) or "").partition("\n")[0]


def hooks_of(plugin: type) -> list[str]:
    methods = inspect.getmembers(plugin, lambda member: hasattr(member, "fvtrain_impl"))
    return sorted({member.fvtrain_impl["specname"] or name for name, member in methods})


def options_of(model: type[BaseModel] | None, prefix: str = "") -> Iterator[Option]:
    if model is None:
        return
    for name, field in model.model_fields.items():
        yield Option(prefix + name, _default_of(field), _text_of(field))
        table = "NAME." if get_origin(field.annotation) is dict else ""
        for inner in get_args(field.annotation):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from options_of(inner, f"{prefix}{name}.{table}")


def _default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _text_of(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
    if (limit := _upper_limit(field)) is not None:
        text += f" At most {limit:,}."
    return text.strip()


def _upper_limit(field: FieldInfo) -> float | None:
    """Return the largest value allowed, also for an option that may be unset or a list."""
    rules, annotations = list(field.metadata), [field.annotation]
    while annotations:
        annotation = annotations.pop()
        if isinstance(annotation, FieldInfo):
            rules += annotation.metadata
        annotations += get_args(annotation)
    return max((rule.le for rule in rules if hasattr(rule, "le")), default=None)
