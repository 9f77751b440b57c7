"""Data-forcing distillation (arXiv 2606.18478)."""

from typing import Annotated

from pydantic import Field

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import DATA, DMD, STREAMS, dmd_scoring, flow, require_field


class DataForcing:
    """Shows the teacher a real clip in place of the sample, to pull in what the student lacks."""

    needs = (DMD, DATA)
    reads = ("latents",)

    class Options(Options):
        share: Annotated[float, Field(gt=0, le=1)] = 0.5
        """The share of the student's updates in which the teacher sees the clip."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        table = run.key_of(self)
        require_field(run, "latents", f"plugin '{table[1]}' (see `fvtrain teacher-videos`)")
        if run.find(STREAMS):
            raise run.recipe.error(table, f"cannot go with {'.'.join(run.key_of(STREAMS))}")

    @dmd_scoring.impl
    def show_a_clip(self, batch: Batch, scoring: flow.Scoring) -> flow.Scoring | None:
        if not batch.is_student or batch.shared.at("data_forcing").uniform() >= self.options.share:
            return None
        return scoring._replace(teacher_noisy=scoring.noising.applied(batch.data["latents"]))
