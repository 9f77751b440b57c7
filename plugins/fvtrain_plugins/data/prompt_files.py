"""Reads prompts and caption tables as editors, spreadsheets and scripts save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import rapidjson

from fvtrain import UsageError, read_text_file

MAX_PROMPT_CHARACTERS = 100_000
MAX_TEXT_BYTES = 10**9
PROMPT_COLUMNS = ("prompt", "caption")
IMAGE_COLUMNS = ("image", "image_path", "image_file", "first_frame", "first_image", "input_image")
LAST_IMAGE_COLUMNS = ("last_image", "last_image_path", "last_frame", "end_image")
TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
HEADER_ROWS = 20  # how far down a header may lie
_LIST_NAMES = ("data", "prompts", "captions")  # preferred, where a JSON object has several lists

# A row's place in its file, in words, and its values by column. `File Name` is `file_name`.
Row = tuple[str, dict[str, Any]]


class PromptRow(NamedTuple):
    place: str
    prompt: str
    images: tuple[tuple[str, Any], ...]  # the cells that name one, with their columns


class PromptFile:
    """The rows that have a prompt or an image."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[PromptRow] = []
        for place, row in read_rows(path, PROMPT_COLUMNS):
            prompt = _prompt_in(row, f"{path}, {place}")
            columns = (name for name in row if name in IMAGE_COLUMNS + LAST_IMAGE_COLUMNS)
            images = tuple((name, row[name]) for name in columns if str(row[name] or "").strip())
            if prompt or images:
                self.rows.append(PromptRow(place, prompt, images))
        self.prompts = [row.prompt for row in self.rows if row.prompt]
        if not self.prompts:
            raise UsageError(f"{path} holds no prompts")


def read_prompts(path: Path) -> list[str]:
    """The prompts in order, repeats included, without blank ones."""
    return PromptFile(path).prompts


def _prompt_in(row: dict[str, Any], where: str) -> str:
    prompt = pick(row, PROMPT_COLUMNS, where)
    if not isinstance(prompt, str | None):
        raise UsageError(f"{where}: the prompt must be text, not {prompt!r:.60}")
    prompt = tidy(prompt or "")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"{where}: a prompt may have {MAX_PROMPT_CHARACTERS:,} characters")
    return prompt


def tidy(prompt: str) -> str:
    return prompt.replace("\xa0", " ").strip()


def pick(row: dict[str, Any], columns: tuple[str, ...], where: str) -> Any:
    """The value in whichever of `columns` the row has."""
    found = [column for column in columns if column in row]
    if not found:
        raise UsageError(f"{where}: no {' or '.join(columns)} among {', '.join(row) or 'nothing'}")
    if any(row[column] != row[found[0]] for column in found):
        raise UsageError(f"{where}: {' and '.join(found)} differ; remove or rename one")
    return row[found[0]]


def read_rows(path: Path, columns: tuple[str, ...]) -> Iterator[Row]:
    """The rows of a table that has one of `columns`. Bare strings become the first of them."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _named(_parquet_rows(path), columns, path)
        elif suffix in (".csv", ".tsv"):
            yield from _delimited_rows(read_text(path), columns, path)
        elif suffix in (".json", ".jsonl", ".ndjson"):
            yield from _named(_json_rows(read_text(path), path), columns, path)
        else:
            for number, line in _lines(read_text(path)):
                yield f"line {number}", {columns[0]: line}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """The one object that a JSON file holds. Empty if it holds anything else."""
    text = read_text(path)
    document = None if _is_json_lines(text, path) else _parse_json(text, path)
    return document if isinstance(document, dict) else {}


def read_text(path: Path) -> str:
    """A file's text in UTF-8, -16 or -32, with every kind of line end as a line feed."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path}: a text file may hold at most {MAX_TEXT_BYTES:,} bytes")
    text = read_text_file(path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"{path}, line {line} holds a NUL: is the file binary, or UTF-16 with no byte order "
            "mark? Save it as UTF-8"
        )
    return text.removesuffix("\x1a")  # DOS's end-of-file mark


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which would also end a prompt at a form feed or U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def _named(items: Iterable[tuple[str, Any]], columns: tuple[str, ...], path: Path) -> Iterator[Row]:
    for place, item in items:
        if isinstance(item, str):
            yield place, {columns[0]: item}
        elif isinstance(item, dict):
            yield place, {_column(name): value for name, value in item.items()}
        else:
            raise UsageError(f"{path}, {place}: expected text or an object, not {item!r:.60}")


