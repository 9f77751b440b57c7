"""The `before_after` plugin: what a run has achieved, shown when it ends."""

import json
from contextlib import nullcontext
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import Tensor

from fvtrain import Location, Run, RunError, UsageError, hookimpl, write_file
from fvtrain_plugins.data import control_prompts, image_prompts
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.evaluation import closing
from fvtrain_plugins.evaluation.comparison import Comparison, in_words
from fvtrain_plugins.evaluation.cost_chart import cost_chart
from fvtrain_plugins.evaluation.sample_set import images_in
from fvtrain_plugins.evaluation.score_rows import for_json
from fvtrain_plugins.evaluation.scores import controls_of_judge, evaluate, images_of_judge, judge_of
from fvtrain_plugins.evaluation.sheet import write_animation, write_sheet
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.schedule import file_label
from fvtrain_plugins.model.services import EMA, SAMPLER, sampler_of
from fvtrain_plugins.model.teacher import TeacherKeys, teacher_sampler
from fvtrain_plugins.protocols.data import control_names, require_text_and_images_alone, shape_of
from fvtrain_plugins.protocols.family import Shape, family_of
from fvtrain_plugins.protocols.images import FIRST_FRAME, image_fields
from fvtrain_plugins.sampling import media
from fvtrain_plugins.sampling.request import Request, decoded
from fvtrain_plugins.sampling.source import starting_checkpoints, starting_point

SHOWN = 4
FILES = (closing.RECORD, closing.SCORES, closing.CHART, closing.SHEET, closing.ANIMATION)
VIDEOS = ("teacher_[0-9]*.mp4", "*_before_[0-9]*.mp4", "*_after_[0-9]*.mp4")

Videos = dict[tuple[str, str], Tensor]  # by schedule, and "before" or "after"


class Examples(NamedTuple):
    prompts: list[str]
    fields: dict[str, Tensor]
    shape: Shape | None = None

    def request(self, model: Run) -> Request:
        text = family_of(model).codec.encode_text(self.prompts)
        addresses = [(0, number) for number in range(len(text))]
        return Request(model, text, addresses, self.fields, self.shape)


