"""Lists a collection's clips and stills with their captions, in the forms that trainers use."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fvtrain import Random, UsageError
from fvtrain_plugins.data.media_files import (
    MEDIA_SUFFIXES,
    first_existing,
    is_media,
    locate,
    visible_files,
)
from fvtrain_plugins.data.prompt_files import (
    IMAGE_COLUMNS,
    TABLE_SUFFIXES,
    Row,
    pick,
    read_json_object,
    read_prompts,
    read_rows,
    read_text,
    tidy,
)

LISTINGS = ("merge.txt", "videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
# These are common names for other things too, so captions beside the clips come first.
LESSER_LISTINGS = ("videos.txt", "images.txt", "captions.json", "captions.jsonl", "captions.csv")
PROMPT_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")  # line by line, beside a list of clips
CAPTION_SUFFIXES = (".txt", ".TXT", ".caption")
CONFIG_SUFFIXES = (".toml", ".yaml", ".yml", ".ini", ".py", ".sh")
PATH_COLUMNS = ("path", "file_name", "video", "video_path", "file")
OTHER_PATH_COLUMNS = ("filename", "file_path", "filepath", "media_path", "video_file", "video_name")
CAPTION_COLUMNS = ("caption", "prompt", "cap", "text")
_NAMES_MEDIA = re.compile(rf"\w({'|'.join(map(re.escape, MEDIA_SUFFIXES))})\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Item:
    caption: str
    video: Path | None = None  # or a still
    name: str = ""
    problem: str = ""  # why its caption could not be read
    written: str = field(default="", compare=False)  # the caption before it was tidied


def list_items(source: Path, text_only: bool) -> list[Item]:
    """The clips of a folder or a listing, or the prompts of a file that names no clips."""
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if source.is_dir():
        items = _in_folder(source)
    elif is_media(source):
        items = [_with_caption_file(source, source.name)]
    else:
        items = _in_file(source, text_only)
    if not text_only:
        return items
    unread = [Item("", name=item.name, problem=item.problem) for item in items if item.problem]
    return [Item(item.caption, written=item.written) for item in items if item.caption] + unread


def _captioned(caption: str, video: Path, name: str) -> Item:
    return Item(tidy(caption), video, name, written=caption.strip())


def _in_folder(folder: Path) -> list[Item]:
    if listing := _first_file(folder, LISTINGS):
        return _in_file(listing, text_only=False)
    items = [
        _with_caption_file(path, path.relative_to(folder).as_posix()) for path in _media_in(folder)
    ]
    has_captions = any(item.caption or item.problem for item in items if is_media(item.video))
    if not has_captions and (listing := _first_file(folder, LESSER_LISTINGS)):
        return _in_file(listing, text_only=False)
    if not items:
        raise UsageError(f"{folder} holds no videos, and none of {', '.join(LISTINGS)}")
    return items


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _media_in(folder: Path) -> list[Path]:
    """Those of a known kind, and any other file whose caption would else go unused."""
    by_stem: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in visible_files(folder):
        by_stem[path.with_suffix("")].append(path)
    found = []
    for paths in by_stem.values():
        if known := [path for path in paths if is_media(path)]:
            found += known
        elif any(path.suffix in CAPTION_SUFFIXES for path in paths):
            texts = (*CAPTION_SUFFIXES, *TABLE_SUFFIXES, "")
            found += [path for path in paths if path.suffix not in texts]
    return sorted(found)


def _with_caption_file(video: Path, name: str) -> Item:
    names = [stem + suffix for stem in (video.stem, video.name) for suffix in CAPTION_SUFFIXES]
    beside = _first_file(video.parent, tuple(names))
    try:
        return _captioned(read_text(beside) if beside else "", video, name)
    except (UsageError, OSError) as error:
        return Item("", video, name, f"its caption cannot be read: {error}")


def _in_file(path: Path, text_only: bool) -> list[Item]:
    suffix, folders = path.suffix.lower(), (path.parent / "videos", path.parent)
    if suffix in CONFIG_SUFFIXES:
        raise UsageError(
            f"{path} is a configuration, not a listing; give the folder of clips that it names"
        )
    if path.name == "merge.txt":
        return _merged(path)
    if suffix not in TABLE_SUFFIXES:
        return _in_lines(path, folders, text_only)
    if suffix == ".json" and (rows := _rows_of_a_map(path)):
        return [_item(row, f"{path}, {place}", folders) for place, row in rows]
    if _names_clips(path, text_only):
        return _listed(path, *folders)
    return [Item(prompt) for prompt in read_prompts(path)]


def _in_lines(path: Path, folders: tuple[Path, ...], text_only: bool) -> list[Item]:
    """Prompts, or else the names of clips."""
    lines = read_prompts(path)
    if 2 * sum(bool(_NAMES_MEDIA.search(line)) for line in lines) <= len(lines):
        return [Item(line) for line in lines]
    names = [line.strip('"') for line in lines]  # Windows copies a path in quotes
    if not all(map(is_media, names)):
        if text_only:
            return [Item(line) for line in lines]
        odd = next(name for name in names if not is_media(name))
        raise UsageError(
            f"{path} names clips, but '{odd:.60}' is not just the name of one. Save it as a CSV "
            "with the columns path and caption, or give --text-only if its lines are prompts"
        )
    beside = _first_file(path.parent, PROMPT_LISTS)
    if beside is None or beside == path:
        return [_with_caption_file(locate(name, *folders), name) for name in names]
    captions = read_prompts(beside)
    if len(captions) != len(names):
        raise UsageError(f"{path} names {len(names)} clips, but {beside} has {len(captions)} lines")
    pairs = zip(captions, names, strict=True)
    return [Item(caption, locate(name, *folders), name) for caption, name in pairs]


def _rows_of_a_map(path: Path) -> list[Row]:
    """From a file's name, with or without its suffix, to its caption or to an object with one."""
    entries = read_json_object(path)
    names = {key: key for key in entries if is_media(key)}
    if not names and entries and all(isinstance(each, str | dict) for each in entries.values()):
        for clip in _media_in(path.parent):
            name = clip.relative_to(path.parent)
            names |= dict.fromkeys((clip.stem, name.with_suffix("").as_posix()), name.as_posix())
    if not names.keys() & entries.keys():
        return []
    rows = []
    for key, entry in sorted(entries.items()):
        cells = entry if isinstance(entry, dict) else {"caption": entry}
        captions = {name.lower(): cells[name] for name in cells if name.lower() in CAPTION_COLUMNS}
        rows.append((f"'{key}'", captions | {"path": names.get(key, key)}))
    return rows


