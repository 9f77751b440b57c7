"""Parsers for a source's settings. An error message quotes the docstring as what is expected."""

import math
from typing import Any


def number(value: Any) -> float:
    """a number"""
    if isinstance(value, bool) or not math.isfinite(result := float(value)):
        raise ValueError
    return result


def integer(value: Any) -> int:
    """a whole number"""
    if (result := number(value)) % 1:
        raise ValueError
    return int(result)


def count(value: Any) -> int:
    """a whole number above 0"""
    if (result := integer(value)) < 1:
        raise ValueError
    return result


def text(value: Any) -> str:
    """text"""
    if isinstance(value, bool | list | dict):
        raise ValueError
    return str(value).encode(errors="replace").decode()


def word(value: Any) -> str:
    """text"""
    return text(value).strip().lower()


def switch(value: Any) -> bool:
    """true or false"""
    spelling = str(value).lower() if isinstance(value, bool | int | str) else ""
    if spelling not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError
    return spelling in ("true", "1", "yes")


def numbers(value: Any) -> list[float]:
    """a list of numbers"""
    return [int(item) if item.is_integer() else item for item in map(number, _items(value))]


def texts(value: Any) -> list[str]:
    """a list of names"""
    return [text(item) for item in _items(value)]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else text(value).replace(",", " ").split()
