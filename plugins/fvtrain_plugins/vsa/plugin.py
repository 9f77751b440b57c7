"""The `vsa` plugin: which roles attend sparsely, and how sparsely at each step."""

import math
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fvtrain import Blueprint, Options, Role, Run, UsageError, hookimpl
from fvtrain.errors import suggest
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.services import CHECKPOINT, SAMPLER, sampler_of
from fvtrain_plugins.operators.checking import TOLERANCE, verify
from fvtrain_plugins.protocols.abilities import GATE, AttendsSparsely
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.exports import Export, on_export
from fvtrain_plugins.protocols.family import family_with
from fvtrain_plugins.protocols.planning import dry_run_options, trial_options
from fvtrain_plugins.vsa.attention import SparseAttention
from fvtrain_plugins.vsa.checking import REMEDY, sparse_error
from fvtrain_plugins.vsa.tiles import Grid, Tiling
from fvtrain_plugins.weights.loading import adapt_blueprint, added_layers
from fvtrain_plugins.weights.lora_layers import LORA

MAX_TILE = 4096
NO_RAMP: dict[str, Any] = {"rate": 0.0, "linear_steps": 0}
Share = Annotated[float, Field(ge=0, lt=1)]


class Vsa:
    """Video Sparse Attention. In a causal model each chunk is tiled on its own."""

    kind = "model"
    provides = ("adapter.vsa",)
    needs = (SAMPLER,)
    free_keys = ("allow_unfinished_ramp",)

    class Options(Options):
        sparsity: Share = 0.9
        """The share of key tiles that each query tile drops, once any ramp has ended."""
        rate: Share = 0.0
        """A stepped ramp: the sparsity rises by this much every `interval` steps. 0: none."""
        interval: PositiveInt = 1
        """Steps between the rises of the stepped ramp."""
        linear_steps: NonNegativeInt = 0
        """A linear ramp: the sparsity rises from 0 over this many steps. 0: none."""
        allow_unfinished_ramp: bool = False
        """Let the run end before its ramp does, at less than `sparsity`."""
        tile: tuple[PositiveInt, PositiveInt, PositiveInt] = (4, 4, 4)
        """A tile's frames, rows and columns, in tokens. Their product may be at most 4,096."""
        roles: list[str] = Field(["student"], min_length=1)
        """The denoisers that are sparse."""
        backend: Literal["auto", "triton", "torch"] = "auto"
        """The kernels. `auto` is `triton` on a GPU and `torch` on a CPU."""

        @model_validator(mode="after")
        def _consistent(self) -> Self:
            if math.prod(self.tile) > MAX_TILE:
                raise ValueError(f"a tile may hold at most {MAX_TILE:,} tokens")
            if self.rate and self.linear_steps:
                raise ValueError("rate and linear_steps are two ramps; set one of them to 0")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self.sparsity = options.sparsity
        self._tiling = lru_cache(maxsize=32)(Tiling)

    def sparsity_at(self, step: int) -> float:
        options = self.options
        if options.rate:
            # Rounded, or 30 rises of 0.03 would fall short of 0.9.
            return min(options.sparsity, round(options.rate * (step // options.interval), 12))
        if options.linear_steps:
            return options.sparsity * min(1, step / options.linear_steps)
        return options.sparsity

    def pattern(self, grid: Grid, device: torch.device) -> SparseAttention:
        repeated = partial(self._tiling, grid, self.options.tile, device)
        return SparseAttention(repeated(1), self.sparsity, self.backend, repeated)

    @hookimpl
    def check(self, run: Run) -> None:
        denoisers = {denoiser.name: denoiser for denoiser in Denoiser.all_of(run)}
        _family(run)
        for control in Control.all_of(run):
            if control.adds_to == "attention":
                problem = f"cannot go with '{control.name}', whose attention has no sparse form"
                raise run.recipe.error(run.key_of(self), problem)
        causal = sampler_of(run).causal
        if causal and "student" in self.options.roles:
            for key in ("window", "sink"):
                if (getattr(causal, key) or 0) % causal.chunk_frames:
                    problem = "must be whole chunks, as vsa's tiles are cut from those"
                    raise run.recipe.error(run.key_of(SAMPLER, key), problem)
        unknown = sorted(set(self.options.roles) - denoisers.keys())
        if unknown and run.training:
            problem = f"no denoiser is named '{unknown[0]}'. {suggest(unknown[0], denoisers)}"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        if not self.options.rate:
            run.note_unused(run.key_of(self, "interval"), "rate is 0")
        if run.training:
            self._check_ramp(run)
        lora = run.find(LORA)
        if lora and lora.shares_base and self.options.roles != ["student"]:
            problem = "a shared LoRA base has one gate: the student's"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        automatic = "triton" if run.device.type == "cuda" else "torch"
        self.backend = automatic if self.options.backend == "auto" else self.options.backend
        for name in denoisers.keys() & self.options.roles:
            for expert in denoisers[name].experts:
                expert.extras["sparse"] = self.pattern
                if self.backend == "triton":
                    self._check_triton(run, expert.role)

    @added_layers.impl
    def added_layers(self, role: Role) -> list[str] | None:
        return [GATE] if role.kind in self.options.roles else None

    @adapt_blueprint.impl
    def adapt(self, run: Run, role: Role, blueprint: Blueprint) -> None:
        """Add the gates. A new gate is zero, so the model's output is unchanged."""
        if role.kind in self.options.roles:
            blueprint.attention_ops.append(torch.ops.fvtrain.block_sparse_attention.default)
            _family(run).add_gates(blueprint)

    @hookimpl
    def setup(self, run: Run) -> None:
        self._follow_checkpoint(run)
        sparsity = self.sparsity_at(run.settings.run.steps) if run.training else self.sparsity
        tile = "×".join(map(str, self.options.tile))
        roles = ", ".join(self.options.roles)
        run.note(f"vsa: {roles} at sparsity {sparsity:g}, {tile} tiles, {self.backend} back end")

    @hookimpl(tryfirst=True)
    def on_start(self, run: Run) -> None:
        self.sparsity = self.sparsity_at(run.step)

    @hookimpl
    def before_step(self, run: Run) -> None:
        self.sparsity = run.metrics["vsa_sparsity"] = self.sparsity_at(run.step)

    @dry_run_options.impl
    def dry_run_options(self) -> dict[str, Any]:
        return {"backend": "torch"} | NO_RAMP

    @trial_options.impl
    def trial_options(self) -> dict[str, Any]:
        return NO_RAMP

    @on_export.impl
    def on_export(self, run: Run, export: Export) -> dict[str, Any]:
        export.say("this model is sparse: diffusers ignores its gates and attends densely")
        self._follow_checkpoint(run)
        return {"sparsity": self.sparsity} | NO_RAMP

    def _check_ramp(self, run: Run) -> None:
        options, steps = self.options, run.settings.run.steps
        reached = self.sparsity_at(steps)
        if reached >= options.sparsity or options.allow_unfinished_ramp:
            return
        key = run.key_of(self, "rate" if options.rate else "linear_steps")
        problem = f"reaches only the sparsity {reached:g} of {options.sparsity:g} in {steps} steps"
        # A run that is cut short on the command line is a trial.
        if run.resuming or "run.steps" in run.recipe.provenance()["command_line_keys"]:
            run.note(f"warning: {'.'.join(key)} {problem}")
            return
        allowing = ".".join(run.key_of(self, "allow_unfinished_ramp"))
        raise run.recipe.error(key, f"{problem}. Shorten the ramp, or set {allowing} = true")

    def _follow_checkpoint(self, run: Run) -> None:
        """Sample a checkpoint as sparsely as its last step trained, unless --set says otherwise."""
        is_overridden = run.key_of(self, "sparsity") in run.recipe.overridden()
        if (checkpoint := run.find(CHECKPOINT)) and not is_overridden:
            self.sparsity = self.sparsity_at(checkpoint.state["student_step"])

    def _check_triton(self, run: Run, role: Role) -> None:
        try:
            from fvtrain_plugins.vsa import launch
        except ImportError as error:
            raise UsageError(
                f"vsa needs Triton, or plugins.vsa.backend = 'torch': {error}"
            ) from None
        head_size = _family(run).describe(run, role).head_size
        compute = getattr(torch, run.settings.precision.compute or "bfloat16")
        launch.refuse_unsupported(math.prod(self.options.tile), head_size, compute)

    @hookimpl(specname="setup", tryfirst=True)
    def refuse_triton_without_gpu(self, run: Run) -> None:
        """Wait until `setup`, as people run `check` on a login node."""
        if self.backend == "triton" and run.device.type != "cuda":
            raise run.recipe.error(run.key_of(self, "backend"), "'triton' needs a GPU")

    @hookimpl(specname="setup", tryfirst=True)
    def verify_kernels(self, run: Run) -> None:
        if self.backend != "triton" or run.device.type != "cuda":
            return
        roles = (role for role in Denoiser.roles_of(run) if role.kind in self.options.roles)
        sizes = sorted({_family(run).describe(run, role).head_size for role in roles})
        place = run.compute_dtype, run.device
        verify(
            "VSA's Triton kernels",
            lambda: {f"heads of {size}": sparse_error("triton", size, *place) for size in sizes},
            TOLERANCE[torch.bfloat16],
            f"{REMEDY} turns them off",
        )


def _family(run: Run) -> AttendsSparsely:
    return family_with(run, AttendsSparsely, "plugins.vsa")
