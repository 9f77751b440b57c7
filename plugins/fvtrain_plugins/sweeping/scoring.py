"""Scores many runs: those that `eval` is given, and a sweep's as each of them ends."""

import gc
import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fvtrain import RunError, UsageError
from fvtrain.errors import listed
from fvtrain.system.job_environment import rank_and_world
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.evaluation import closing, eval_records
from fvtrain_plugins.evaluation import eval as evaluation
from fvtrain_plugins.evaluation.options import JUDGED_SAMPLES, EvalOptions
from fvtrain_plugins.evaluation.score_rows import for_json, from_json, without_intervals
from fvtrain_plugins.evaluation.scores import Rows, score_table
from fvtrain_plugins.sweeping import record


def evaluate_sources(sources: Sequence[str], options: EvalOptions) -> dict[str, Rows]:
    """Score each source, and each trained run of a sweep, in the place of `options.source`."""
    jobs = _jobs(sources, options)
    for job in jobs:
        try:
            with redirect_stderr(io.StringIO()):  # its notes come when it is scored
                run, _ = evaluation.check_source(job)
        except UsageError as error:
            raise UsageError(f"{job.source}: {error}") from None
    ranks, results, failed = run.ranks, {}, []
    for number, job in enumerate(jobs, 1):
        _note(f"[{number}/{len(jobs)}] {job.source}")
        try:
            results[job.source] = _score_and_store(job)
        except (UsageError, RunError) as error:
            if ranks.world > 1:  # the other ranks may be waiting for this one
                raise
            _note(f"{job.source}: {error}")
            failed.append(job.source)
        release_models()
    ranks.disconnect()
    if ranks.is_main:
        print(_combined(results, options.json), flush=True)
    if failed:
        raise RunError(f"could not score {listed(failed)}")
    return results


def _score_and_store(options: EvalOptions) -> Rows:
    run, work, folder = evaluation.open_checked(options)
    rows, inputs = evaluation.score(run, options, work)
    if run.is_main:
        evaluation.store(run, options, folder, rows, inputs)
    return rows


def release_models() -> None:
    """Free the memory of runs that are no longer used. They hold cycles of references."""
    gc.collect()
    torch.cuda.empty_cache()


def _jobs(sources: Sequence[str], options: EvalOptions) -> list[EvalOptions]:
    distinct: dict[Path, str] = {}
    for source in _runs_in(sources):
        distinct.setdefault(Path(source).expanduser().resolve(), source)
    jobs = []
    for path, source in distinct.items():
        output = options.output and options.output / _telling_end(path, list(distinct))
        jobs.append(replace(options, source=source, output=output))
    return jobs


def _telling_end(path: Path, paths: list[Path]) -> Path:
    """The shortest end of `path` that no other of the `paths` has."""
    length = 1
    while any(other != path and other.parts[-length:] == path.parts[-length:] for other in paths):
        length += 1
    return Path(*path.parts[1:][-length:])


def _runs_in(sources: Sequence[str]) -> Iterator[str]:
    for source in sources:
        folder = Path(source).expanduser()
        if not record.is_sweep(folder):
            yield source
            continue
        runs = [folder / run.folder for run in record.read(folder).runs]
        trained = [run for run in runs if record.is_trained(run)]
        if not trained:
            raise UsageError(f"no run of the sweep {source} has finished its training")
        if left_out := [run.name for run in runs if run not in trained]:
            _note(f"left out, as their training has not finished: {listed(left_out)}")
        yield from map(str, trained)


def _combined(results: dict[str, Rows], as_json: bool) -> str:
    if as_json:
        return json.dumps({source: for_json(rows) for source, rows in results.items()})
    width = max(map(len, results), default=0)
    return score_table(
        {
            f"{source:{width}}  {label}": {name: row[name] for name in without_intervals(row)}
            for source, rows in results.items()
            for label, row in rows.items()
        }
    )


def _note(message: str) -> None:
    if rank_and_world()[0] == 0:
        print(message, file=sys.stderr, flush=True)


def is_scored(options: EvalOptions, step: int) -> bool:
    """Whether the run's latest scores, which a report shows, are these."""
    paths = eval_records.latest_first(Path(options.source, "eval"))
    return any(_same_scores(path, options, step) for path in paths[:1])


def reuse_scores(options: EvalOptions, step: int) -> bool:
    """If `eval` or `before_after` has already made these scores, store them as the latest."""
    folder = Path(options.source, "eval")
    earlier = (_same_scores(path, options, step) for path in eval_records.latest_first(folder))
    found = next(filter(None, earlier), None) or _closing_scores(options, step)
    if found and not is_scored(options, step):
        eval_records.store(make_folder(folder), step, options.for_record(), *found)
    return bool(found)


def _method(recorded: dict[str, Any]) -> dict[str, Any]:
    """What the scores depend on. The prompts count by their checksum, and not by their path."""
    method = {key: value for key, value in recorded.items() if key not in ("source", "prompts")}
    if not (recorded["prompts"] or recorded["clips"]):
        method["samples"] = recorded["samples"] or JUDGED_SAMPLES
    return method | {"clips": str(recorded["clips"])}


def _same_scores(path: Path, options: EvalOptions, step: int) -> tuple[dict[str, Any], Rows] | None:
    with suppress(*eval_records.DAMAGED_FILE_ERRORS):
        stored = json.loads(path.read_bytes())
        if (stored["step"], _method(stored["options"])) == (step, _method(options.for_record())):
            return stored["inputs"], from_json(stored["scores"])
    return None


def _closing_scores(options: EvalOptions, step: int) -> tuple[dict[str, Any], Rows] | None:
    """`before_after` scores as `eval` does by default, but for its number of samples."""
    folder = Path(options.source)
    with suppress(*eval_records.DAMAGED_FILE_ERRORS):
        files = closing.read(folder)
        made_from = json.loads((folder / closing.FOLDER / closing.RECORD).read_bytes())["made_from"]
        closed_with = EvalOptions(source="", samples=made_from["samples"]).for_record()
        if (files.step, _method(closed_with)) == (step, _method(options.for_record())):
            return {}, from_json(json.loads(files.files[closing.SCORES].read_bytes())["after"])
    return None
