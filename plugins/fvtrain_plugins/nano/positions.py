"""An auxiliary loss that nano's teacher needs in order to learn directions."""

from typing import Any

import torch
from torch import Tensor

from fvtrain import Batch, Run, hookimpl
from fvtrain_plugins.api import SAMPLE
from fvtrain_plugins.nano import world

BLOCK, WEIGHT = 1, 0.3


class NanoPositions:
    """Asks three channels of an early block to hold each token's frame, row and column.

    RoPE tells a token only where the others are. Left alone, so small a model takes many times
    longer to work out its own place, and until then it cannot tell left from right.
    """

    needs = (SAMPLE,)

    @hookimpl
    def on_start(self, run: Run) -> None:
        sides = torch.tensor([-1.0, 1.0])
        frames = torch.linspace(-1.5, 1.5, world.FRAMES)
        self.positions = torch.cartesian_prod(frames, sides, sides).to(run.device)
        run.roles["student"].module.get_submodule(f"blocks.{BLOCK}").register_forward_hook(
            self._record
        )

    def _record(self, block: Any, inputs: Any, outputs: Any) -> None:
        self.prediction = outputs[0][..., -3:]

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        _ = batch.sample  # its forward pass sets `prediction`
        return {"position_loss": WEIGHT * (self.prediction - self.positions).square().mean()}
