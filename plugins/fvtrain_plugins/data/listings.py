"""Lists a collection's clips and stills with their captions, in the forms that trainers use."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fvtrain import Random, UsageError
from fvtrain_plugins.data.clip_folders import (
    Item,
    captioned,
    first_file,
    items_among,
    unlisted,
    with_caption_file,
)
from fvtrain_plugins.data.mask_files import Masks, with_masks
from fvtrain_plugins.data.media_files import (
    MEDIA_SUFFIXES,
    first_existing,
    is_folder,
    is_media,
    is_picture,
    locate,
    visible_files,
)
from fvtrain_plugins.data.parts import parts_in, rate_in
from fvtrain_plugins.data.prompt_files import (
    FILE_COLUMNS,
    PATH_COLUMNS,
    PromptFile,
    as_texts,
    is_table,
    read_prompts,
)
from fvtrain_plugins.data.tables import Row, pick, read_json_object, read_rows, read_text
from fvtrain_plugins.data.triggers import with_trigger

LISTINGS = ("merge.txt", "videos2caption.json", "metadata.csv", "metadata.jsonl", "metadata.json")
# These are common names for other things too, so captions beside the clips come first.
FALLBACK_LISTINGS = ("videos.txt", "images.txt", "captions.json", "captions.jsonl", "captions.csv")
PROMPT_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")  # line by line, beside a list of clips
CONFIG_SUFFIXES = (".ini", ".py", ".sh")
CAPTION_COLUMNS = ("caption", "prompt", "cap", "text")
MASK_COLUMNS = ("mask", "mask_path")
_RANGE_COLUMN = re.compile(
    r"start|begin|(^|_)(end|stop|from|to|in|out|offset|t0|t1|span|range)(_|$)"
)
_MEDIA_FILE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, MEDIA_SUFFIXES))})\b", re.IGNORECASE)


def list_items(
    source: Path, text_only: bool, masks: Masks = "files", trigger: str | None = None
) -> list[Item]:
    """Return the clips of a folder or a listing, or the prompts of a file that names no clips."""
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if source.is_dir():
        items = _in_folder(source)
    elif is_media(source):
        items = [with_caption_file(source, source.name)]
    else:
        items = _in_file(source, text_only)
    items = with_trigger(with_masks(items, masks), trigger)
    if not text_only:
        return items
    uncaptioned = [
        Item("", name=item.name, problem=item.problem or "it has no caption", written=item.written)
        for item in items
        if not item.caption
    ]
    prompts = [Item(item.caption, written=item.written) for item in items if item.caption]
    return prompts + uncaptioned


def _in_folder(folder: Path) -> list[Item]:
    files = list(visible_files(folder))
    if listing := first_file(folder, LISTINGS):
        return _with_unlisted(listing, files, folder)
    items = items_among(files, folder)
    if any(item.caption for item in items if is_media(item.video)):
        return _with_inner_listings(items, files, folder)
    if listing := first_file(folder, FALLBACK_LISTINGS):
        return _with_unlisted(listing, files, folder)
    if not items:
        raise UsageError(f"{folder} holds no videos, and none of {', '.join(LISTINGS)}")
    return _with_inner_listings(items, files, folder)


def _with_unlisted(listing: Path, files: list[Path], folder: Path) -> list[Item]:
    items, problem = _in_file(listing, text_only=False), f"it is not listed: {listing} omits it"
    left = unlisted(files, items)
    return items + [Item("", path, path.relative_to(folder).as_posix(), problem) for path in left]


def _with_inner_listings(items: list[Item], files: list[Path], folder: Path) -> list[Item]:
    """A subfolder whose clips have no captions beside them may have a listing, as on the Hub."""
    for inner in sorted({path.parent for path in files if path.name in LISTINGS}):
        within = [item for item in items if item.video and item.video.is_relative_to(inner)]
        if within and not any(item.caption for item in within):
            prefix, replaced = inner.relative_to(folder).as_posix(), set(within)
            items = [item for item in items if item not in replaced]
            items += [replace(item, name=f"{prefix}/{item.name}") for item in _in_folder(inner)]
    return items


def _in_file(path: Path, text_only: bool) -> list[Item]:
    suffix, folders = path.suffix.lower(), (path.parent / "videos", path.parent)
    if suffix in CONFIG_SUFFIXES:
        raise UsageError(
            f"{path} is a configuration, not a listing; give the folder of clips that it names"
        )
    if path.name == "merge.txt":
        return _in_merge_file(path)
    if not is_table(path):
        return _in_lines(path, folders, text_only)
    if suffix == ".json" and (rows := _rows_of_a_map(path)):
        return _items(rows, path, folders)
    if _names_clips(path, text_only):
        return _in_table(path, *folders)
    return [Item(prompt) for prompt in PromptFile(path).prompts]


def _in_lines(path: Path, folders: tuple[Path, ...], text_only: bool) -> list[Item]:
    """Read each line as a prompt or, if most name media files, as the name of a clip."""
    lines = read_prompts(path)
    if 2 * sum(bool(_MEDIA_FILE_NAME.search(line)) for line in lines) <= len(lines):
        return [Item(line) for line in lines]
    names = [line.strip('"') for line in lines]  # Windows copies a path in quotes
    if not all(map(is_media, names)):
        if text_only:
            return [Item(line) for line in lines]
        stray = next(name for name in names if not is_media(name))
        raise UsageError(
            f"{path} names clips, but '{stray:.60}' is not just the name of one. Save it as a CSV "
            "with the columns path and caption, or give --text-only if its lines are prompts"
        )
    beside = first_file(path.parent, PROMPT_LISTS)
    if beside is None or beside == path:
        return [with_caption_file(locate(name, *folders), name) for name in names]
    captions = PromptFile(beside, verbatim=True).prompts  # their count shows a stray line
    if len(captions) != len(names):
        raise UsageError(f"{path} names {len(names)} clips, but {beside} has {len(captions)} lines")
    pairs = zip(captions, names, strict=True)
    return [Item(caption, locate(name, *folders), name) for caption, name in pairs]


def _rows_of_a_map(path: Path) -> list[Row]:
    """Read a map from file names, with or without suffix, to captions or objects with one."""
    entries = read_json_object(path)
    names = {key: key for key in entries if is_media(key)}
    if not names and entries and all(isinstance(entry, str | dict) for entry in entries.values()):
        # Clips come last, and so take the place of their thumbnails.
        for clip in sorted(filter(is_media, visible_files(path.parent)), key=is_picture)[::-1]:
            name = clip.relative_to(path.parent)
            names |= dict.fromkeys((clip.stem, name.with_suffix("").as_posix()), name.as_posix())
    if not names.keys() & entries.keys():
        return []
    rows = []
    for key, entry in sorted(entries.items()):
        cells = entry if isinstance(entry, dict) else {"caption": entry}
        row = {name.lower(): cells[name] for name in cells if name.lower() not in PATH_COLUMNS}
        rows.append((f"'{key}'", row | {"path": names.get(key, key)}))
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
    """Return the columns that name the row's file. A clip takes precedence over an image."""
    for kind in FILE_COLUMNS:
        if filled := tuple(column for column in kind if row.get(column)):
            return filled
    return ()


