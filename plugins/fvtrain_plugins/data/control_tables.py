"""Reads a control's table, from a file or from a Python program, as rows in fp64."""

import zipfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain_plugins.data.tables import as_list, column_name, read_json, read_rows
from fvtrain_plugins.protocols.control import Control

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".npy", ".npz")
# They only label the rows. The last two are how pandas saves its index.
LABELS = ("frame", "frame_id", "index", "time", "timestamp", "", "unnamed:_0")


def read_table(control: Control, path: Path) -> Tensor:
    """Return [rows, width]. `control.prepare` has accepted them."""
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} is no table of {control.name}: use {', '.join(SUFFIXES)}")
    try:
        content = _content(control, path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    return as_table(control, content, str(path))


def as_table(control: Control, content: Any, subject: str) -> Tensor:
    """`content` is an array [rows, width], or has an array for each column."""
    if isinstance(content, Mapping):
        rows = _joined(control, content, subject)
    else:
        rows = _numbers(content, subject)
        rows = rows[:, None] if rows.ndim == 1 and control.width == 1 else rows
    if rows.ndim != 2 or rows.shape[1] != control.width:
        raise UsageError(
            f"{subject} has the shape {list(rows.shape)}, but {control.name} takes rows of "
            f"{control.width} numbers: {', '.join(control.columns or ())}"
        )
    if not len(rows):
        raise UsageError(f"{subject} has no rows")
    if len(wrong := (~rows.isfinite().all(1)).nonzero()):
        raise UsageError(f"{subject}: frame {int(wrong[0])} has an empty or infinite value")
    try:
        if control.prepare:
            control.prepare(rows)
    except ValueError as error:
        raise UsageError(f"{subject}: {error}") from None
    return rows


def _content(control: Control, path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        try:
            with path.open("rb") as file:
                arrays = np.load(file, allow_pickle=False)
                return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
        except (ValueError, EOFError, zipfile.BadZipFile):
            problem = "is damaged, or holds Python objects; save plain arrays of numbers"
            raise UsageError(f"{path} {problem}") from None
    if suffix == ".json":
        document = read_json(path)
        if not (isinstance(document, list) and any(isinstance(row, dict) for row in document)):
            return document
    wanted = tuple(map(column_name, control.columns or ()))
    rows, columns = list(read_rows(path, wanted)), {}
    if not rows:
        raise UsageError(f"{path} has no rows")
    for name in dict.fromkeys(name for _, row in rows for name in row):
        # A further column of text is a remark. One of numbers may be a key, and is refused later.
        with nullcontext() if name in wanted else suppress(UsageError):
            columns[name] = [_cell(row.get(name), f"{path}, {at}: {name}") for at, row in rows]
    return columns


def _cell(cell: Any, where: str) -> Any:
    if isinstance(cell, int | float | list):
        return cell
    text = str(cell or "").strip().lower()
    try:
        return as_list(cell) or float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        raise UsageError(f"{where} is '{text:.40}', and not a number such as 1 or -0.5") from None


def _joined(control: Control, content: Mapping[str, Any], subject: str) -> Tensor:
    shapes = control.columns or {}
    given = {column_name(str(name)): values for name, values in content.items()}
    problems = {
        "lacks": [name for name in shapes if column_name(name) not in given],
        "also has": sorted(given.keys() - {*map(column_name, shapes), *LABELS}),
    }
    if found := [f"{verb} {listed(names)}" for verb, names in problems.items() if names]:
        columns = f"{control.name} has the columns {', '.join(shapes)}"
        raise UsageError(f"{subject} {', and '.join(found)}, but {columns}")
    arrays = {name: _numbers(given[column_name(name)], f"{subject}: {name}") for name in shapes}
    # A single value, such as a camera's intrinsics, holds for all frames.
    count = max((len(x) for name, x in arrays.items() if x.ndim > len(shapes[name])), default=1)
    for name, array in arrays.items():
        if array.shape not in (shapes[name], (count, *shapes[name])):
            wanted = [count, *shapes[name]]
            raise UsageError(f"{subject}: {name} has the shape {list(array.shape)}, not {wanted}")
    parts = (array.expand(count, *shapes[name])[:, None] for name, array in arrays.items())
    return torch.cat([part.flatten(1) for part in parts], dim=1)


def _numbers(values: Any, subject: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float64)
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (ValueError, TypeError, OverflowError):
        raise UsageError(f"{subject} must hold numbers alone, and as many in each row") from None
