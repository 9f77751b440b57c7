"""Reads `--grid KEY=V1,V2`, and names the runs of a grid."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import tomli

from fvtrain import Recipe, UsageError
from fvtrain.config.recipe import walk

MAX_RUNS = 1000  # which is also the largest array that Slurm takes by default
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 24, 100  # in a folder's name
CLOSERS = {"[": "]", "{": "}", '"': '"', "'": "'"}

Axis = dict[str, Any]  # the values of one key, each by its text on the command line


def join_words(words: Sequence[str]) -> list[str]:
    """Put together what the shell has split at spaces, as in `lr=1e-4, 1e-3`."""
    axes: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        last = axes[-1].rstrip() if axes else ""
        if not axes or re.match(r"\s*[\w-]+(\.[\w-]+)*\s*=", word + following[:1]):
            axes.append(word)
        elif last.endswith((",", "=")) or word.startswith((",", "=")):
            axes[-1] += f" {word}"
        else:
            raise UsageError(
                f"--grid {last}: '{word}' is not KEY=V1,V2. Put commas between values, and "
                "quotes around a value with spaces"
            )
    return axes


def parse_grid(assignments: Sequence[str]) -> dict[str, Axis]:
    grid: dict[str, Axis] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not all(key.split(".")) or key.startswith("!"):
            raise UsageError(
                f"--grid needs KEY=V1,V2, such as roles.student.lr=1e-4,1e-3, not '{assignment}'"
            )
        if key in grid:
            raise UsageError(f"--grid names {key} twice; give all its values in one list")
        grid[key] = _axis(key, text)
    return grid


def _axis(key: str, text: str) -> Axis:
    texts: dict[str, str] = {}
    axis: Axis = {}
    for written in _split(key, text):
        value = json.loads(json.dumps(_values_of(f"{key}={written}")[key], default=str))
        if (earlier := texts.get(identity(value))) is not None:
            print(f"--grid {key}: {written} repeats {earlier}, and counts once", file=sys.stderr)
            continue
        texts[identity(value)], axis[written] = written, value
        if len(axis) > MAX_RUNS:
            raise UsageError(f"--grid {key}: a sweep may have at most {MAX_RUNS:,} runs")
    return axis


def _split(key: str, text: str) -> Iterator[str]:
    """Split at the commas that are outside lists, tables and quoted strings."""
    pieces = iter(text.removesuffix(",").split(","))
    for piece in pieces:
        value = piece.lstrip()
        if not value:
            raise UsageError(f'--grid {key}: a value is missing; an empty text is ""')
        closer = CLOSERS.get(value[0])
        while closer and not (value.rstrip().endswith(closer) and _is_toml(value)):
            following = next(pieces, None)
            if following is None:
                raise UsageError(
                    f"--grid {key}: {value:.80} is not closed, or is not TOML. Put single quotes "
                    "around the whole argument, and double quotes around each text in it"
                )
            value += f",{following}"
        yield value.rstrip()


def _is_toml(text: str) -> bool:
    try:
        tomli.loads(f"value = {text}")
    except (ValueError, RecursionError):
        return False
    return True


def _values_of(assignment: str) -> dict[str, Any]:
    """What an override sets, by dotted key, with the tables around it."""
    recipe = Recipe("--set")
    recipe.override(assignment)
    return {".".join(key): value for key, value in walk(recipe.values)}


def refuse_overlaps(grid: dict[str, Axis], overrides: Sequence[str]) -> None:
    """Refuse a key that two arguments set, as one of them would have no effect."""

    def keys_set_by(assignments: Sequence[str]) -> set[str]:
        values = (_values_of(text) for text in assignments if not text.startswith("!"))
        return {key for table in values for key in table if not isinstance(table[key], dict)}

    owners = dict.fromkeys(keys_set_by(overrides), "--set or --from")
    for key, axis in grid.items():
        keys = keys_set_by([f"{key}={written}" for written in axis])
        if shared := sorted(keys & owners.keys()):
            raise UsageError(f"{shared[0]} is set both by {owners[shared[0]]} and by --grid {key}")
        if "run.seed" in keys and key != "run.seed":
            raise UsageError(f"--grid {key} sets run.seed; use --seeds, or --grid run.seed=…")
        owners |= dict.fromkeys(keys, f"--grid {key}")


def identity(value: Any) -> str:
    """A text that equal values share. 1 equals 1.0, but not true."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(
        json.loads(json.dumps(value, default=str), parse_float=number), sort_keys=True
    )


def folder_name(setting: dict[str, Any], seed: int, taken: set[str]) -> str:
    """A short, safe name that is not among `taken`, which are in lower case."""
    parts = [f"{short_key(key, setting)}={_word(value)}" for key, value in setting.items()]
    stem = "_".join([*filter(None, ["_".join(parts)[:MAX_NAME_LENGTH]]), f"seed={seed}"])
    name, number = stem, 1
    while name.lower() in taken:  # some disks ignore case
        number += 1
        name = f"{stem}_{number}"
    return name


def short_key(key: str, others: Sequence[str] | dict[str, Any]) -> str:
    """The shortest end of `key` that tells it from the `others`."""

    def parts(dotted: str) -> list[str]:
        return dotted.removesuffix(".enabled").split(".")

    rivals, length = [parts(other) for other in others if other != key], 1
    while length < len(parts(key)) and any(r[-length:] == parts(key)[-length:] for r in rivals):
        length += 1
    return _word(".".join(parts(key)[-length:]))


def _word(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    # The end of a path says the most.
    word = re.sub(r"[^A-Za-z0-9_.+-]+", "-", text)[-MAX_VALUE_LENGTH:]
    return word if isinstance(value, int | float) else word.strip("-.")
