"""The `before_after` plugin: what a run has achieved, shown when it ends."""

import json
from contextlib import nullcontext
from typing import Annotated

from pydantic import Field
from torch import Tensor

from fvtrain import Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    EMA,
    JUDGE,
    SAMPLER,
    Denoiser,
    family_of,
    require_text_alone,
    sampler_of,
)
from fvtrain_plugins.api.schedule import file_label
from fvtrain_plugins.evaluation.scores import Rows, evaluate, score_table
from fvtrain_plugins.evaluation.teacher import TeacherOptions, teacher_sampler
from fvtrain_plugins.report.cost_chart import cost_chart
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import starting_point

SHOWN = 4


class BeforeAfter:
    """Ends a run with videos, a contact sheet and, given a judge, a table of scores."""

    kind = "observer"
    needs = (SAMPLER,)

    class Options(TeacherOptions):
        prompts: list[str] = []
        """The prompts to show. Unset: four of the judge's, or else of the data's."""
        samples: Annotated[int, Field(gt=0, le=10**6)] = 960
        """Samples for each row of the table."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        require_text_alone(run, "plugins.before_after")
        judge = run.find(JUDGE)
        if judge and self.options.samples < 2 * len(judge.prompts):
            problem = f"diversity needs two for each caption: at least {2 * len(judge.prompts)}"
            raise run.recipe.error(("plugins", "before_after", "samples"), problem)

    @hookimpl
    def on_finish(self, run: Run) -> None:
        sampler, judge, ema = sampler_of(run).sampler, run.find(JUDGE), run.find(EMA)
        schedules, prompts = sampler.usual_schedules, self._prompts(run)
        # With a Predictor, its rivals are the point. Otherwise one schedule is enough to show.
        shown = schedules if sampler.predictor else [sampler.default_schedule]
        teacher, videos, scores = None, {}, {}
        if Denoiser.find(run, "teacher"):
            solver = teacher_sampler(run, self.options)
            teacher = Request.of(run, prompts, seed=0).videos(solver, solver.default_schedule)

        def look_at(model: Run, when: str) -> None:
            request = Request.of(model, prompts, seed=0)
            for schedule in shown:
                videos[schedule, when] = request.videos(sampler_of(model).sampler, schedule)
            if judge:
                scores[when] = evaluate(model, schedules, self.options.samples)

        with ema.applied(run) if ema else nullcontext():
            look_at(run, "after")
        times = ["after"]
        if start := _loaded_start(run):
            look_at(start, "before")
            times.insert(0, "before")
        if not run.is_main:
            return
        table = {}
        if judge:
            table = {_label(s, when): scores[when][s] for s in schedules for when in times}
            print(score_table(table))
        rows = {} if teacher is None else {"teacher": teacher}
        rows |= {_label(s, when): videos[s, when] for s in shown for when in times}
        try:
            self._write(run, rows, prompts, table)
            if judge:
                folder, ordered = run.directory / "samples", {when: scores[when] for when in times}
                (folder / "scores.json").write_text(json.dumps(ordered, indent=1))
                (folder / "scores.svg").write_text(cost_chart(scores["after"]), encoding="utf-8")
        except OSError as error:
            run.note(f"warning: the closing videos are lost: {error}")
            return
        print(f"videos and contact_sheet.png are in {run.directory / 'samples'}", flush=True)

    def _prompts(self, run: Run) -> list[str]:
        if self.options.prompts:
            return self.options.prompts
        if judge := run.find(JUDGE):
            stride = len(judge.prompts) // SHOWN + 1
            return list(judge.prompts[::stride])
        return list(run.ranks.gather(run.batches(1)[-1][0].data["prompts"][:SHOWN])[0])

    def _write(self, run: Run, videos: dict[str, Tensor], prompts: list[str], table: Rows) -> None:
        from fvtrain_plugins.sampling.media import write_sheet, write_video

        folder = run.directory / "samples"
        folder.mkdir(exist_ok=True)
        for label, row in videos.items():
            for number, (video, prompt) in enumerate(zip(row, prompts, strict=True)):
                path = folder / f"{file_label(label).replace(' ', '_')}_{number}.mp4"
                write_video(path, video, family_of(run).codec.fps, prompt)
        labelled = {_with_figures(label, table): row for label, row in videos.items()}
        write_sheet(folder / "contact_sheet.png", labelled, prompts)


def _label(schedule: str, when: str) -> str:
    is_long_and_plain = len(schedule) > 6 and set(schedule) == {"F"}
    return f"{len(schedule)} steps {when}" if is_long_and_plain else f"{schedule} {when}"


def _with_figures(label: str, table: Rows) -> str:
    """With its error, and its cost as a share of the first row's."""
    if "error" not in table.get(label, {}):
        return label
    row, first = table[label], next(iter(table.values()))
    return f"{label}\nerror {row['error']:.3f}, cost {row['tflop'] / first['tflop']:.2f}"


def _loaded_start(run: Run) -> Run | None:
    """A resumed run may have outlived the weights that it started from."""
    try:
        start = starting_point(run)
        start.call("setup")
    except UsageError as error:
        if not run.resuming:
            raise
        run.note(f"before_after shows no start: {error}")
        return None
    return start
