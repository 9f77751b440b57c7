"""Prompts with the images that their videos start from, and may end in.

`footage` is imported late, as its decoders are of no use to prompts without images.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain_plugins.api import family_of, images_of
from fvtrain_plugins.data.buckets import Sides, video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.media_files import UnusableClip, locate
from fvtrain_plugins.data.parts import WHOLE, Part
from fvtrain_plugins.data.prompt_files import (
    FIRST_IMAGE_COLUMNS,
    LAST_IMAGE_COLUMNS,
    PromptFile,
    PromptRow,
)
from fvtrain_plugins.data.sizes import NOTABLE_CROP, Size, fitted
from fvtrain_plugins.data.tables import pick

MAX_TOKENIZED = 5_000  # prompts, to count those that are cut. Every other rank waits for that
IN_WORDS = ("no image", "a first image", "a first and a last image")
TEXT_ALONE = "this model makes videos from text alone"


class Scene(NamedTuple):
    """The part of a clip whose first frame is an image."""

    path: Path
    part: Part

    def __str__(self) -> str:
        return str(self.path)


class Picture:
    """An image in memory: [3, H, W], with levels from 0 to 255."""

    def __init__(self, levels: Tensor) -> None:
        self.levels, self.size = levels, Size(*levels.shape[1:])

    def __str__(self) -> str:
        return f"the one of {self.size.height}×{self.size.width}"


Image = Path | Scene | Picture


class PromptWithImages(NamedTuple):
    prompt: str
    images: tuple[Image, ...] = ()  # the first frame's, and then the last's
    controls: tuple[tuple[str, Path | Tensor], ...] = ()  # each one's name and source


def prompts_in(run: Run, file: PromptFile, ignore_option: str = "") -> list[PromptWithImages]:
    """Return the file's prompts and images. `ignore_option` names the way to skip the images."""
    if images_of(run) is None:
        return without_images(run, file, TEXT_ALONE, ignore_option)
    prompts: list[PromptWithImages] = []
    for row in file.rows:
        where = f"{file.path}, {row.place}"
        prompts.append(PromptWithImages(row.prompt, _images_in(row, file.path.parent, where)))
        if not row.prompt:
            raise UsageError(f"{where} has an image but no prompt")
        if len(prompts[-1].images) != len(prompts[0].images):
            this, first = IN_WORDS[len(prompts[-1].images)], IN_WORDS[len(prompts[0].images)]
            raise UsageError(f"{where} has {this}, but {file.rows[0].place} has {first}")
    return prompts


def prompts_of_clips(run: Run, clips: Sequence[Item]) -> list[PromptWithImages]:
    """Return each caption once, with its first clip if the recipe's videos need an image."""
    from fvtrain_plugins.data.footage import open_footage

    images, prompts = images_of(run), {}
    for clip in clips:
        if not clip.caption or clip.caption in prompts:
            continue
        if not (images and images.count and clip.video):
            prompts[clip.caption] = PromptWithImages(clip.caption)
            continue
        # An unusable clip is reported later, when the reference is measured.
        with suppress(UnusableClip), open_footage(clip.video, clip.part) as footage:
            next(footage.frames(1, 1, 1))
            prompts[clip.caption] = PromptWithImages(clip.caption, (_image(clip.video, clip.part),))
    return list(prompts.values())


def pair_with_images(prompts: Sequence[str], *columns: Sequence[Image]) -> list[PromptWithImages]:
    """Each column, of first or of last images, has none, one for all, or one for each prompt."""
    filled = [column for column in columns if column]
    if wrong := [column for column in filled if len(column) not in (1, len(prompts))]:
        counts = f"{len(wrong[0])} images for {len(prompts)} prompts"
        raise UsageError(f"there are {counts}; give one, or one for each")
    return [
        PromptWithImages(prompt, tuple(column[number % len(column)] for column in filled))
        for number, prompt in enumerate(prompts)
    ]


def without_images(
    run: Run, file: PromptFile, reason: str, ignore_option: str = ""
) -> list[PromptWithImages]:
    """Return the prompts alone, and refuse a file that names images. It may name clips."""
    if not run.resuming:
        file.refuse_images(reason, ignore_option and f"give {ignore_option}")
    return pair_with_images(file.prompts)


def _images_in(row: PromptRow, folder: Path, where: str) -> tuple[Image, ...]:
    if isinstance(row.part, str):
        raise UsageError(row.part)
    cells = dict(row.images or row.files)
    first, last = (
        pick(cells, columns, where) if cells.keys() & set(columns) else None
        for columns in (FIRST_IMAGE_COLUMNS, LAST_IMAGE_COLUMNS)
    )
    if last is not None and first is None:
        raise UsageError(f"{where} has a last image but no first")
    if cells and first is None:
        raise UsageError(
            f"{where} names a picture under '{next(iter(cells))}'. Rename that column to image "
            "if the video starts from it, or else remove it"
        )
    names = [name for name in (first, last) if name is not None]
    if not_text := [name for name in names if not isinstance(name, str)]:
        raise UsageError(f"{where}: an image is given as its file's name, not {not_text[0]!r:.60}")
    folders = (folder / "videos", folder) if row.files else (folder,)
    return tuple(_image(locate(name, *folders), row.part) for name in names)


