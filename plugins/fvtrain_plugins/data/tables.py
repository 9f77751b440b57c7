"""Reads tables and lines of text as editors, spreadsheets and scripts save them."""

import ast
import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import rapidjson
import tomli

from fvtrain import UsageError
from fvtrain.system.text_files import read_text_file

MAX_PROMPT_CHARACTERS = 100_000
MAX_TEXT_BYTES = 10**9
DOCUMENT_SUFFIXES = (".yaml", ".yml", ".toml")
TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", *DOCUMENT_SUFFIXES)
HEADER_ROWS = 20  # how far down a header may lie
_LIST_NAMES = ("data", "prompts", "captions")  # preferred, where a JSON object has several lists
# Characters that would end up in a prompt unseen.
_STRAY_CHARACTERS = {
    "\0": "a NUL: is the file binary, or UTF-16 with no byte order mark? Save it as UTF-8",
    "\x1a": "DOS's end-of-file mark, Ctrl-Z; remove it",
    "\n\ufeff": "a byte order mark, as where two files were joined; remove it",
}

# A row's place in its file, in words, and its values by column. `File Name` is `file_name`.
Row = tuple[str, dict[str, Any]]


def as_list(cell: Any) -> list[Any] | None:
    """Return a cell's list, which a CSV file has as Python or JSON text, or else None."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    return cell if isinstance(cell, list) else None


def pick(row: dict[str, Any], columns: tuple[str, ...], where: str) -> Any:
    """Return the value in whichever of `columns` the row has."""
    present = [column for column in columns if column in row]
    if not present:
        raise UsageError(f"{where}: no {' or '.join(columns)} among {', '.join(row) or 'nothing'}")
    if any(row[column] != row[present[0]] for column in present):
        raise UsageError(f"{where}: {' and '.join(present)} differ; remove or rename one")
    return row[present[0]]


def read_rows(path: Path, columns: tuple[str, ...], verbatim: bool = False) -> Iterator[Row]:
    """Yield the rows of a table that has one of `columns`. Bare strings become the first.

    With `verbatim`, YAML and TOML are lines of text, and a space before a quote is in its cell.
    """
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _named(_parquet_rows(path), columns, path)
        elif suffix in (".csv", ".tsv"):
            yield from _delimited_rows(read_text(path), columns, path, verbatim)
        elif suffix in DOCUMENT_SUFFIXES and not verbatim:
            yield from _named(_document_rows(read_text(path), path), columns, path)
        elif suffix == ".json":
            items = _list_in(_parse_json(read_text(path), path), path)
            yield from _named(_numbered(items), columns, path)
        elif suffix in (".jsonl", ".ndjson"):
            yield from _named(_json_lines(read_text(path), path), columns, path)
        else:
            for number, line in _lines(read_text(path)):
                yield f"line {number}", {columns[0]: line}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the object that a JSON file holds. Empty if it holds anything else."""
    document = read_json(path)
    return document if isinstance(document, dict) else {}


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path)


