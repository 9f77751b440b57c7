"""A control: a condition with a value for each frame, such as keys, a camera or a depth video."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.nn.functional import pad

from fvtrain.plugins.host import RunView

Site = Literal["time", "tokens", "attention"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Control:
    """A plugin of the kind `model` declares one as its attribute `control`.

    Its values are [B, channels, latent frames, H, W], where H and W are 1 for a table. They are the
    batch's field `name`, and the condition's extra of that name.
    """

    name: str
    # Called with the values' channels, the model's width and its patch size. Its output should
    # start at zero. `ControlLayers` says what each site expects of it.
    layer: Callable[[int, int, int], nn.Module]
    adds_to: Site
    weights_name: str = ""  # of the layer in weight files, if not `name`
    # The shape of each column of a table with a row for each pixel frame. None: it is a video.
    columns: Mapping[str, tuple[int, ...]] | None = None
    # Whether a row is done at its frame and shows in the next. If not, it is that frame's state.
    is_action: bool = False
    rest: Sequence[float] | None = None  # the row for a video that is given none
    # Converts a video's rows in fp64, and raises ValueError for those that make no sense.
    prepare: Callable[[Tensor], Tensor] | None = None
    prepared_width: int | None = None  # if `prepare` changes it
    # The rows after a crop that keeps these shares of the picture's height and width.
    on_crop: Callable[[Tensor, float, float], Tensor] | None = None
    # For `play`: the next latent frame's row, given the last one and the keys that are down.
    on_keys: Callable[[Tensor, Collection[str]], Tensor] | None = None

    @staticmethod
    def all_of(run: RunView) -> list["Control"]:
        declared = (getattr(plugin.instance, "control", None) for plugin in run.plugins.values())
        return [control for control in declared if isinstance(control, Control)]

    @property
    def layer_name(self) -> str:
        return self.weights_name or self.name

    @property
    def width(self) -> int:
        """How many numbers a row of its table has."""
        return sum(math.prod(shape) for shape in (self.columns or {}).values())

    def shape(self, latents: Sequence[int], stride: int) -> tuple[int, ...]:
        """One sample's shape, beside latents [C, F, H, W] of `stride` pixel frames each."""
        if self.columns is None:
            return tuple(latents)
        rows = stride if self.is_action else 1
        return rows * (self.prepared_width or self.width), latents[1], 1, 1

    def for_latents(self, rows: Tensor, stride: int) -> Tensor:
        """Turn a video's rows into its values.

        A latent frame gets the actions that lead into its pixel frames, so the first gets zeros.
        Of a state, it gets that of its last pixel frame.
        """
        rows = self.prepare(rows.double()) if self.prepare else rows
        if self.is_action:
            rows = pad(rows[:-1], (0, 0, stride, 0)).unflatten(0, (-1, stride)).flatten(1)
        else:
            rows = rows[::stride]
        return rows.T[:, :, None, None].float().contiguous()
