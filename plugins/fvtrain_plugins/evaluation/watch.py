"""The `collapse_watch` plugin: distilled models go static, garish or all alike at a steady loss."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d

from fvtrain import Options, Run, hookimpl
from fvtrain_plugins.api import Denoiser, sampler_of
from fvtrain_plugins.evaluation.teacher import TeacherOptions, teacher_options, teacher_sampler
from fvtrain_plugins.evaluation.validation import VALIDATION, WATCH
from fvtrain_plugins.model import flow

TABLE = ("plugins", "collapse_watch")
THUMBNAIL = (8, 16, 16)
FLOOR = 1e-4  # keeps ratios finite


class Summary(NamedTuple):
    signs: dict[str, float]
    thumbnail: Tensor


def vital_signs(summaries: Sequence[Summary], seeds: int) -> dict[str, float]:
    """Means over videos that come prompt by prompt, and the spread across each prompt's seeds."""
    signs = {n: sum(s.signs[n] for s in summaries) / len(summaries) for n in summaries[0].signs}
    if seeds == 1:
        return signs
    thumbnails = torch.stack([s.thumbnail for s in summaries]).unflatten(0, (-1, seeds))
    return signs | {"diversity": thumbnails.var(1).mean().sqrt().item()}


class CollapseWatch:
    """Logs the validation videos' motion, saturation, sharpness and diversity; warns of drift."""

    kind = "observer"
    provides = (WATCH,)

    class Options(Options):
        reference: Literal["start", "teacher"] | None = None
        """The teacher's videos, or the first validation. Unset: the teacher's, if there is one."""
        teacher_steps: Annotated[int, Field(gt=0, le=1000)] | None = None
        """Euler steps for the teacher's videos. Unset: 48, or 16 on nano."""
        teacher_shift: flow.Shift | None = None
        """Their shift. Unset: 5, or 3 on nano."""
        teacher_guidance: flow.Guidance | None = None
        """Their guidance. Unset: 5, or 1 on nano."""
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
        teacher = Denoiser.find(run, "teacher")
        self.reference = self.options.reference or ("teacher" if teacher else "start")
        if run.find(VALIDATION) is None:
            self._check_without_validation(run)
            return
        self.validation = run.get(VALIDATION)
        if len(self.validation.options.seeds) < 2 and run.recipe.is_own(TABLE):
            raise run.recipe.error(TABLE, "diversity needs two or more plugins.validation.seeds")
        given = self.options.model_dump(include={*TeacherOptions.model_fields}, exclude_none=True)
        self.teacher = teacher_options(run, **given)
        if self.reference == "start":
            for key in given:
                run.note_unused((*TABLE, key), "the reference is the start")
        elif teacher is None:
            raise run.recipe.error((*TABLE, "reference"), "this recipe has no teacher")
        else:
            teacher.check_guidance(self.teacher.teacher_guidance, (*TABLE, "teacher_guidance"))
        if self._is_asked_for(run, "keep_best") and not run.settings.checkpoint.enabled:
            raise run.recipe.error((*TABLE, "keep_best"), "needs checkpoint.enabled")

    def _check_without_validation(self, run: Run) -> None:
        """Whoever switches validation off may switch the watch off with it."""
        is_switched_off = "validation" in run.recipe.values["plugins"]
        relied_on = self._is_asked_for(run, "keep_best") or self._is_asked_for(run, "stop_after")
        if not run.resuming and (relied_on or not is_switched_off):
            problem = "has nothing to watch: select plugins.validation, or set enabled = false here"
            raise run.recipe.error(TABLE, problem)
        run.note("collapse_watch: plugins.validation is off, so there is nothing to watch")

    def _is_asked_for(self, run: Run, key: str) -> bool:
        return bool(getattr(self.options, key)) and run.recipe.is_own((*TABLE, key))

    @hookimpl(trylast=True)
    def setup(self, run: Run) -> None:
        needs_teacher = run.find(VALIDATION) and self.reference == "teacher"
        if needs_teacher and self.teacher.teacher_guidance != 1:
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
        self._forget_other_references()
        drifts, worries = [], []
        for variant, found in summaries.items():
            signs = vital_signs(found, len(self.validation.options.seeds))
            reference = self._reference(run, variant, signs)
            for name, value in signs.items():
                ratio = (value + FLOOR) / (reference[name] + FLOOR)
                run.metrics[f"watch/{variant}/{name}"] = value
                run.metrics[f"watch/{variant}/{name}_ratio"] = ratio
                drifts.append(abs(math.log(min(ratio, 1) if name == "diversity" else ratio)))
                if self._is_worrying(run, f"{variant}/{name}", drifts[-1]):
                    worries.append(f"{variant} {name} is {ratio:.2f}× the {self.reference}'s")
        self.state["warnings"] = self.state["warnings"] + 1 if worries else 0
        run.metrics["watch/warning"] = int(bool(worries))
        if worries:
            run.note(f"collapse_watch: at step {run.step}, {', '.join(worries)}")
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

    def _is_worrying(self, run: Run, sign: str, drift: float) -> bool:
        """A student may start far from its teacher. Coming nearer than ever before is progress."""
        least = self.state.setdefault("least_drifts", {})
        is_progress = drift < least[sign] if sign in least else run.step == 0
        least[sign] = min(drift, least.get(sign, drift))
        return drift > math.log(self.options.tolerance) and not is_progress

    def _forget_other_references(self) -> None:
        """A resume may have changed the prompts, the seeds or how the teacher samples."""
        samples = self.validation.samples
        teacher = self.teacher.model_dump() if self.reference == "teacher" else None
        made_from = json.dumps([samples.prompts, samples.jobs, teacher])
        digest = hashlib.sha256(made_from.encode()).hexdigest()
        if self.state.setdefault("made_from", digest) != digest:
            self.state |= {"made_from": digest, "references": {}, "least_drifts": {}, "best": None}

    def _reference(self, run: Run, variant: str, signs: dict[str, float]) -> dict[str, float]:
        references = self.state["references"]
        if self.reference == "start":
            if run.step and variant not in references:
                run.note(f"collapse_watch: {variant} is compared with step {run.step}, its first")
            return dict(references.setdefault(variant, signs))
        if "teacher" not in references:
            solver = teacher_sampler(run, self.teacher)
            videos = self.validation.own_videos(run, solver, solver.default_schedule)
            parts = run.ranks.gather({number: self.summarise(video) for number, video in videos})
            found = {number: summary for part in parts for number, summary in part.items()}
            ordered = [found[number] for number in sorted(found)]
            references["teacher"] = vital_signs(ordered, len(self.validation.options.seeds))
        return dict(references["teacher"])

    def _keep_if_best(self, run: Run, drift: float, healthy: bool) -> None:
        best = self.state["best"]
        is_best = healthy
        if self.reference == "teacher":
            is_best = math.isfinite(drift) and (best is None or drift < best["drift"])
        if is_best:
            if best:
                run.kept_steps.discard(best["step"])
            run.kept_steps.add(run.step)
            run.save_requested = True
            self.state["best"] = {"step": run.step, "drift": drift}
        if self.state["best"]:
            run.metrics["watch/best_step"] = self.state["best"]["step"]
