"""The one place where a user's file becomes text."""

import io
import json
import re
from pathlib import Path

from fvtrain.errors import UsageError


def read_text_file(path: Path) -> str:
    """A file's text in UTF-8, -16 or -32, with every kind of line end as a line feed."""
    raw = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        readable = error.object[: error.start].decode(error.encoding)
        line = readable.count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None


def with_plain_spaces(text: str) -> str:
    """Replace no-break spaces, as pasted from a web page, up to each line's first quote."""
    return re.sub("(?m)^[^\"'\n]+", lambda layout: layout[0].replace("\xa0", " "), text)
