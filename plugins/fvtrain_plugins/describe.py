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
    marked = inspect.getmembers(plugin, lambda member: hasattr(member, "fvtrain_impl"))
    return sorted({member.fvtrain_impl["specname"] or name for name, member in marked})


def options_of(model: type[BaseModel] | None, prefix: str = "") -> Iterator[Option]:
    for name, field in model.model_fields.items() if model else ():
        default = "required"
        if not field.is_required():
            value = to_jsonable_python(field.get_default(call_default_factory=True))
            default = "unset" if value is None else json.dumps(value, ensure_ascii=False)
        text = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(map(str, get_args(field.annotation)))}."
        if (limit := _upper_limit(field)) is not None:
            text += f" At most {limit:,}."
        yield Option(prefix + name, default, text.strip())
        for inner in filter(_is_model, get_args(field.annotation)):
            table = "NAME." if get_origin(field.annotation) is dict else ""
            yield from options_of(inner, f"{prefix}{name}.{table}")


def _upper_limit(field: FieldInfo) -> float | None:
    """The largest value that is allowed, also where the option may be unset or a list."""
    rules, annotations = list(field.metadata), [field.annotation]
    while annotations:
        annotation = annotations.pop()
        rules += annotation.metadata if isinstance(annotation, FieldInfo) else []
        annotations += get_args(annotation)
    return max((rule.le for rule in rules if hasattr(rule, "le")), default=None)


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)
