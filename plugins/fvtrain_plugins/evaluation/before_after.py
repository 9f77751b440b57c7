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
from fvtrain_plugins.evaluation.scores import evaluate, score_table, usual_schedules
from fvtrain_plugins.evaluation.teacher import TeacherOptions, teacher_sampler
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
        schedule, full = sampler.default_schedule, "F" * len(sampler.timesteps)
        prompts = self._prompts(run)
        request, videos = Request.of(run, prompts, seed=0), {}
        if Denoiser.find(run, "teacher"):
            solver = teacher_sampler(run, self.options)
            videos["teacher"] = request.videos(solver, solver.default_schedule)
        with ema.applied(run) if ema else nullcontext():
            if full != schedule:
                videos[full] = request.videos(sampler, full)
            trained = request.videos(sampler, schedule)
            after = evaluate(run, usual_schedules(sampler), self.options.samples) if judge else {}

        name = schedule if len(schedule) <= 6 else f"{len(schedule)} steps"
        scores = {}
        if start := _loaded_start(run):
            request = Request.of(start, prompts, seed=0)
            videos[f"{name} before"] = request.videos(sampler_of(start).sampler, schedule)
            if judge:
                scores["before"] = evaluate(start, usual_schedules(sampler), self.options.samples)
        videos[f"{name} after"], scores["after"] = trained, after
        if not run.is_main:
            return
        if judge:
            print(score_table({f"{s} {when}": scores[when][s] for s in after for when in scores}))
        try:
            self._write(run, videos, prompts)
            if judge:
                (run.directory / "samples" / "scores.json").write_text(json.dumps(scores, indent=1))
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

    def _write(self, run: Run, videos: dict[str, Tensor], prompts: list[str]) -> None:
        from fvtrain_plugins.sampling.media import write_sheet, write_video

        folder = run.directory / "samples"
        folder.mkdir(exist_ok=True)
        for label, row in videos.items():
            for number, (video, prompt) in enumerate(zip(row, prompts, strict=True)):
                path = folder / f"{label.replace(' ', '_')}_{number}.mp4"
                write_video(path, video, family_of(run).codec.fps, prompt)
        write_sheet(folder / "contact_sheet.png", videos, prompts)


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
