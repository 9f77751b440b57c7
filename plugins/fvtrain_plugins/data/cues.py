"""Prompts with the images that their videos start from, and may end in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import family_of, images_of
from fvtrain_plugins.data.buckets import Sides, video_shape
from fvtrain_plugins.data.footage import Footage, UnusableClip, open_footage
from fvtrain_plugins.data.listings import Item
from fvtrain_plugins.data.media_files import locate
from fvtrain_plugins.data.pictures import NOTABLE_CROP, Size
from fvtrain_plugins.data.prompt_files import IMAGE_COLUMNS, LAST_IMAGE_COLUMNS, PromptFile, pick

IN_WORDS = ("no image", "a first image", "a first and a last image")


class Cue(NamedTuple):
    prompt: str
    images: tuple[Path, ...] = ()  # the first frame's, and then the last's


def cues_in(run: Run, file: PromptFile) -> list[Cue]:
    """With their images, if the model can take any."""
    if images_of(run) is None:
        return without_images(run, file, "this model makes videos from text alone")
    cues: list[Cue] = []
    for place, prompt, cells in file.rows:
        where = f"{file.path}, {place}"
        cues.append(Cue(prompt, _images_in(dict(cells), file.path.parent, where)))
        if not prompt:
            raise UsageError(f"{where} has an image but no prompt")
        if len(cues[-1].images) != len(cues[0].images):
            own, first = IN_WORDS[len(cues[-1].images)], IN_WORDS[len(cues[0].images)]
            raise UsageError(f"{where} has {own}, but {file.rows[0].place} has {first}")
    return cues


def cues_of_clips(run: Run, clips: Sequence[Item]) -> list[Cue]:
    """Each caption once. If the recipe's videos start from an image, with its first clip."""
    images, found = images_of(run), {}
    for clip in clips:
        if not clip.caption or clip.caption in found:
            continue
        if not (images and images.count and clip.video):
            found[clip.caption] = Cue(clip.caption)
            continue
        with suppress(UnusableClip), open_footage(clip.video):  # the reference names those left out
            found[clip.caption] = Cue(clip.caption, (clip.video,))
    return list(found.values())


def cues_given(prompts: Sequence[str], *columns: Sequence[Path]) -> list[Cue]:
    """Each column, of first or of last images, has none, one for all, or one for each prompt."""
    filled = [column for column in columns if column]
    if odd := [column for column in filled if len(column) not in (1, len(prompts))]:
        raise UsageError(
            f"there are {len(odd[0])} images for {len(prompts)} prompts; give one, or one for each"
        )
    return [
        Cue(prompt, tuple(column[number % len(column)] for column in filled))
        for number, prompt in enumerate(prompts)
    ]


def without_images(run: Run, file: PromptFile, reason: str) -> list[Cue]:
    if any(row.images for row in file.rows):
        run.note(f"warning: the images in {file.path} are not used, as {reason}")
    return [Cue(prompt) for prompt in file.prompts]


def _images_in(cells: dict[str, Any], folder: Path, where: str) -> tuple[Path, ...]:
    first, last = (
        pick(cells, columns, where) if cells.keys() & set(columns) else None
        for columns in (IMAGE_COLUMNS, LAST_IMAGE_COLUMNS)
    )
    if last is not None and first is None:
        raise UsageError(f"{where} has a last image but no first")
    names = [name for name in (first, last) if name is not None]
    if odd := [name for name in names if not isinstance(name, str)]:
        raise UsageError(f"{where}: an image is given as its file's name, not {odd[0]!r:.60}")
    return tuple(locate(name, folder) for name in names)


def check(run: Run, cues: Sequence[Cue], source: str, how: str) -> None:
    """For videos of the recipe's size."""
    check_count(run, cues, source, how)
    check_files(run, cues)


def check_count(run: Run, cues: Sequence[Cue], source: str, how: str) -> None:
    """Refuse cues that the model cannot take. `how` says where a user gives images."""
    images = images_of(run)
    taken, found = sorted(images.counts) if images else [0], {len(cue.images) for cue in cues}
    if len(found) > 1:
        raise UsageError(f"{source}: all prompts must have the same number of images")
    for count in found - set(taken):
        wanted = " or ".join(IN_WORDS[each] for each in taken)
        advice = f"; give {how}" if count < taken[0] else ""
        raise UsageError(f"{source} has {IN_WORDS[count]}, but the model takes {wanted}{advice}")


def check_files(run: Run, cues: Sequence[Cue]) -> None:
    """Refuse a missing image now, and tell of those that the recipe's size would crop much."""
    paths = dict.fromkeys(path for cue in cues for path in cue.images)
    if not paths:
        return
    _, height, width = video_shape(run)
    cropped = [path for path in paths if size_of(path).lost_to(Size(height, width)) > NOTABLE_CROP]
    if cropped:
        run.note(
            f"warning: {len(cropped)} of {len(paths)} images lose over {NOTABLE_CROP:.0%} to the "
            f"crop to {height}×{width}, such as {cropped[0]}"
        )


def size_of(path: Path) -> Size:
    with _opened(path) as footage:
        return footage.size


def read_images(paths: Sequence[Path], sides: Sides) -> Tensor:
    """[3, count, H, W] in [-1, 1]. A clip gives its first frame."""
    frames = []
    for path in paths:
        with _opened(path) as footage:
            frames.append(next(footage.frames(1, *sides)))
    return torch.stack(frames, dim=1)


def encode_images(run: Run, images: Sequence[Tensor]) -> dict[str, Tensor]:
    """A batch's fields, from each sample's `read_images`."""
    model, frames = images_of(run), family_of(run).latent_shape[1]
    assert model is not None
    with run.region("encode_image"):
        each = [model.encode(own, frames) for own in images]
    stacked = {name: torch.stack([own[name] for own in each]) for name in each[0]}
    return {name: field.to(run.device, non_blocking=True) for name, field in stacked.items()}


@contextmanager
def _opened(path: Path) -> Iterator[Footage]:
    try:
        with open_footage(path) as footage:
            yield footage
    except UnusableClip as reason:
        raise UsageError(f"the image {path} is of no use, as {reason}") from None
