"""The time range and the crop of a clip that a listing's row captions."""

import math
import re
from typing import Any, NamedTuple

from fvtrain import UsageError
from fvtrain_plugins.data.media_files import is_media
from fvtrain_plugins.data.tables import as_list

# Columns are compared without their underscores, so `startTime` is `start_time`.
_EDGE = re.compile(
    r"(?:clip|segment|scene)?(?P<before>time|timestamp|frame)?(?P<edge>start|begin|end|stop)"
    r"(?P<after>|time|timestamp|s|secs?|seconds?|(?:time)?ms|frame(?:idx|index)?)"
)
PAIRS_IN_SECONDS = ("timestamp", "timestamps", "time_range", "segment")
PAIRS_IN_FRAMES = ("cut", "frame_range")  # `cut` is Open-Sora-Plan's
_CLOCK = re.compile(r"(?:\d+:){0,2}(?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d+)?")


class Part(NamedTuple):
    start: float = 0
    end: float | None = None  # the first moment or frame that is left out
    in_frames: bool = False  # or else in seconds
    box: tuple[int, ...] = ()  # left, right, top and bottom, in the upright picture's pixels
    rate: float | None = None  # of a folder of frames, which states none itself

    @property
    def is_cut(self) -> bool:
        return bool(self.start) or self.end is not None


WHOLE = Part()


def parts_in(row: dict[str, Any], where: str) -> list[Part]:
    """Return one part, or several if the row has a list of time ranges."""
    box = _box(row, where)
    parts = [part._replace(box=box) for part in _ranges(row, where) or [WHOLE]]
    for part in parts:
        if part.end is not None and part.end <= part.start:
            raise UsageError(f"{where}: the range ends at {part.end:g}, and not after its start")
    return parts


def rate_in(row: dict[str, Any], where: str) -> float | None:
    return None if _is_blank(row.get("fps")) else _number(row["fps"], "fps", False, where) or None


def _ranges(row: dict[str, Any], where: str) -> list[Part]:
    # Rows may give a range both ways. Seconds come first, as a clip can be sought by them.
    for in_frames, pairs in ((False, PAIRS_IN_SECONDS), (True, PAIRS_IN_FRAMES)):
        if part := _between_edges(row, in_frames, where):
            return [part]
        for column in pairs:
            if cells := as_list(row.get(column)):
                ranges = cells if isinstance(cells[0], list | tuple) else [cells]
                return [_of_pair(pair, column, in_frames, where) for pair in ranges]
    return []


def _between_edges(row: dict[str, Any], in_frames: bool, where: str) -> Part | None:
    edges: dict[str, float] = {}
    for column, cell in row.items():
        match = _EDGE.fullmatch(column.replace("_", ""))
        if not match or ("frame" in column) != in_frames or _is_blank(cell) or is_media(cell):
            continue
        time = _number(cell, column, in_frames, where) / (1000 if column.endswith("ms") else 1)
        edge = "start" if match["edge"] in ("start", "begin") else "end"
        if edges.setdefault(edge, time) != time:
            raise UsageError(f"{where}: {column} and another column differ; remove or rename one")
    if edges.keys() == {"start"} and not in_frames and not _is_blank(row.get("duration")):
        edges["end"] = edges["start"] + _number(row["duration"], "duration", False, where)
    return Part(edges.get("start", 0), edges.get("end"), in_frames) if edges else None


def _of_pair(pair: Any, column: str, in_frames: bool, where: str) -> Part:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise UsageError(f"{where}: {column} must be [start, end]; rename it if it is no range")
    start, end = (_number(cell, column, in_frames, where) for cell in pair)
    return Part(start, end, in_frames)


def _is_blank(cell: Any) -> bool:
    return cell is None or str(cell).strip().lower() in ("", "nan")


def _number(cell: Any, column: str, in_frames: bool, where: str) -> float:
    text, number = str(cell).strip(), math.nan
    if isinstance(cell, float):
        number = cell
    elif _CLOCK.fullmatch(text) and not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):  # 1.2 or 1200?
        places = reversed(text.replace(",", ".").split(":"))
        number = sum(float(place) * 60**power for power, place in enumerate(places))
    if not 0 <= number < math.inf or (in_frames and (number % 1 or ":" in text)):
        wanted = "a frame's number" if in_frames else "a time, such as 61.5 or 1:01.5"
        raise UsageError(
            f"{where}: {column} must be {wanted}, not '{text:.40}'; rename it if it is no range"
        )
    return number


def _box(row: dict[str, Any], where: str) -> tuple[int, ...]:
    """Read Open-Sora-Plan's `crop`, which leaves out subtitles and watermarks."""
    box = as_list(row.get("crop"))
    if not box:
        return ()
    is_four = len(box) == 4 and all(isinstance(edge, int | float) and edge % 1 == 0 for edge in box)
    if not (is_four and 0 <= box[0] < box[1] and 0 <= box[2] < box[3]):
        raise UsageError(
            f"{where}: crop must be [left, right, top, bottom] in pixels, not {box!r:.60}; "
            "rename it if it is something else"
        )
    return tuple(map(int, box))
