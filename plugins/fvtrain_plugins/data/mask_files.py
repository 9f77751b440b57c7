"""Pairs clips with their masks, by the names that other trainers use."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

from fvtrain import UsageError
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.media_files import is_folder, is_media

Masks = Literal["files", "alpha", "none"]

ENDING = re.compile(r"[-_.]mask$|-masklabel$", re.IGNORECASE)
FOLDERS = ("masks", "mask")
CLIP_FOLDERS = ("videos", "images", "clips")  # their masks' folder may stand beside them


def with_masks(items: list[Item], masks: Masks) -> list[Item]:
    """Give each clip its mask. A mask is no item itself, unless it has a caption."""
    if not any(item.video for item in items):  # a file of prompts may have millions
        return items
    named = {item.mask for item in items}
    spare = {item for item in items if item.video and not item.caption and _is_mask(item, named)}
    clips = [item for item in items if item not in spare]
    taken, masks_in = {item.video for item in clips}, cache(_masks_in)

    def mask_of(item: Item) -> Path | None:
        if item.video is None or item.problem:
            return None
        folder, stem = item.video.parent, stem_of(item.video)
        found = [path for path in masks_in(folder).get(stem, ()) if path not in taken]
        if len(found) > 1 and masks == "files" and not item.mask:
            raise UsageError(f"{item.video} has two masks, {found[0]} and {found[1]}; remove one")
        return item.mask or next(iter(found), None)

    paired = {item: mask_of(item) for item in clips}
    used = set(paired.values())
    if masks != "files":
        paired = {item: item.video if masks == "alpha" else None for item in clips}
    return [
        replace(item, problem=item.problem or "it is a mask with no clip")
        if item in spare
        else replace(item, mask=paired[item])
        for item in items
        if not (item in spare and item.video and used & {item.video, item.video.parent})
    ]


def _is_mask(item: Item, named: set[Path | None]) -> bool:
    assert item.video is not None
    name = Path(item.name)  # from the input's folder on, so that folders above it do not count
    by_name = any(ENDING.search(stem) for stem in (name.stem, name.parent.name))
    in_folder = any(part.lower() in FOLDERS for part in name.parent.parts[-2:])
    is_listed = bool(named & {item.video, item.video.parent})
    return (by_name or in_folder or is_listed) and is_media(name)


def _masks_in(folder: Path) -> dict[str, list[Path]]:
    return files_beside(folder, ENDING, FOLDERS, lambda path: is_media(path) or is_folder(path))


def files_beside(
    folder: Path, ending: re.Pattern[str], names: Sequence[str], is_wanted: Callable[[Path], bool]
) -> defaultdict[str, list[Path]]:
    """List files for the clips in `folder` by a clip's stem: with `ending`, or in those folders."""
    found, entries = defaultdict(list), _entries(folder)
    for path in entries:
        if (match := ending.search(stem_of(path))) and is_wanted(path):
            found[match.string[: match.start()]].append(path)
    beside = _entries(folder.parent) if folder.name.lower() in CLIP_FOLDERS else []
    for inner in (path for path in entries + beside if path.name.lower() in names):
        for path in filter(is_wanted, _entries(inner)):
            found[ending.sub("", stem_of(path))].append(path)
    return found


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if is_folder(folder) and os.access(folder, os.R_OK) else []


def stem_of(path: Path) -> str:
    return path.name if not is_media(path) and is_folder(path) else path.stem
