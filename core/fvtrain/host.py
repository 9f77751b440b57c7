"""What the parts that a `Run` is made of may ask of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch

from fvtrain.plugins import Plugin
from fvtrain.randomness import Random
from fvtrain.roles import Role
from fvtrain.services import Service
from fvtrain.settings import Settings
from fvtrain.stretches import Stretch

T = TypeVar("T")


class Host(Protocol):
    settings: Settings
    plugins: dict[str, Plugin]
    roles: dict[str, Role]
    random: Random
    device: torch.device
    is_main: bool
    step: int
    stretches: list[Stretch]

    def get(self, service: Service[T]) -> T: ...

    def find(self, service: Service[T]) -> T | None: ...

    def knows_hook(self, hook: str) -> bool: ...

    def call(self, hook: str, **arguments: object) -> object: ...

    def implementers(self, hook: str) -> dict[str, Callable[..., object]]: ...

    def region(self, name: str) -> AbstractContextManager[None]: ...
