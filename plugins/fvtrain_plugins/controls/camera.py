"""The `camera` plugin: PRoPE (Li et al., arXiv 2507.10496), as minWM adds it (arXiv 2605.30263).

Each frame has P = diag(fx, fy, 1, 1) · W, with W from the world to the camera. A second attention
takes Pᵀq, P⁻¹k and P⁻¹v, in groups of four channels, and P times its result goes through
`prope_o`. So only Pᵢ · Pⱼ⁻¹ matters, and not where the world's origin lies.
"""

import math
from collections.abc import Collection

import torch
from pydantic import FiniteFloat
from torch import Tensor, nn

from fvtrain import Options
from fvtrain_plugins.protocols.control import Control

FX, FY = 16, 20  # in a row, which is W and then the intrinsics
LONGEST_FOCUS = 20  # times the picture's side. Intrinsics in pixels lie far above


class Camera:
    """Steers the video by each frame's camera: `viewmats` and `Ks`."""

    kind = "model"

    class Options(Options):
        step: FiniteFloat = 0.08
        """In `play`, how far the up and down keys move the camera in a latent frame."""
        turn: FiniteFloat = 3.0
        """In `play`, the degrees by which the left and right keys turn it in a latent frame."""

    free_keys = ("step", "turn")

    def __init__(self, options: Options) -> None:
        self.options = options
        self.control = Control(
            name="camera",
            layer=Prope,
            adds_to="attention",
            weights_name="prope_o",
            columns={"viewmats": (4, 4), "Ks": (3, 3)},
            rest=[float(i % 5 == 0) for i in range(16)] + [0.5, 0, 0.5, 0, 0.5, 0.5, 0, 0, 1],
            prepare=projections,
            prepared_width=32,
            on_crop=_cropped,
            on_keys=self._moved,
        )

    def _moved(self, last: Tensor, down: Collection[str]) -> Tensor:
        """OpenCV's axes: x is to the right, y down, and z ahead."""
        angle = math.radians(self.options.turn) * (("right" in down) - ("left" in down))
        ahead = self.options.step * (("up" in down) - ("down" in down))
        cos, sin = math.cos(angle), math.sin(angle)
        move = [[cos, 0, -sin, 0], [0, 1, 0, 0], [sin, 0, cos, -ahead], [0, 0, 0, 1]]
        return torch.cat([(last.new_tensor(move) @ last[:16].view(4, 4)).flatten(), last[16:]])


def projections(rows: Tensor) -> Tensor:
    """Return each row's P and P⁻¹, in the first camera's world.

    That changes no result, but a far origin would cost the attention all its digits.
    """
    views, focus = rows[:, :16].unflatten(1, (4, 4)), rows[:, [FX, FY]]
    rotations, identity = views[:, :3, :3], torch.eye(4, dtype=rows.dtype)
    errors = torch.cat(
        [(rotations @ rotations.mT - identity[:3, :3]).flatten(1), views[:, 3] - identity[3]], dim=1
    )
    if len(wrong := (errors.abs().amax(1) > 0.01).nonzero()):
        raise ValueError(
            f"viewmats of frame {int(wrong[0])} is no rotation and translation with the last row "
            "0 0 0 1; it may be transposed"
        )
    if not 0 < focus.min() <= focus.max() <= LONGEST_FOCUS:
        raise ValueError(
            f"Ks must be in units of the picture's width and height, such as 0.5, but its focal "
            f"lengths go from {focus.min():g} to {focus.max():g}"
        )
    scales = nn.functional.pad(focus, (0, 2), value=1)
    matrices = scales[:, :, None] * (views @ views[0].inverse())
    return torch.cat([matrices.flatten(1), matrices.inverse().flatten(1)], dim=1)


def _cropped(rows: Tensor, height: float, width: float) -> Tensor:
    rows = rows.clone()
    rows[:, FX] /= width
    rows[:, FY] /= height
    return rows


class Prope(nn.Linear):
    def __init__(self, channels: int, width: int, patch: int) -> None:
        super().__init__(width, width)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def before(self, part: str, x: Tensor, cameras: Tensor) -> Tensor:
        matrix, inverse = cameras.unflatten(2, (2, 4, 4)).unbind(2)
        return _times(matrix.mT if part == "query" else inverse, x)

    def after(self, attended: Tensor, cameras: Tensor) -> Tensor:
        matrix = cameras[:, :, :16].unflatten(2, (4, 4))
        output: Tensor = self(_times(matrix, attended).flatten(2))
        return output


def _times(matrices: Tensor, x: Tensor) -> Tensor:
    """Multiply every four channels of `x` [B, tokens, heads, D] by their token's matrix."""
    groups: Tensor = x.flatten(2).unflatten(2, (-1, 4)).type_as(matrices)
    return (groups @ matrices.mT).view(x.shape).type_as(x)