def _image(path: Path, part: Part) -> Image:
    return path if part == WHOLE else Scene(path, part)


def scene_of(image: Image) -> Scene:
    assert not isinstance(image, Picture)
    return image if isinstance(image, Scene) else Scene(image, WHOLE)


def check(run: Run, prompts: Sequence[PromptWithImages], source: str, option: str) -> None:
    """Check the number of images, and that they suit videos of the recipe's size."""
    check_count(run, prompts, source, option)
    check_files(run, prompts)


def check_count(run: Run, prompts: Sequence[PromptWithImages], source: str, option: str) -> None:
    """Refuse a number of images that the model cannot take. `option` is how to give them."""
    images = images_of(run)
    accepted = sorted(images.counts) if images else [0]
    counts = {len(prompt.images) for prompt in prompts}
    if len(counts) > 1:
        raise UsageError(f"{source}: all prompts must have the same number of images")
    for count in counts - set(accepted):
        wanted = " or ".join(IN_WORDS[number] for number in accepted)
        advice = f"; give {option}" if count < accepted[0] else ""
        raise UsageError(f"{source} has {IN_WORDS[count]}, but the model takes {wanted}{advice}")


def check_files(
    run: Run, prompts: Sequence[PromptWithImages], max_crop: float = 1, remedy: str = ""
) -> None:
    """Refuse a missing image, or one that loses over `max_crop`. Warn of smaller crops."""
    images = dict.fromkeys(image for prompt in prompts for image in prompt.images)
    if not images:
        return
    from fvtrain_plugins.data.footage import stated_size

    size, lost = Size(*video_shape(run)[1:]), {}
    for image in images:
        with _refused_if_unusable(image):
            shown = image.size if isinstance(image, Picture) else stated_size(*scene_of(image))
        lost[image] = shown.lost_to(size)

    def over(share: float) -> str:
        if not (cropped := [image for image in images if lost[image] > share]):
            return ""
        return (
            f"{len(cropped)} of {len(images)} images lose over {share:.0%} to the crop to "
            f"{size.height}×{size.width}, such as {cropped[0]}"
        )

    if problem := over(max_crop):
        raise UsageError(f"{problem}. {remedy}")
    if problem := over(NOTABLE_CROP):
        run.note(f"warning: {problem}")


def note_cut_prompts(run: Run, prompts: Sequence[str]) -> None:
    codec = family_of(run).codec
    if not hasattr(codec, "tokens_cut"):
        return
    stride = -(-len(prompts) // MAX_TOKENIZED)
    if cut := [prompt for prompt in prompts[::stride] if codec.tokens_cut(prompt)]:
        count = min(len(cut) * stride, len(prompts))
        run.note(
            f"{'about ' * (stride > 1)}{count:,} of {len(prompts):,} prompts are cut at "
            f"the text encoder's {codec.text_shape[0]} tokens, such as '{cut[0]:.60}'"
        )


def size_of(image: Image) -> Size:
    if isinstance(image, Picture):
        return image.size
    from fvtrain_plugins.data.footage import open_footage

    with _refused_if_unusable(image), open_footage(*scene_of(image)) as footage:
        return footage.size


def read_images(images: Sequence[Image], sides: Sides) -> Tensor:
    """Return [3, count, H, W] in [-1, 1]. A clip gives its first frame."""
    return torch.stack([_read(image, sides) for image in images], dim=1)


def _read(image: Image, sides: Sides) -> Tensor:
    if isinstance(image, Picture):
        return fitted(image.levels, image.size, *sides)
    from fvtrain_plugins.data.footage import open_footage

    with _refused_if_unusable(image), open_footage(*scene_of(image)) as footage:
        return next(footage.frames(1, *sides))


def encode_images(
    run: Run, images: Sequence[Tensor], frames: int | None = None
) -> dict[str, Tensor]:
    """Return a batch's image fields, from each sample's `read_images`. `frames` are latent ones."""
    model, frames = images_of(run), frames or family_of(run).latent_shape[1]
    assert model is not None
    with run.region("encode_image"):
        samples = [model.encode(pixels, frames) for pixels in images]
    stacked = {name: torch.stack([fields[name] for fields in samples]) for name in samples[0]}
    return {name: field.to(run.device, non_blocking=True) for name, field in stacked.items()}


@contextmanager
def _refused_if_unusable(image: Image) -> Iterator[None]:
    try:
        yield
    except UnusableClip as reason:
        raise UsageError(f"the image {image} is of no use, as {reason}") from None
