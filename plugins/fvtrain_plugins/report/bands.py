"""Joins the curves of a setting's seeds into their mean and their range."""

from collections.abc import Sequence

import numpy as np

from fvtrain_plugins.report.chart import Band, Points


def joined(curves: Sequence[Points]) -> tuple[Points, Band]:
    """Return the mean, and the band round it.

    They span only the steps that every curve reaches, or the mean would jump where a run ends.
    Beyond those, each run goes on alone.
    """
    first, last = max(curve[0][0] for curve in curves), min(curve[-1][0] for curve in curves)
    if first > last:
        return [], Band([], [], list(curves))
    # Runs may be logged, or thinned, at different steps. The sparsest sets them for all.
    shared = min(([step for step, _ in curve if first < step < last] for curve in curves), key=len)
    steps = sorted({first, *shared, last})
    values = np.array([np.interp(steps, xy[:, 0], xy[:, 1]) for xy in map(np.array, curves)])
    alone: list[Points] = []
    for curve, row in zip(curves, values.tolist(), strict=True):
        if earlier := [point for point in curve if point[0] < first]:
            alone.append([*earlier, (first, row[0])])
        if later := [point for point in curve if point[0] > last]:
            alone.append([(last, row[-1]), *later])
    mean, low, high = (
        list(zip(steps, line.tolist(), strict=True))
        for line in (values.mean(0), values.min(0), values.max(0))
    )
    return mean, Band(low, high, alone)
