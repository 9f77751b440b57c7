"""Tells a folder's clips and pictures from its other files."""

import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from fvtrain import UsageError

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif", ".mpg", ".mpeg", ".vob"),
    *(".ts", ".mts", ".m2ts", ".mxf", ".wmv", ".flv", ".ogv", ".3gp", ".y4m"),
    *(".m2v", ".m2t", ".dv", ".asf", ".rmvb", ".3g2", ".f4v", ".qt", ".h264", ".h265", ".hevc"),
)
# Pillow reads these, whether they move or not.
PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"),
    *(".apng", ".ppm", ".pgm", ".tga", ".heic", ".heif", ".hif", ".jp2", ".jpe"),
)
MEDIA_SUFFIXES = tuple(dict.fromkeys(VIDEO_SUFFIXES + PICTURE_SUFFIXES))
# What macOS, Windows, Linux and a NAS leave behind, besides names that begin with a dot.
SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "lost+found")


class UnusableClip(Exception):
    """A reason to skip one clip and go on."""


def is_media(name: object) -> bool:
    return isinstance(name, str | Path) and str(name).strip().lower().endswith(MEDIA_SUFFIXES)


def is_picture(name: object) -> bool:
    return isinstance(name, str | Path) and str(name).strip().lower().endswith(PICTURE_SUFFIXES)


def is_folder(path: Path) -> bool:
    """Unlike `Path.is_dir`, never raise for a name that is too long or out of reach."""
    return os.path.isdir(path)  # noqa: PTH112


def files_of(clip: Path) -> list[Path]:
    """Return the clip's file, or its folder's pictures in natural order: 9 before 10."""
    if not is_folder(clip):
        return [clip]
    paths = (path for path in clip.iterdir() if is_picture(path) and not _is_hidden(path.name))
    return sorted(paths, key=lambda path: _natural_order(path.name))


def _natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = enumerate(re.split(r"([0-9]+)", name))
    return [int(piece) if index % 2 else piece for index, piece in pieces], name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def visible_files(folder: Path, pattern: str = "*", follow_links: bool = True) -> Iterator[Path]:
    """Return the files at any depth, sorted. A folder with several links is walked once."""
    root = folder.resolve()
    files: list[Path] = []
    walked = set(root.parents)  # a link back up would bring in the folder's neighbours
    pending = deque([folder] if folder.is_dir() else [])
    while pending:
        current = pending.pop()
        if (real := current.resolve()) in walked:
            continue
        walked.add(real)
        for entry in _entries(current, must_open=follow_links):
            path = current / entry.name
            if entry.is_dir(follow_symlinks=False):
                pending.append(path)
            elif entry.is_symlink() and is_folder(path):
                if follow_links:
                    pending.appendleft(path)  # last, so that a folder keeps its real name
            elif follow_links and not path.suffix and _is_broken_link(entry):
                raise UsageError(
                    f"{path} is a link to {path.readlink()}, which is not there. Mount that, "
                    "or remove the link"
                )
            elif fnmatchcase(entry.name, pattern):
                files.append(path)
    return iter(sorted(files))


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.access(entry, os.F_OK)


def _entries(folder: Path, must_open: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not _is_hidden(entry.name)]
    except OSError as error:
        if must_open:
            raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from None
        return []
    return sorted(visible, key=lambda entry: entry.name)


def locate(name: str, *folders: Path) -> Path:
    """Return the file that a listing names, in the first of `folders` that has it."""
    written = [folder / _as_path(name) for folder in folders]
    # macOS finds a file however its accents are encoded, so a listing made there may have either.
    forms = {unicodedata.normalize(form, name) for form in ("NFC", "NFD")} - {name}
    normalised = [folder / _as_path(form) for form in sorted(forms) for folder in folders]
    return first_existing([*written, *normalised, written[-1]])


def _as_path(name: str) -> Path:
    on_disk = os.fsdecode(name.encode(errors="replace"))  # UTF-8, whatever the locale is
    return Path(on_disk.strip().replace("\\", "/")).expanduser()


def first_existing(candidates: list[Path]) -> Path:
    """Return the first that exists, or else the last, for an error to name."""
    return next((path for path in candidates if os.access(path, os.F_OK)), candidates[-1])
