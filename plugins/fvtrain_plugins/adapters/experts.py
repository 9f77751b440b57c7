"""The `moe_boundary` plugin: Wan2.2's two experts, for any denoiser."""

from typing import Annotated, Literal

from pydantic import Field

import fvtrain
from fvtrain import Run, hookimpl
from fvtrain.errors import suggest
from fvtrain_plugins.api import EXPERTS, Denoiser


class MoeBoundary:
    """Splits each denoiser into the roles `NAME_high` and `NAME_low`."""

    kind = "model"
    provides = (EXPERTS,)

    class Options(fvtrain.Options):
        boundary: Annotated[float, Field(gt=0, lt=1)] = 0.875
        """As at inference: the high-noise expert owns t ≥ 1000·boundary, after the shift."""
        roles: list[str] | None = None
        """The denoisers that have two experts. Unset: all."""
        train: Literal["both", "high", "low"] = "both"
        """Which of the student's experts learn."""
        min_share: Annotated[float, Field(gt=0, le=0.5)] = 0.06
        """Refuse a boundary that leaves a learning expert a smaller share of the timesteps."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.ratio, self.boundary = options.boundary, round(options.boundary * 1000, 9)

    def splits(self, name: str) -> bool:
        return self.options.roles is None or name in self.options.roles

    def parts(self, name: str) -> dict[str, bool]:
        """Return the name of each expert's role, and whether it may learn."""
        chosen = self.options.train if name == "student" else "both"
        return {f"{name}_{side}": chosen in (side, "both") for side in ("high", "low")}

    def refuse_starved(self, denoiser: Denoiser, shares: tuple[float, float]) -> None:
        all_learn = all(expert.role.trainable for expert in denoiser.experts)
        for expert, share in zip(denoiser.experts, shares, strict=True):
            if expert.role.trainable and share < (self.options.min_share if all_learn else 1e-9):
                raise denoiser.run.recipe.error(
                    denoiser.run.key_of(self, "boundary"),
                    f"{self.options.boundary} starves '{expert.role.name}', which gets "
                    f"{share:.1%} of the timesteps; move the boundary, change the shift or steps, "
                    "freeze it with `train`, or lower min_share",
                )

    @hookimpl
    def check(self, run: Run) -> None:
        names = {denoiser.name for denoiser in Denoiser.all_of(run)}
        unknown = sorted(set(self.options.roles or ()) - names)
        if unknown and run.training:
            problem = f"no denoiser is named '{unknown[0]}'. {suggest(unknown[0], names)}"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        if self.options.train != "both" and not self.splits("student"):
            raise run.recipe.error(run.key_of(self, "train"), "needs a split student")
        ranges = ((self.boundary, 1000.0), (0.0, self.boundary))
        self.experts = [
            (denoiser, expert, span)
            for denoiser in Denoiser.all_of(run)
            if denoiser.boundary is not None
            for expert, span in zip(denoiser.experts, ranges, strict=True)
        ]

    @hookimpl
    def on_start(self, run: Run) -> None:
        for _, expert, (low, high) in self.experts:
            share = f"{expert.share:.0%} of updates" if expert.role.trainable else "frozen"
            run.note(f"  {expert.role.name}: timesteps {low:g} to {high:g}, {share}")

    @hookimpl
    def after_step(self, run: Run) -> None:
        for denoiser, expert, (low, high) in self.experts:
            if (role := expert.role).trainable:
                total = sum(other.role.updates for other in denoiser.experts)
                run.metrics[f"{role.name}_share"] = role.updates / max(1, total)
                run.metrics[f"{role.name}_min_timestep"] = low
                run.metrics[f"{role.name}_max_timestep"] = high