def read_text(path: Path) -> str:
    """Return a file's text, and refuse one that is huge or holds stray control characters."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise UsageError(f"{path}: a text file may hold at most {MAX_TEXT_BYTES:,} bytes")
    text = read_text_file(path)
    for characters, problem in _STRAY_CHARACTERS.items():
        if (start := text.find(characters)) >= 0:
            line = text.count("\n", 0, start + len(characters)) + 1
            raise UsageError(f"{path}, line {line} holds {problem}")
    return text


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which would also end a prompt at a form feed or U+2028.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            yield number, line


def _named(items: Iterable[tuple[str, Any]], columns: tuple[str, ...], path: Path) -> Iterator[Row]:
    for place, item in items:
        if isinstance(item, str):
            yield place, {columns[0]: item}
        elif isinstance(item, dict):
            yield place, {column_name(str(name)): value for name, value in item.items()}
        else:
            raise UsageError(f"{path}, {place}: expected text or an object, not {item!r:.60}")


def _numbered(items: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"item {number}", item) for number, item in enumerate(items, 1))


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in _lines(text):
        yield f"line {number}", _parse_json(line, path, first_line=number)


def _document_rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Read YAML or TOML. The list needs a known name, as a configuration has lists too."""
    import yaml

    try:
        is_toml = path.suffix.lower() == ".toml"
        document = tomli.loads(text) if is_toml else yaml.load(text, yaml.CSafeLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path} cannot be parsed: {' '.join(str(error).split())}") from None
    if isinstance(document, dict):
        named = [rows for name, rows in document.items() if str(name).lower() in _LIST_NAMES]
        document = named[0] if len(named) == 1 else None
    if not isinstance(document, list):
        raise UsageError(
            f"{path} is a configuration or other text, with no list named prompts. Give the "
            "prompts or the folder of clips that it names, or end its name in .txt if each line "
            "is a prompt"
        )
    return _numbered(document)


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return rapidjson.loads(text, parse_mode=rapidjson.PM_TRAILING_COMMAS)
    except (ValueError, RecursionError) as error:
        line, problem = first_line, str(error)
        if located := re.fullmatch(r"Parse error at offset (\d+): (.*)", problem):
            line += text.encode().count(b"\n", 0, int(located[1]))
            problem = located[2]
        raise UsageError(
            f"{path}, line {line}: invalid JSON: {problem} (A .json file holds one list, and a "
            ".jsonl file one row on each line.)"
        ) from None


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
        file = pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
        light = [field.name for field in file.schema_arrow if not field.name.endswith("_bytes")]
        rows = (row for batch in file.iter_batches(columns=light) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowInvalid as error:
        raise UsageError(f"{path} is not a readable Parquet file: {error}") from None


def _delimited_rows(
    text: str, columns: tuple[str, ...], path: Path, verbatim: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_PROMPT_CHARACTERS))
    delimiter, header_line, header = _find_header(text, columns, path)
    body = "".join(text.split("\n", header_line)[header_line:])
    if not verbatim:
        body = _without_spaces_around_quotes(body, delimiter)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True)
    last = header_line  # the line on which the previous row ended
    try:
        for cells in reader:
            place = f"line {last + 1}"
            last = header_line + reader.line_num
            if not any(map(str.strip, cells)):
                continue
            if list(map(column_name, cells)) == header or cells == ["```"]:
                raise UsageError(f"{path}, {place} is a second header or a code fence; remove it")
            if any(map(str.strip, cells[len(header) :])):
                raise UsageError(
                    f"{path}, {place}: more cells than the header has; "
                    f"put text that contains {delimiter!r} in double quotes"
                )
            yield place, dict(zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise UsageError(f"{path}, line {last + 1}: {error}; check the double quotes") from None


def _without_spaces_around_quotes(text: str, delimiter: str) -> str:
    """`csv` refuses a space after a quoted cell, and keeps the quotes of a cell after a space."""
    edge = f"[^{re.escape(delimiter)}\n]"
    return re.sub(f'(?<!{edge}) *+("(?:[^"]++|"")*+") *+(?!{edge})', r"\1", text)


def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' \t\xa0"').strip().lower())


def _find_header(text: str, columns: tuple[str, ...], path: Path) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line number and its names."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    headers = []
    for number, line in enumerate(text.split("\n", HEADER_ROWS)[:HEADER_ROWS], 1):
        if line.startswith("sep=") and len(line) == 5:
            delimiters = line[4]
        for delimiter in delimiters:
            cells = next(csv.reader([line[:MAX_PROMPT_CHARACTERS]], delimiter=delimiter), [])
            names = list(map(column_name, cells))
            if known := [name for name in names if name in columns]:
                if len(set(known)) < len(known):
                    raise UsageError(f"{path}, line {number}: two columns are named '{known[0]}'")
                headers.append((delimiter, number, names))
        if headers:  # the right delimiter is the one that gives the most columns
            return max(headers, key=lambda header: len(header[2]))
    raise UsageError(
        f"{path}: no column named {' or '.join(columns)} in the first {HEADER_ROWS} lines"
    )