def _in_merge_file(path: Path) -> list[Item]:
    """Read lines of VIDEO_FOLDER,LISTING, relative to this file or to the working folder."""
    items = []
    for line in read_text(path).split("\n"):
        if not line.strip():
            continue
        parts = [Path(part.strip()).expanduser() for part in line.split(",")]
        if len(parts) != 2:
            raise UsageError(f"{path}: expected VIDEO_FOLDER,LISTING, not '{line}'")
        folder, listing = (first_existing([path.parent / part, part]) for part in parts)
        items += _in_table(listing, folder)
    return items


def _in_table(listing: Path, *folders: Path) -> list[Item]:
    return _items(read_rows(listing, CAPTION_COLUMNS), listing, folders)


def _items(rows: Iterable[Row], listing: Path, folders: tuple[Path, ...]) -> list[Item]:
    items: list[Item] = []
    range_cells: defaultdict[str, dict[str, Any]] = defaultdict(dict)  # possible ranges, by file
    for place, row in rows:
        where = f"{listing}, {place}"
        items += _items_of_row(row, where, folders)
        if items[-1].part.is_cut:
            continue
        for column in filter(_RANGE_COLUMN.search, row):
            cell = row[column]
            if not is_media(cell) and range_cells[items[-1].name].setdefault(column, cell) != cell:
                raise UsageError(
                    f"{where} names {items[-1].name} again, with another '{column}'. A range goes "
                    "under start and end in seconds, or start_frame and end_frame; rename it"
                )
    return items


def _items_of_row(row: dict[str, Any], where: str, folders: tuple[Path, ...]) -> list[Item]:
    """Return an item for each of the row's time ranges."""
    columns = _path_columns(row)
    if not columns:
        raise UsageError(f"{where} names no file, under {' or '.join(PATH_COLUMNS)}")
    name, cell = pick(row, columns, where), pick(row, CAPTION_COLUMNS, where)
    captions = as_texts(cell)
    if captions is None and isinstance(cell, str | None):
        captions = [cell or ""]
    if not (isinstance(name, str) and name.strip()) or captions is None:
        raise UsageError(f"{where}: the path and the caption must be text")
    path, parts = locate(name, *folders), parts_in(row, where)
    # The Hub's layout has the listing at the top, and the clips in a folder for their split.
    path = first_existing([path, locate(name, folders[-1] / "train"), path])
    if len(parts) == 1 and len(captions) > 1:  # they describe the same scene
        captions = [captions[Random(name).integer(len(captions))]]
    if len(captions) <= 1:
        captions = (captions or [""]) * len(parts)
    if len(captions) != len(parts):
        raise UsageError(f"{where} has {len(parts)} time ranges, but {len(captions)} captions")
    if is_folder(path):
        parts = [part._replace(rate=rate_in(row, where)) for part in parts]
    pairs = zip(captions, parts, strict=True)
    items = [captioned(caption, path, name.strip(), part) for caption, part in pairs]
    masks = (cell for cell in map(row.get, MASK_COLUMNS) if isinstance(cell, str) and cell.strip())
    if mask := next(masks, None):
        return [replace(item, mask=locate(mask, *folders)) for item in items]
    return items
