"""Lists a collection's clips with their captions, and decodes them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import torch
from torch import Tensor

from fvtrain import Random, UsageError
from fvtrain_plugins.data.prompt_files import pick, read_prompts, read_rows, read_text

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif")
LISTINGS = ("merge.txt", "videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
PATH_COLUMNS = ("path", "file_name", "video", "video_path", "file")
CAPTION_COLUMNS = ("caption", "prompt", "cap", "text")


class UnusableClip(Exception):
    """A reason to skip one clip and go on."""


@dataclass(frozen=True, slots=True)
class Item:
    caption: str
    video: Path | None = None
    name: str = ""


def list_items(source: Path, text_only: bool) -> list[Item]:
    """The clips of a folder or a listing, or the prompts of a file that names no clips."""
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if source.is_dir():
        items = _in_folder(source)
    elif source.name == "merge.txt":
        items = _merged(source)
    elif source.suffix.lower() in VIDEO_SUFFIXES:
        items = [_with_caption_file(source, source.parent)]
    elif _names_clips(source):
        items = _listed(source, source.parent / "videos", source.parent)
    else:
        items = [Item(prompt) for prompt in read_prompts(source)]
    if text_only:
        return [Item(item.caption) for item in items if item.caption]
    return items


def _in_folder(folder: Path) -> list[Item]:
    for name in LISTINGS:
        if (folder / name).is_file():
            return list_items(folder / name, text_only=False)
    return _with_caption_files(folder)


def _names_clips(table: Path) -> bool:
    rows = read_rows(table, CAPTION_COLUMNS)
    return any(row.get(column) for _, row in rows for column in PATH_COLUMNS)


def _with_caption_files(folder: Path) -> list[Item]:
    videos = sorted(
        p for p in folder.rglob("*") if p.suffix.lower() in VIDEO_SUFFIXES and p.is_file()
    )
    if not videos:
        raise UsageError(f"{folder} holds no videos, and none of {', '.join(LISTINGS)}")
    return [_with_caption_file(video, folder) for video in videos]


def _with_caption_file(video: Path, folder: Path) -> Item:
    beside = video.with_suffix(".txt")
    caption = read_text(beside).strip() if beside.is_file() else ""
    return Item(caption, video, video.relative_to(folder).as_posix())


def _merged(path: Path) -> list[Item]:
    """Each line is a video folder, a comma and a listing, as seen from here or from the caller."""
    items = []
    for line in read_text(path).split("\n"):
        if not line.strip():
            continue
        parts = [Path(part.strip()).expanduser() for part in line.split(",")]
        if len(parts) != 2:
            raise UsageError(f"{path}: expected VIDEO_FOLDER,LISTING, not '{line}'")
        folder, listing = (_first_existing([path.parent / part, part]) for part in parts)
        items += _listed(listing, folder)
    return items


def _listed(listing: Path, *folders: Path) -> list[Item]:
    items = []
    for place, row in read_rows(listing, CAPTION_COLUMNS):
        where = f"{listing}, {place}"
        name = pick(row, PATH_COLUMNS, where)
        caption = pick(row, CAPTION_COLUMNS, where)
        if isinstance(caption, list):
            caption = caption[Random(str(name)).integer(len(caption))] if caption else ""
        if caption is None:
            caption = ""
        if not (isinstance(name, str) and name.strip() and isinstance(caption, str)):
            raise UsageError(f"{where}: the path and the caption must be text")
        name = name.strip()
        relative = Path(name.replace("\\", "/")).expanduser()
        video = _first_existing([folder / relative for folder in folders])
        items.append(Item(caption.strip(), video, name))
    return items


def _first_existing(candidates: list[Path]) -> Path:
    """Or else the last, for an error to name."""
    return next((path for path in candidates if path.exists()), candidates[-1])


def read_clip(path: Path, shape: tuple[int, int, int], fps: float) -> Tensor:
    """[3, F, H, W] in [-1, 1]: the frames at `fps` from the start, centre-cropped and resized."""
    length, height, width = shape
    frames: list[Tensor] = []
    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise UnusableClip("it has no video stream")
            stream = container.streams.video[0]
            stride = float(stream.average_rate or stream.guessed_rate or fps) / fps
            for number, frame in enumerate(container.decode(stream)):
                while len(frames) < length and math.floor(len(frames) * stride + 1e-6) == number:
                    frames.append(_fitted(frame, height, width))
                if len(frames) == length:
                    return torch.stack(frames, dim=1)
    except (av.FFmpegError, OSError) as error:
        raise UnusableClip(f"it cannot be read: {error.strerror or error}") from None
    raise UnusableClip(f"it is too short: {len(frames)} frames at {fps:g} fps, not {length}")


def _fitted(frame: Any, height: int, width: int) -> Tensor:
    pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)
    pixels = pixels.rot90(round(frame.rotation / 90), (1, 2))  # phones store upright video sideways
    scale = min(pixels.shape[1] / height, pixels.shape[2] / width)
    for axis, size in ((1, round(height * scale)), (2, round(width * scale))):
        pixels = pixels.narrow(axis, (pixels.shape[axis] - size) // 2, size)
    resized = torch.nn.functional.interpolate(
        pixels[None].float(), (height, width), mode="bilinear", antialias=True
    )
    return resized[0] / 127.5 - 1
