"""Describes plugins and their options from the code, for `fvtrain plugins` and the manual."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python


class Option(NamedTuple):
    key: str
    default: str
    text: str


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
            if _is_model(inner):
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


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)
