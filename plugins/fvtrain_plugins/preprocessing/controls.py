"""Reads a clip's controls in step with the clip, whatever its frame rate, range and crop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.control_tables import read_table
from fvtrain_plugins.data.footage import frame_numbers, open_footage, stated_size
from fvtrain_plugins.data.media_files import UnusableClip
from fvtrain_plugins.data.parts import Part
from fvtrain_plugins.data.sizes import Size
from fvtrain_plugins.preprocessing.masks import fitting_part, refusing
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.family import Codec

NextValues = Callable[[int], Tensor]  # from the frames of the clip's next sample to its values


@contextmanager
def reading_control(
    control: Control, path: Path, item: Item, codec: Codec, sides: Sides, fps: float
) -> Iterator[NextValues]:
    """Yield a function to call for each of the clip's samples in turn."""
    assert item.video is not None
    numbers, length = frame_numbers(item.video, item.part, fps)
    if control.columns is None:
        with _reading_video(path, item.video, item.part, length, sides, fps) as take:
            yield lambda frames: codec.normalise(codec.encode(take(frames)[None]))[0]
        return
    rows = _table(control, path.absolute(), path.lstat().st_mtime_ns)
    if len(rows) != length:
        raise UsageError(
            f"{path} has {len(rows)} rows, but {item.video} has {length} frames; it needs a row "
            "for each. Mend it and repeat the command"
        )
    if control.on_crop:
        rows = control.on_crop(rows, *_kept_shares(item.video, item.part, sides))
    taken = _rows_at(rows, numbers, control.is_action)
    yield lambda frames: control.for_latents(torch.stack([*islice(taken, frames)]), codec.stride[0])


@lru_cache(maxsize=4)  # many time ranges may share a film
def _table(control: Control, path: Path, stamp: int) -> Tensor:
    return read_table(control, path)


def _rows_at(rows: Tensor, numbers: list[int], is_action: bool) -> Iterator[Tensor]:
    """An action is the mean up to the next frame that is taken, so that no short press is lost."""
    for number, following in zip(numbers, [*numbers[1:], 0], strict=True):
        yield rows[number : max(following, number + 1)].mean(0) if is_action else rows[number]


def _kept_shares(clip: Path, part: Part, sides: Sides) -> tuple[float, float]:
    whole, boxed = stated_size(clip, Part(rate=part.rate)), stated_size(clip, part)
    aspect = Size(*sides).aspect
    height = min(boxed.height, boxed.width / aspect)
    return height / whole.height, height * aspect / whole.width


@contextmanager
def _reading_video(
    path: Path, clip: Path, part: Part, length: int, sides: Sides, fps: float
) -> Iterator[Callable[[int], Tensor]]:
    with refusing(path):
        if (own := frame_numbers(path, Part(), fps)[1]) != length:
            raise UnusableClip(f"it has {own} frames, but {clip} has {length}")
        part = fitting_part(path, clip, part)
    with open_footage(path, part) as footage:
        frames = footage.frames(fps, *sides)

        def take(count: int) -> Tensor:
            with refusing(path):
                if len(taken := list(islice(frames, count))) < count:
                    raise UnusableClip(f"it has a higher frame rate than {clip}")
            return torch.stack(taken, dim=1)

        yield take
