"""The table of results by setting, which the page, the CSV file and the LaTeX file all show."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import mean, stdev
from typing import NamedTuple

from fvtrain_plugins.evaluation.score_rows import without_intervals
from fvtrain_plugins.report import training_cost
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.settings import Setting

SHORTFALLS = ("diverged", "failed", "unfinished", "unscored")


class Spread(NamedTuple):
    mean: float
    std: float | None  # the sample standard deviation over seeds, which one seed lacks


class Result(NamedTuple):
    """One setting's runs that were scored in one way, at one step, with one schedule."""

    number: int  # the setting's
    setting: Setting
    schedule: str
    step: int | None
    scored_with: str
    runs: list[RunRecord]  # those in the means
    scores: dict[str, Spread]
    costs: dict[str, Spread]  # of training up to `step`
    estimated: set[str]  # the costs that some log gives only in part

    @property
    def shortfalls(self) -> dict[str, int]:
        """Count all of the setting's runs that have no final scores, by cause."""
        counts = Counter(map(shortfall_of, self.setting.runs))
        return {name: counts[name] for name in SHORTFALLS}

    @property
    def note(self) -> str:
        """Say why the means are not those of all the setting's runs at their end."""
        elsewhere = sum(not shortfall_of(run) for run in self.setting.runs)
        elsewhere -= sum(not shortfall_of(run) for run in self.runs)
        counts = self.shortfalls | {"scored otherwise": elsewhere}
        causes = [f"{count} {cause}" for cause, count in counts.items() if count]
        return ", ".join(causes + ["repeats another row's seeds"] * self.setting.is_repeat)


class Results(NamedTuple):
    keys: list[str]
    scores: list[str]
    costs: list[str]
    rows: list[Result]

    def for_reading(self) -> "Results":
        """Leave out the seconds, so that the table fits a page. TFLOP and device hours remain."""
        return self._replace(
            scores=[name for name in self.scores if name != "seconds"],
            costs=[name for name in self.costs if name != "train_seconds"],
        )


def results(settings: list[Setting]) -> Results:
    runs = [run for setting in settings for run in setting.runs]
    methods = dict(zip(map(id, runs), scoring_differences(runs), strict=True))
    rows = [row for item in enumerate(settings) for row in _rows(*item, methods)]
    costs = [name for name in training_cost.NAMES if any(name in row.costs for row in rows)]
    return Results(list(settings[0].values), names_in(row.scores for row in rows), costs, rows)


def _rows(number: int, setting: Setting, methods: Mapping[int, str]) -> list[Result]:
    alike: dict[tuple[str, int | None, str, Hashable], list[RunRecord]] = defaultdict(list)
    for run in setting.runs:
        for schedule, row in run.scores.items():
            names = frozenset(without_intervals(row))
            alike[schedule, run.scored_step, methods[id(run)], names].append(run)
    rows = []
    for (schedule, step, method, _), runs in alike.items():
        scores = _spreads([run.scores[schedule] for run in runs])
        rows.append(Result(number, setting, schedule, step, method, runs, scores, *_costs(runs)))
    if rows:
        return rows
    finished = [run for run in setting.runs if run.state == "finished"]
    step = finished[0].recipe.get("run.steps") if finished else None
    return [Result(number, setting, "", step, "", [], {}, *_costs(finished))]


def _costs(runs: list[RunRecord]) -> tuple[dict[str, Spread], set[str]]:
    estimated = {name for run in runs for name in run.cost.estimated}
    return _spreads([run.cost.values for run in runs]), estimated


def _spreads(rows: Sequence[Mapping[str, float]]) -> dict[str, Spread]:
    """A number that some run lacks has no mean."""
    names = (name for name in names_in(rows) if all(name in row for row in rows))
    return {name: _spread([row[name] for row in rows]) for name in names}


def _spread(values: list[float]) -> Spread:
    if not all(map(math.isfinite, values)):
        return Spread(math.nan, None)
    return Spread(mean(values), stdev(values) if len(values) > 1 else None)


def shortfall_of(run: RunRecord) -> str:
    """Return one of `SHORTFALLS`, or nothing for a run that is finished and scored."""
    if run.state == "finished":
        return "" if run.scores else "unscored"
    return "unfinished" if run.state == "not started" else run.state


def scoring_differences(runs: list[RunRecord]) -> list[str]:
    """Return how each run's scoring differs from the others'."""
    methods = [run.scored_with for run in runs if run.scores]
    keys = [key for key in names_in(methods) if len({method.get(key) for method in methods}) > 1]
    return [
        ", ".join(f"{key} {run.scored_with[key]}" for key in keys if key in run.scored_with)
        for run in runs
    ]


def names_in(tables: Iterable[Iterable[str]]) -> list[str]:
    return without_intervals(dict.fromkeys(name for table in tables for name in table))


def rounded(spread: Spread) -> list[str]:
    """Return the mean with four digits and, if there is one, the deviation with two."""
    deviation = [] if spread.std is None else [f"{float(f'{spread.std:.2g}'):.4g}"]
    return [f"{spread.mean:.4g}", *deviation]
