"""Follows a step from region to region, and notes each one's peaks, FLOPs and copies."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fvtrain import Run
from fvtrain_plugins.planning.meter import Meter


class Place(NamedTuple):
    """The stretch of a step that ends with a region, and starts where the one before ended."""

    path: tuple[str, ...]
    repeat: int


class Regions:
    """`metered` goes around each of the step's regions.

    With `as_second`, each micro-batch counts as two. The second is like the first, but starts with
    all that the first has left, which is mostly gradients.
    """

    def __init__(self, run: Run, meter: Meter, as_second: bool) -> None:
        self._run, self._meter, self._as_second = run, meter, as_second
        self._repeats: Counter[tuple[str, ...]] = Counter()
        self._start = meter.mark()
        self._ends: dict[Place, int] = {}
        self.pinned_peaks: dict[Place, int] = {}  # above the pinned bytes at the step's start
        self._pinned_at_start = meter.pinned_peak = meter.pinned
        # The FLOPs and copied bytes of each region, without those of the regions in it.
        self.work: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self._counted = self._totals()

    @contextmanager
    def metered(self) -> Iterator[None]:
        meter, path = self._meter, tuple(self._run.regions)
        start = meter.mark()
        self._count_for(path[:-1])
        yield
        self._count_for(path)
        if self._as_second and path[1:] == ("micro_batch",):
            meter.repeat_since(start)
        self._repeats[path] += 1
        place = Place(path, self._repeats[path])
        self._ends[place] = meter.mark()
        self.pinned_peaks[place] = meter.pinned_peak - self._pinned_at_start
        meter.pinned_peak = meter.pinned

    def _totals(self) -> dict[str, int]:
        copied = {kind: self._meter.copied[kind] for kind in ("overlapped", "blocking")}
        return copied | {"flops": self._meter.flops}

    def _count_for(self, path: tuple[str, ...]) -> None:
        times = 2 if self._as_second and path[1:2] == ("micro_batch",) else 1
        before, self._counted = self._counted, self._totals()
        for kind, total in self._counted.items():
            self.work[path][kind] += (total - before[kind]) * times

    def peaks(self) -> dict[Place, int]:
        starts = [self._start, *self._ends.values()]
        stretches = zip(starts, self._ends.items(), strict=False)
        return {place: max(self._meter.levels[start:end]) for start, (place, end) in stretches}
