"""Pairs clips with their controls' files: `clip_actions.csv`, or `actions/clip.csv`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.control_tables import SUFFIXES
from fvtrain_plugins.data.mask_files import files_beside, stem_of
from fvtrain_plugins.data.media_files import is_folder, is_media
from fvtrain_plugins.protocols.control import Control


def with_control_files(items: list[Item], controls: Sequence[Control]) -> list[Item]:
    """Give each captioned clip its files. A control video is no item itself."""
    files_in = cache(_files_in)

    def file_of(clip: Path, control: Control) -> Path:
        name, is_video = control.name, control.columns is None
        found = files_in(clip.parent, name, is_video)[stem_of(clip)]
        if len(found) > 1:
            raise UsageError(f"{clip} has two files of {name}, {found[0]} and {found[1]}")
        if not found:
            example = f"{stem_of(clip)}_{name}{'.mp4' if is_video else '.csv'}"
            raise UsageError(
                f"{clip} has no {name}, which the model takes; put {example} beside it"
            )
        return found[0]

    paired = [
        replace(item, controls=tuple(file_of(item.video, control) for control in controls))
        if item.video and item.caption and item.video.exists()
        else item
        for item in items
    ]
    used = {path for item in paired for path in item.controls}
    return [
        item
        for item in paired
        if item.caption or not (item.video and used & {item.video, item.video.parent})
    ]


def _files_in(folder: Path, name: str, is_video: bool) -> defaultdict[str, list[Path]]:
    def is_wanted(path: Path) -> bool:
        return is_media(path) or is_folder(path) if is_video else path.suffix.lower() in SUFFIXES

    ending = re.compile(f"[-_.]{re.escape(name)}$", re.IGNORECASE)
    return files_beside(folder, ending, (name,), is_wanted)
