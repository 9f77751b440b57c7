"""Adds up the time in each nested region, and lays it out as a table."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

RegionPath = tuple[str, ...]


class RegionTimes:
    """On a GPU it records events on the stream, so that timing does not make the host wait."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.spans: dict[RegionPath, list[tuple[Any, Any]]] = {}

    @contextmanager
    def timing(self, path: RegionPath) -> Iterator[None]:
        spans, start = self.spans.setdefault(path, []), self._mark()
        try:
            yield
        finally:
            spans.append((start, self._mark()))

    def rows(self) -> list[dict[str, Any]]:
        """Return each region's path, calls and seconds. A region follows its parent."""
        if self.on_gpu:
            torch.cuda.synchronize()
        first_entered = {path: number for number, path in enumerate(self.spans)}

        def sort_key(path: RegionPath) -> list[int]:
            return [
                first_entered[path[:n]]
                for n in range(1, len(path) + 1)
                if path[:n] in first_entered
            ]

        return [
            {
                "path": list(path),
                "depth": len(sort_key(path)) - 1,
                "calls": len(self.spans[path]),
                "seconds": sum(self._seconds(*span) for span in self.spans[path]),
            }
            for path in sorted(self.spans, key=sort_key)
        ]

    def _mark(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self.on_gpu else end - start)


def region_table(rows: list[dict[str, Any]]) -> str:
    total = sum(row["seconds"] for row in rows if not row["depth"]) or 1
    labels = ["  " * row["depth"] + row["path"][-1] for row in rows]
    width = max(map(len, ["region", *labels]))
    lines = [f"{'region':<{width}}{'calls':>8}{'ms':>12}{'share':>8}"]
    for label, row in zip(labels, rows, strict=True):
        figures = f"{row['calls']:>8}{row['seconds'] * 1000:>12.1f}{row['seconds'] / total:>8.1%}"
        lines.append(f"{label:<{width}}{figures}")
    return "\n".join(lines)
