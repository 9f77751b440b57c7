"""The `actions` plugin: keys and continuous values, embedded into each frame's timestep."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from fvtrain import Options, Run, UsageError, hookimpl
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.weights.starts import Trained

ARROWS = {"up": "w", "left": "a", "down": "s", "right": "d"}  # each also presses that letter


class Actions:
    """Steers the video by what a player does at each frame."""

    kind = "model"

    class Options(Options):
        keys: list[str] = ["left", "right", "up", "down"]
        """The columns that are 1 while a key is down, and else 0. `play` knows keys by name."""
        values: list[str] = []
        """The columns of continuous values, such as a mouse's moves. Keep them near ±1."""

        @model_validator(mode="after")
        def _are_column_names(self) -> Self:
            names = self.keys + self.values
            if not names or len(set(names)) < len(names):
                raise ValueError("keys and values need at least one name, and none twice")
            if wrong := [name for name in names if not re.fullmatch("[a-z0-9_]+", name)]:
                raise ValueError(f"'{wrong[0]}' must be of small letters, digits and _ alone")
            return self

    def __init__(self, options: Options) -> None:
        self.options, names = options, options.keys + options.values
        self.control = Control(
            name="actions",
            layer=ActionEmbedder,
            adds_to="time",
            columns=dict.fromkeys(names, ()),
            is_action=True,
            rest=[0.0] * len(names),
            prepare=partial(checked_keys, options.keys),
            on_keys=self._row_for,
        )

    @hookimpl(tryfirst=True)
    def check(self, run: Run) -> None:
        """Weights cannot tell one order of as many columns from another."""
        stored, name = run.plugins.get("stored_weights"), run.key_of(self)[1]
        for path in stored.table.get("runs", ()) if stored and not run.resuming else ():
            earlier = Trained.at(Path(path)).tables.get(name)
            if earlier and earlier["keys"] + earlier["values"] != list(self.control.columns or ()):
                raise UsageError(
                    f"{path} learned the keys {earlier['keys']} and the values "
                    f"{earlier['values']}; give plugins.{name} the same, in that order"
                )

    def _row_for(self, last: Tensor, down: Collection[str]) -> Tensor:
        letters = {ARROWS[key] for key in down if key in ARROWS and key not in self.options.keys}
        pressed = [float(key in down or key in letters) for key in self.options.keys]
        return torch.tensor(pressed + [0.0] * len(self.options.values))


class ActionEmbedder(nn.Module):
    def __init__(self, channels: int, width: int, patch: int) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(channels, width), nn.Linear(width, width)
        nn.init.zeros_(self.linear_2.weight)
        nn.init.zeros_(self.linear_2.bias)

    def forward(self, actions: Tensor) -> Tensor:
        hidden = nn.functional.silu(self.linear_1(actions.flatten(2).mT))
        embedding: Tensor = self.linear_2(hidden)
        return embedding


def checked_keys(keys: list[str], rows: Tensor) -> Tensor:
    """A key may be a fraction, where several frames of a clip have become one."""
    for key, column in zip(keys, rows.T, strict=False):
        if not 0 <= column.min() <= column.max() <= 1:
            raise ValueError(
                f"the key '{key}' must be from 0 to 1, but goes from {column.min():g} to "
                f"{column.max():g}; other numbers belong under plugins.actions.values"
            )
    return rows
