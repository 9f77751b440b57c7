"""Follows a step from region to region, and notes each one's peak and FLOPs."""

from collections import Counter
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
        self.flops: Counter[str] = Counter()  # by outermost region
        self._repeats: Counter[tuple[str, ...]] = Counter()
        self._start = meter.mark()
        self._ends: dict[Place, int] = {}

    @contextmanager
    def metered(self) -> Iterator[None]:
        meter, path = self._meter, tuple(self._run.regions)
        start, flops = meter.mark(), meter.flops
        yield
        if self._as_second and path[1:] == ("micro_batch",):
            meter.repeat_since(start)
            meter.flops += meter.flops - flops
        if len(path) == 1:
            self.flops[path[0]] += meter.flops - flops
        self._repeats[path] += 1
        self._ends[Place(path, self._repeats[path])] = meter.mark()

    def peaks(self) -> dict[Place, int]:
        starts = [self._start, *self._ends.values()]
        stretches = zip(starts, self._ends.items(), strict=False)
        return {place: max(self._meter.levels[start:end]) for start, (place, end) in stretches}
