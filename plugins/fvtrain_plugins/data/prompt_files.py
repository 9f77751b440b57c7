"""Reads a file's prompts, with the cells that name their images."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fvtrain import UsageError
from fvtrain_plugins.data.dataset_folder import refuse_unfinished
from fvtrain_plugins.data.media_files import is_media, is_picture
from fvtrain_plugins.data.parts import WHOLE, Part, parts_in
from fvtrain_plugins.data.tables import (
    MAX_PROMPT_CHARACTERS,
    TABLE_SUFFIXES,
    as_list,
    pick,
    read_rows,
)

PROMPT_COLUMNS = ("prompt", "caption")
OTHER_PROMPT_COLUMNS = ("prompt_en", "prompts", "captions")  # the first is VBench's
HEADER_COLUMNS = (*PROMPT_COLUMNS, "prompt_en")
IMAGE_COLUMNS = ("image", "image_path", "image_file", "first_frame", "first_image", "input_image")
OTHER_IMAGE_COLUMNS = ("image_name", "img", "img_path", "start_image")
LAST_IMAGE_COLUMNS = ("last_image", "last_image_path", "last_frame", "end_image")
PATH_COLUMNS = ("path", "file_name", "video", "video_path", "file")
OTHER_PATH_COLUMNS = ("filename", "file_path", "filepath", "media_path", "video_file", "video_name")
# The columns that may name a row's file, by precedence.
FILE_COLUMNS = (PATH_COLUMNS, OTHER_PATH_COLUMNS, IMAGE_COLUMNS, OTHER_IMAGE_COLUMNS)
FIRST_IMAGE_COLUMNS = (*IMAGE_COLUMNS, *OTHER_IMAGE_COLUMNS, *PATH_COLUMNS, *OTHER_PATH_COLUMNS)
OTHER_FORMAT_SUFFIXES = (
    *(".rtf", ".html", ".htm", ".xml", ".srt", ".vtt", ".tex"),
    *(".ini", ".cfg", ".py", ".sh", ".ipynb"),
)
# What a text file's first line is, if it is more than a prompt. Later lines may look like anything.
FIRST_LINES = {
    r"(?i)(\w+[,;|\t] ?)*(prompt|caption)s?([,;|\t] ?\w+)*:?$": "a header",
    r'[\[{]\s*$|[\[{]\s*"[^"]*"\s*[:,\]]|\[\s*\{\s*"|\{\\rtf|---$|```': "JSON or markup",
    r"#+\s": "a comment or a heading",
    r".*\s--[whfdi] \S": "a prompt with another program's options",
    r"(?i).*@@.*\.(png|jpe?g|webp)$": "a prompt with its image",
}


class PromptRow(NamedTuple):
    place: str
    prompt: str
    images: tuple[tuple[str, Any], ...]  # the cells that name one, with their columns
    files: tuple[tuple[str, Any], ...] = ()  # with no image: the cells that name a clip or a still
    part: Part | str = WHOLE  # of that clip, or what is wrong with it


class PromptFile:
    """The rows that have a prompt or an image.

    With `verbatim`, every line or cell is one prompt whatever it looks like, and only the usual
    columns name images.
    """

    def __init__(self, path: Path, verbatim: bool = False) -> None:
        self.path, self.verbatim = path, verbatim
        self.rows: list[PromptRow] = []
        if not verbatim and path.suffix.lower() in OTHER_FORMAT_SUFFIXES:
            raise UsageError(
                f"{path} is not a list of prompts; save them as plain text, one on each line"
            )
        if not verbatim and path.suffix.lower() == ".parquet":
            refuse_unfinished(path)
        has_columns = is_table(path)
        for place, row in read_rows(path, HEADER_COLUMNS, verbatim):
            where = f"{path}, {place}"
            if has_columns:
                self.rows += _rows_of(row, place, where, verbatim)
            elif prompt := _checked(row["prompt"], where):
                self.rows.append(PromptRow(place, prompt, ()))
        self.prompts = [row.prompt for row in self.rows if row.prompt]
        if not self.prompts:
            raise UsageError(f"{path} holds no prompts")
        if not (verbatim or has_columns):
            self._refuse_structure(self.rows[0])

    def _refuse_structure(self, first: PromptRow) -> None:
        for pattern, kind in FIRST_LINES.items():
            if re.match(pattern, first.prompt):
                raise UsageError(
                    f"{self.path}, {first.place} looks like {kind}: '{first.prompt:.60}'. Every "
                    "line of such a file is a prompt, so leave nothing else in it, or save it as "
                    "CSV, JSON or YAML under that suffix"
                )

    def column(self, name: str) -> list[tuple[str, Any]]:
        """Return each prompt's place and its cell in a further column, by reading the file anew."""
        if not is_table(self.path):
            return []
        rows = read_rows(self.path, HEADER_COLUMNS, self.verbatim)
        cells = {place: row.get(name) for place, row in rows}
        return [(row.place, cells[row.place]) for row in self.rows if row.prompt]

    def refuse_images(self, reason: str, alternative: str = "") -> None:
        if column := next((row.images[0][0] for row in self.rows if row.images), None):
            raise UsageError(
                f"{self.path} has images under '{column}', but {reason}. Remove that column"
                + (f", or {alternative}" if alternative else "")
            )


