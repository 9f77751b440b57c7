"""The `collapse_watch` plugin: distilled models go static, garish or all alike at a steady loss."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d

from fvtrain import Run, hookimpl
from fvtrain_plugins.api import Denoiser, sampler_of
from fvtrain_plugins.evaluation.teacher import TeacherOptions, teacher_sampler
from fvtrain_plugins.evaluation.validation import VALIDATION, WATCH

THUMBNAIL = (8, 16, 16)
FLOOR = 1e-4  # keeps ratios finite


class Summary(NamedTuple):
    signs: dict[str, float]
    thumbnail: Tensor


def vital_signs(summaries: Sequence[Summary], seeds: int) -> dict[str, float]:
    """Means over videos that come prompt by prompt, and the spread across each prompt's seeds."""
    signs = {n: sum(s.signs[n] for s in summaries) / len(summaries) for n in summaries[0].signs}
    thumbnails = torch.stack([s.thumbnail for s in summaries]).unflatten(0, (-1, seeds))
    return signs | {"diversity": thumbnails.var(1).mean().sqrt().item()}


class CollapseWatch:
    """Logs the validation videos' motion, saturation, sharpness and diversity; warns of drift."""

    kind = "observer"
    provides = (WATCH,)

    class Options(TeacherOptions):
        reference: Literal["start", "teacher"] = "start"
        """Compare with the first validation, or with the teacher's videos."""
        tolerance: Annotated[float, Field(gt=1)] = 1.5
        """Warn when a sign is this many times above or below the reference. Diversity may rise."""
        keep_best: bool = False
        """Save, and spare from rotation, the step nearest the teacher, or the last healthy one."""
        stop_after: NonNegativeInt = 0
        """Save and stop after this many warnings in a row. 0: never."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.state: dict[str, Any] = {"references": {}, "warnings": 0, "best": None}

    @hookimpl
    def check(self, run: Run) -> None:
        if run.find(VALIDATION) is None:
            run.note("collapse_watch: plugins.validation is off, so there is nothing to watch")
            return
        at, self.validation = ("plugins", "collapse_watch"), run.get(VALIDATION)
        if len(self.validation.options.seeds) < 2:
            raise run.recipe.error(at, "diversity needs two or more plugins.validation.seeds")
        if self.options.reference == "teacher" and not Denoiser.find(run, "teacher"):
            raise run.recipe.error((*at, "reference"), "this recipe has no teacher")
        if self.options.reference == "teacher" and (teacher := Denoiser.find(run, "teacher")):
            teacher.check_guidance(self.options.teacher_guidance, (*at, "teacher_guidance"))
        if self.options.reference == "start":
            for key in TeacherOptions.model_fields:
                run.note_unused((*at, key), "the reference is the start")
        if self.options.keep_best and not run.settings.checkpoint.enabled:
            raise run.recipe.error((*at, "keep_best"), "needs checkpoint.enabled")

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        if self.options.reference == "teacher" and self.options.teacher_guidance != 1:
            _ = sampler_of(run).negative  # while the text encoder is loaded

    def summarise(self, video: Tensor) -> Summary:
        """`video` is [3, F, H, W] in [-1, 1]. Each sign is a root mean square, on [0, 1] pixels."""
        pixels = (video.float().clamp(-1, 1) + 1) / 2
        changes = {
            "motion": pixels.diff(dim=1),
            "saturation": pixels.amax(0) - pixels.amin(0),
            "sharpness": torch.cat([pixels.diff(dim=axis).flatten() for axis in (2, 3)]),
        }
        signs = {n: x.square().mean().sqrt().item() for n, x in changes.items() if x.numel()}
        size = tuple(map(min, THUMBNAIL, pixels.shape[1:]))
        return Summary(signs, adaptive_avg_pool3d(pixels, size))  # type: ignore[arg-type]

    def review(self, run: Run, summaries: dict[str, list[Summary]]) -> None:
        """Every rank gets all the summaries, and so decides alike."""
        drifts, worries = [], []
        for variant, each in summaries.items():
            signs = vital_signs(each, len(self.validation.options.seeds))
            reference = self._reference(run, variant, signs)
            for name, value in signs.items():
                ratio = (value + FLOOR) / (reference[name] + FLOOR)
                run.metrics[f"watch/{variant}/{name}"] = value
                run.metrics[f"watch/{variant}/{name}_ratio"] = ratio
                drifts.append(abs(math.log(min(ratio, 1) if name == "diversity" else ratio)))
                if not drifts[-1] <= math.log(self.options.tolerance):
                    worries.append(f"{variant} {name} is {ratio:.2f}×")
        self.state["warnings"] = self.state["warnings"] + 1 if worries else 0
        run.metrics["watch/warning"] = int(bool(worries))
        if worries:
            against = f"of the {self.options.reference}'s"
            run.note(f"collapse_watch: at step {run.step}, {', '.join(worries)} {against}")
        if self.options.keep_best and run.step:
            self._keep_if_best(run, sum(drifts), healthy=not worries)
        if run.step and 0 < self.options.stop_after <= self.state["warnings"]:
            run.note("collapse_watch: stopping after the next step")
            run.stop_requested = True

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return self.state

    @hookimpl
    def load_state_dict(self, run: Run, state: dict[str, Any]) -> None:
        self.state = state
        if state["best"]:
            run.kept_steps.add(state["best"]["step"])

    def _reference(self, run: Run, variant: str, signs: dict[str, float]) -> dict[str, float]:
        options, references = self.options, self.state["references"]
        if options.reference == "start":
            if run.step and variant not in references:
                run.note(f"collapse_watch: {variant} is compared with step {run.step}, its first")
            return dict(references.setdefault(variant, signs))
        if "teacher" not in references:
            solver = teacher_sampler(run, options)
            videos = self.validation.own_videos(run, solver, solver.default_schedule)
            parts = run.ranks.gather({number: self.summarise(video) for number, video in videos})
            found = {number: summary for part in parts for number, summary in part.items()}
            ordered = [found[number] for number in sorted(found)]
            references["teacher"] = vital_signs(ordered, len(self.validation.options.seeds))
        return dict(references["teacher"])

    def _keep_if_best(self, run: Run, drift: float, healthy: bool) -> None:
        best = self.state["best"]
        is_best = healthy
        if self.options.reference == "teacher":
            is_best = math.isfinite(drift) and (best is None or drift < best["drift"])
        if is_best:
            if best:
                run.kept_steps.discard(best["step"])
            run.kept_steps.add(run.step)
            run.save_requested = True
            self.state["best"] = {"step": run.step, "drift": drift}
        if self.state["best"]:
            run.metrics["watch/best_step"] = self.state["best"]["step"]