def _json_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if _is_json_lines(text, path):
        for number, line in _lines(text):
            yield f"line {number}", _parse_json(line, path, first_line=number)
    else:
        for number, item in enumerate(_list_in(_parse_json(text, path), path), 1):
            yield f"item {number}", item


def _is_json_lines(text: str, path: Path) -> bool:
    """Either suffix is found on either form, so the text has the first say."""
    if re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        return True
    if re.match(r"\s*\[", text):
        return False
    return path.suffix.lower() != ".json"


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    # Only `json` takes half a surrogate pair, as in a caption that was cut within an emoji.
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return rapidjson.loads(text, parse_mode=rapidjson.PM_TRAILING_COMMAS)
    except (ValueError, RecursionError) as error:
        line, problem = first_line, str(error)
        if located := re.fullmatch(r"Parse error at offset (\d+): (.*)", problem):
            line += text.encode().count(b"\n", 0, int(located[1]))
            problem = located[2]
        raise UsageError(f"{path}, line {line}: invalid JSON: {problem}") from None


def _list_in(document: Any, path: Path) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise UsageError(f"{path}: expected a list of rows")
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    names = [name for name in lists if name.lower() in _LIST_NAMES] or list(lists)
    if len(names) != 1:
        raise UsageError(f"{path}: expected a list of rows, or an object with one such list")
    return lists[names[0]]


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        light = [field.name for field in file.schema_arrow if not field.name.endswith("_bytes")]
        rows = (row for batch in file.iter_batches(columns=light) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowInvalid as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from None


def _delimited_rows(text: str, columns: tuple[str, ...], path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_PROMPT_CHARACTERS))
    delimiter, header_line, header = _find_header(text, columns, path)
    body = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(body, delimiter=delimiter, strict=True)
    last = header_line  # the line on which the previous row ended
    try:
        for cells in reader:
            place = f"line {last + 1}"
            last = header_line + reader.line_num
            if not any(map(str.strip, cells)) or _names(cells) == header or cells == ["```"]:
                continue
            if any(map(str.strip, cells[len(header) :])):
                raise UsageError(
                    f"{path}, {place}: more cells than the header has; "
                    f"put text that contains {delimiter!r} in double quotes"
                )
            yield place, dict(zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise UsageError(f"{path}, line {last + 1}: {error}; check the double quotes") from None


def _names(cells: list[str]) -> list[str]:
    return [_column(cell) for cell in cells]


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip('\ufeff \t\xa0"').strip().lower())


def _find_header(text: str, columns: tuple[str, ...], path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line number and its names."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    headers = []
    for number, line in enumerate(text.split("\n", HEADER_ROWS)[:HEADER_ROWS], 1):
        if line.startswith("sep=") and len(line) == 5:
            delimiters = line[4]
        for delimiter in delimiters:
            cells = next(csv.reader([line[:MAX_PROMPT_CHARACTERS]], delimiter=delimiter), [])
            names = _names(cells)
            if found := [name for name in names if name in columns]:
                if len(set(found)) < len(found):
                    raise UsageError(f"{path}, line {number}: two columns are named '{found[0]}'")
                headers.append((delimiter, number, names))
        if headers:  # the right delimiter is the one that gives the most columns
            return max(headers, key=lambda header: len(header[2]))
    raise UsageError(
        f"{path}: no column named {' or '.join(columns)} in the first {HEADER_ROWS} lines"
    )