def read_prompts(path: Path) -> list[str]:
    """Return the prompts for videos from text alone: in order, with repeats, without blanks."""
    file = PromptFile(path)
    file.refuse_images("this command makes videos from text alone")
    return file.prompts


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def tidy(prompt: str) -> str:
    return prompt.replace("\xa0", " ").strip()


def as_texts(cell: Any) -> list[str] | None:
    """Return the captions in a cell that holds a list of them, or else None."""
    texts = as_list(cell)
    return texts if texts is not None and all(isinstance(text, str) for text in texts) else None


def _rows_of(row: dict[str, Any], place: str, where: str, verbatim: bool) -> Iterator[PromptRow]:
    prompts, images = _prompts_in(row, where, verbatim), _image_cells(row, verbatim)
    files = () if images or verbatim else _file_cells(row)
    parts = _parts(row, where, len(prompts)) if files else [WHOLE] * len(prompts)
    for prompt, part in zip(prompts, parts, strict=True):
        if prompt or images:
            yield PromptRow(place, prompt, images, files, part)


def _prompts_in(row: dict[str, Any], where: str, verbatim: bool) -> list[str]:
    is_other = row.keys().isdisjoint(PROMPT_COLUMNS) and row.keys() & OTHER_PROMPT_COLUMNS
    columns = OTHER_PROMPT_COLUMNS if is_other else PROMPT_COLUMNS
    cell = pick(row, columns, where)
    texts = None if verbatim else as_texts(cell)
    if texts is None and not isinstance(cell, str | None):
        raise UsageError(f"{where}: the prompt must be text, not {cell!r:.60}")
    # A list of captions describes several scenes, or one in several ways. Prompts may tell a story.
    if texts and len(texts) > 1 and not row.keys() & {"caption", "captions"}:
        raise UsageError(
            f"{where} has {len(texts)} prompts. For a video of each, give each its own row. For "
            "one video that goes through them, use `sample --prompt FIRST --switch SECONDS NEXT`"
        )
    return [_checked(text, where) for text in ([cell or ""] if texts is None else texts or [""])]


def _checked(text: str, where: str) -> str:
    if len(prompt := tidy(text)) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"{where}: a prompt may have {MAX_PROMPT_CHARACTERS:,} characters")
    return prompt


def _parts(row: dict[str, Any], where: str, count: int) -> Sequence[Part | str]:
    """Return a part for each prompt, or the error, which matters only if the clip is used."""
    try:
        parts = parts_in(row, where)
    except UsageError as error:
        return [str(error)] * count
    return parts if len(parts) == count else parts[:1] * count


def _image_cells(row: dict[str, Any], verbatim: bool) -> tuple[tuple[str, Any], ...]:
    names = [name for name in row if name in IMAGE_COLUMNS + LAST_IMAGE_COLUMNS]
    cells = tuple((name, row[name]) for name in names if str(row[name] or "").strip())
    if verbatim or any(name in IMAGE_COLUMNS for name, _ in cells):
        return cells
    others = ((name, row[name]) for name in OTHER_IMAGE_COLUMNS if is_picture(row.get(name)))
    return (*others, *cells)


def _file_cells(row: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Return the cells that name the row's file, or else a picture in any other column."""
    for kind in (PATH_COLUMNS, OTHER_PATH_COLUMNS):
        if cells := tuple((name, row[name]) for name in kind if is_media(row.get(name))):
            return cells
    others = (name for name in row if name not in PROMPT_COLUMNS + OTHER_PROMPT_COLUMNS)
    return tuple((name, row[name]) for name in others if is_picture(row[name]))