class BeforeAfter:
    """Ends a run with videos, a contact sheet, an animation and, given a judge, their scores."""

    kind = "observer"
    needs = (SAMPLER,)
    writes = tuple(f"{closing.FOLDER}/{name}" for name in (*FILES, *VIDEOS))

    class Options(TeacherKeys):
        prompts: list[str] = []
        """The prompts to show. Unset: four of the judge's, or else of the data's."""
        images: list[Location] = []
        """The images that `prompts` start from: one for all, or one for each."""
        samples: Annotated[int, Field(gt=0, le=10**6)] = 960
        """Samples for each row of the table."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.first_checkpoints: list[str] = []

    @hookimpl
    def check(self, run: Run) -> None:
        table = ".".join(run.key_of(self))
        require_text_and_images_alone(run, table)
        if self.options.images and not self.options.prompts:
            raise run.recipe.error(run.key_of(self, "images"), "go with `prompts`")
        self.prompts = image_prompts.pair_with_images(
            self.options.prompts, [x.path for x in self.options.images]
        )
        image_prompts.check(run, self.prompts, table, "`images`, or no `prompts`")
        advice = "give no `prompts`, to show the data's"
        control_prompts.require_controls(run, self.prompts, table, advice, may_rest=True)
        judge = judge_of(run)
        if judge and self.options.samples < 2 * len(judge.prompts):
            problem = f"diversity needs two for each caption: at least {2 * len(judge.prompts)}"
            raise run.recipe.error(run.key_of(self, "samples"), problem)

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not run.resuming:
            self.first_checkpoints = starting_checkpoints(run)

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return {"first_checkpoints": self.first_checkpoints}

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_checkpoints = state["first_checkpoints"]

    @hookimpl
    def on_finish(self, run: Run) -> None:
        sampler, judge, ema = sampler_of(run).sampler, judge_of(run), run.find(EMA)
        schedules, examples = sampler.usual_schedules, self._examples(run)
        # A Predictor is shown beside the schedules that it competes with.
        filmed = schedules if sampler.predictor else [sampler.default_schedule]
        teacher, latents, scores = None, {}, {}
        if Denoiser.find(run, "teacher"):
            solver = teacher_sampler(run, self.options.for_teacher(run))
            teacher = examples.request(run).latents(solver, solver.default_schedule)

        def sample_and_score(model: Run, when: str) -> None:
            request = examples.request(model)
            for schedule in filmed:
                latents[schedule, when] = request.latents(sampler_of(model).sampler, schedule)
            if judge:
                scores[when] = evaluate(model, schedules, self.options.samples)

        with ema.applied(run) if ema else nullcontext():
            sample_and_score(run, "after")
        times = ["after"]
        if start := _load_start(run, self.first_checkpoints):
            sample_and_score(start, "before")
            times.insert(0, "before")
        comparison = None
        if judge:
            headline = getattr(judge, "headline", {})
            comparison = Comparison({when: scores[when] for when in times}, headline)
            if run.is_main:
                print(comparison.table())
        rows = {} if teacher is None else {("teacher", ""): teacher}
        rows |= {(schedule, when): latents[schedule, when] for schedule in filmed for when in times}
        stored_scores = {when: for_json(scores[when]) for when in times if judge}

        def store() -> None:
            folder = run.directory / closing.FOLDER
            videos = {label: decoded(run, row) for label, row in rows.items()}
            try:
                folder.mkdir(exist_ok=True)
                names = _write_videos(run, videos, examples.prompts)
                names += _write_sheets(run, videos, examples, comparison)
                if judge:
                    write_file(folder / closing.SCORES, json.dumps(stored_scores, indent=1))
                    write_file(folder / closing.CHART, cost_chart(scores["after"]))
                    names += [closing.SCORES, closing.CHART]
                made_from = self.options.model_dump(mode="json") | {"prompts": examples.prompts}
                closing.record(run.directory, run.step, names, made_from)
            except OSError as error:
                # The run then stays unfinished, so that a resume comes back here.
                advice = f". The training is saved; `fvtrain resume {run.directory}` makes them"
                raise RunError(
                    f"could not write the closing videos: {error}"
                    + (advice if run.settings.checkpoint.enabled else "")
                ) from None
            print(f"videos, {closing.SHEET} and {closing.ANIMATION} are in {folder}", flush=True)

        run.ranks.on_main(store)

    def _examples(self, run: Run) -> Examples:
        if self.options.prompts:
            prompts, images = self.options.prompts, images_in(run, self.prompts)
        elif judge := judge_of(run):
            images = images_of_judge(run)
            stride = 1 if images else len(judge.prompts) // SHOWN + 1
            prompts = list(judge.prompts[::stride][:SHOWN])
        else:
            return _examples_from_data(run)
        numbers, fields = range(len(prompts)), {}
        if images:
            fields = image_prompts.encode_images(run, [images(number) for number in numbers])
        if controls := controls_of_judge(run):
            shape, sources = video_shape(run), [controls(number) for number in numbers]
            fields |= control_prompts.encode_controls(run, sources, shape[0], shape[1:])
        return Examples(prompts, fields)


def _write_videos(run: Run, videos: Videos, prompts: list[str]) -> list[str]:
    names = []
    for (schedule, when), row in videos.items():
        is_long_and_plain = len(schedule) > 6 and set(schedule) == {"F"}
        label = f"{len(schedule)}_steps" if is_long_and_plain else file_label(schedule)
        for number, (video, prompt) in enumerate(zip(row, prompts, strict=True)):
            names.append("_".join(filter(None, (label, when, f"{number}.mp4"))))
            path = run.directory / closing.FOLDER / names[-1]
            media.write_video(path, video, family_of(run).codec.fps, prompt)
    return names


def _write_sheets(
    run: Run, videos: Videos, examples: Examples, comparison: Comparison | None
) -> list[str]:
    """Show the trained schedule before and after, under the teacher and the dearer schedules."""
    sampler, codec, rows = sampler_of(run).sampler, family_of(run).codec, {}
    if FIRST_FRAME in examples.fields:
        image = codec.decode(examples.fields[FIRST_FRAME][:, :, :1].to(run.device)).cpu()
        rows["the image"] = image.expand_as(next(iter(videos.values())))
    if ("teacher", "") in videos:
        rows["the teacher"] = videos["teacher", ""]
    trained = sampler.default_schedule
    rivals = [(other, "after") for other in sampler.usual_schedules if other not in (trained, "F")]
    for schedule, when in (*rivals, (trained, "before"), (trained, "after")):
        if (schedule, when) in videos:
            notes = [when] if schedule == trained else []
            notes += [comparison.caption(schedule, when)] if comparison else []
            label = f"{in_words(schedule)}\n{': '.join(notes)}".rstrip()
            rows[label] = videos[schedule, when]
    folder = run.directory / closing.FOLDER
    write_sheet(folder / closing.SHEET, rows, examples.prompts)
    write_animation(folder / closing.ANIMATION, rows, codec.fps)
    return [closing.SHEET, closing.ANIMATION]


def _examples_from_data(run: Run) -> Examples:
    batch = run.batches(1)[-1][0]
    names = {*image_fields(run), *control_names(run)} & batch.data.keys()
    fields = {name: batch.data[name][:SHOWN].cpu() for name in names}
    examples = Examples(batch.data["prompts"][:SHOWN], fields, shape_of(batch) if fields else None)
    return run.ranks.gather(examples)[0]


def _load_start(run: Run, first_checkpoints: list[str]) -> Run | None:
    """Load the model that the run began with. None if those weights are gone or changed."""
    try:
        if starting_checkpoints(run) != first_checkpoints:
            raise UsageError("the run that it started from has gone on since, or may have")
        start = starting_point(run)
        start.call("setup")
    except UsageError as error:
        if not (run.resuming or first_checkpoints):
            raise
        run.note(f"before_after shows no start: {error}")
        return None
    return start
