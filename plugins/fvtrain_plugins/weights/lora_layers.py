"""How a model applies the LoRA adapter that a call names.

peft's own switch is global: recomputation would read it after another role had moved it.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fvtrain import Role, Run, Service
from fvtrain_plugins.weights.overlays import Overlay


class LoraService(Protocol):
    """What the loader and `export` need of the plugin that trains adapters."""

    alpha: float
    shares_base: bool

    def has_adapter(self, role: Role) -> bool: ...

    def can_train_further(self, overlay: Overlay, added: Collection[str]) -> bool:
        """Whether the plugin's adapter can take over a stored one. If not, that is merged."""

    def to_export(self, run: Run, role: Role) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the role's low-rank factors, and the tensors that learned in full."""

    def peft_config(self) -> dict[str, Any]: ...


LORA = Service[LoraService]("lora")


def with_adapter(layer: nn.Module, x: Tensor, y: Tensor, adapter: str | None) -> Tensor:
    """Add the output of `adapter` to `y`, which is `layer(x)`."""
    if adapter is None or adapter not in getattr(layer, "lora_A", ()):
        return y
    down, up, scale = (getattr(layer, part)[adapter] for part in ("lora_A", "lora_B", "scaling"))
    return torch.add(y, up(down(x)), alpha=scale)


@contextmanager
def using_adapter(block: nn.Module, adapter: str | None) -> Iterator[None]:
    """Apply `adapter` in a stock block. Enter it in `forward`, so that recomputation does too."""

    def add(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return with_adapter(layer, inputs[0], output, adapter)

    with ExitStack() as hooks:
        if adapter is not None:
            for layer in block.modules():
                if hasattr(layer, "lora_A"):
                    hooks.enter_context(layer.register_forward_hook(add))
        yield