def _names_clips(table: Path, text_only: bool) -> bool:
    suspect = None
    for _, row in read_rows(table, CAPTION_COLUMNS):
        if _path_columns(row):
            return True
        unknown = (name for name in row if name not in CAPTION_COLUMNS and is_media(row[name]))
        suspect = suspect or next(unknown, None)
    if suspect and not text_only:
        raise UsageError(
            f"{table} has no column named {' or '.join(PATH_COLUMNS)}, but '{suspect}' names "
            "clips. Rename it, or give --text-only to encode the captions alone"
        )
    return False


def _path_columns(row: dict[str, Any]) -> tuple[str, ...]:
    """Those that name this row's file. An image beside a clip is only a frame of it."""
    for kind in (PATH_COLUMNS, OTHER_PATH_COLUMNS, IMAGE_COLUMNS):
        if filled := tuple(column for column in kind if row.get(column)):
            return filled
    return ()


def _merged(path: Path) -> list[Item]:
    """Each line is a video folder, a comma and a listing, as seen from here or from the caller."""
    items = []
    for line in read_text(path).split("\n"):
        if not line.strip():
            continue
        parts = [Path(part.strip()).expanduser() for part in line.split(",")]
        if len(parts) != 2:
            raise UsageError(f"{path}: expected VIDEO_FOLDER,LISTING, not '{line}'")
        folder, listing = (first_existing([path.parent / part, part]) for part in parts)
        items += _listed(listing, folder)
    return items


def _listed(listing: Path, *folders: Path) -> list[Item]:
    rows = read_rows(listing, CAPTION_COLUMNS)
    return [_item(row, f"{listing}, {place}", folders) for place, row in rows]


def _item(row: dict[str, Any], where: str, folders: tuple[Path, ...]) -> Item:
    columns = _path_columns(row)
    if not columns:
        raise UsageError(f"{where} names no file, under {' or '.join(PATH_COLUMNS)}")
    name, caption = pick(row, columns, where), pick(row, CAPTION_COLUMNS, where)
    if isinstance(caption, list):
        caption = caption[Random(str(name)).integer(len(caption))] if caption else ""
    if caption is None:
        caption = ""
    if not (isinstance(name, str) and name.strip() and isinstance(caption, str)):
        raise UsageError(f"{where}: the path and the caption must be text")
    return _captioned(caption, locate(name, *folders), name.strip())
