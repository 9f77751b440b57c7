"""Tells a folder's clips and pictures from its other files."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif", ".mpg", ".mpeg", ".vob"),
    *(".ts", ".mts", ".m2ts", ".mxf", ".wmv", ".flv", ".ogv", ".3gp", ".y4m"),
)
# Pillow reads these, whether they move or not.
PICTURE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif"),
    *(".apng", ".ppm", ".pgm", ".tga", ".heic", ".heif"),
)
MEDIA_SUFFIXES = tuple(dict.fromkeys(VIDEO_SUFFIXES + PICTURE_SUFFIXES))
# What macOS, Windows and a NAS leave behind, besides names that begin with a dot.
SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir")


def is_media(name: object) -> bool:
    return isinstance(name, str | Path) and str(name).strip().lower().endswith(MEDIA_SUFFIXES)


def visible_files(folder: Path, pattern: str = "*") -> Iterator[Path]:
    """At any depth, in order."""
    for path in sorted(folder.rglob(pattern)):
        parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith(".") or part in SYSTEM_FOLDERS for part in parts)
        if not is_hidden and not path.is_dir():
            yield path


def locate(name: str, *folders: Path) -> Path:
    """The file that a listing names, in the first of `folders` that has it."""
    written = [folder / _as_path(name) for folder in folders]
    # macOS finds a file however its accents are encoded, so a listing made there may have either.
    forms = {unicodedata.normalize(form, name) for form in ("NFC", "NFD")} - {name}
    respelt = [folder / _as_path(form) for form in sorted(forms) for folder in folders]
    return first_existing([*written, *respelt, written[-1]])


def _as_path(name: str) -> Path:
    on_disk = os.fsdecode(name.encode(errors="replace"))  # UTF-8, whatever the locale is
    return Path(on_disk.strip().replace("\\", "/")).expanduser()


def first_existing(candidates: list[Path]) -> Path:
    """Or else the last, for an error to name."""
    return next((path for path in candidates if os.access(path, os.F_OK)), candidates[-1])
