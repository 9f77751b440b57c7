"""The `predictor_v4` plugin. Its trainer extends Self-Forcing (Huang et al., arXiv 2506.08009)."""

import json
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch import Tensor

from fvtrain import (
    Batch,
    Location,
    Options,
    Role,
    Run,
    UsageError,
    fingerprint,
    hookimpl,
    local,
    write_tensors,
)
from fvtrain_plugins.api import (
    DATA,
    EMA,
    PREDICTOR,
    ROLLOUT,
    SAMPLE,
    SAMPLER,
    Expert,
    Export,
    LoadedModel,
    Schedule,
    Step,
    architecture_of,
    as_type,
    call_model,
    condition_of,
    dry_run_options,
    is_dry,
    load_start,
    on_export,
    read_tensors,
    sampler_of,
    shape_of,
    stored_path,
    weight_options,
)
from fvtrain_plugins.methods import sampler_keys
from fvtrain_plugins.methods.predictor_v4 import header, pairing
from fvtrain_plugins.methods.predictor_v4.designs import V4, Design, Refiner
from fvtrain_plugins.methods.predictor_v4.header import TABLE
from fvtrain_plugins.methods.predictor_v4.regression import Regression

# The names that users of the original trainer know, for the kernel's metrics.
LOG_NAMES = {
    "full_grad_norm": "student_grad_norm",
    "lr_full": "lr_student",
    "lr_fake_score": "lr_critic",
    "lr_predictor_fusion": "lr_predictor_fusion_residual",
}


class PredictorV4:
    """Trains a Predictor to take over every step of a chunk but the first."""

    kind = "model"
    needs = (SAMPLER,)
    free_keys = ("allow_other_full",)

    class Options(Options):
        mode: Literal["stage1", "predictor_only", "joint"] = "joint"
        """`stage1` regresses onto a frozen Full; the others use DMD. `joint` trains Full too."""
        design: Literal["v4", "refiner"] = "refiner"
        """The network and its loss. A loaded file sets this, `noise_share` and `source_blocks`."""
        noise_share: Annotated[float, Field(ge=0, le=1)] = 1.0
        """How much of F's own noise the refiner's input keeps. 1 is an Euler step."""
        source_blocks: list[NonNegativeInt] = Field(min_length=1)
        """The blocks of Full that the Predictor copies, and whose cached history it reads."""
        init: Location | Literal[False] = False
        """A `predictor.safetensors` to start from. Unset: that of `--from`, which stage 2 needs.
        False lets stage 2 start from an untrained one."""
        init_step: NonNegativeInt | None = None
        """Refuse an `init` that has not had exactly this many updates."""
        regression: NonNegativeFloat = 0.0
        """The weight of stage 1's loss beside DMD's."""
        allow_other_full: bool = False
        """Let a Predictor run on another Full than the one that it was trained on."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.trains_full = options.mode == "joint"
        self.first_exit = 0 if self.trains_full else 1
        self.depth = len(options.source_blocks)
        self.is_stage1 = options.mode == "stage1"
        self.provides = (PREDICTOR, SAMPLE) if self.is_stage1 else (PREDICTOR,)
        self._regression: Regression | None = None  # while a rollout that needs one is made

    @hookimpl
    def configure(self, run: Run) -> None:
        steps = len(sampler_of(run).timesteps)
        self.run, self.exit_counts, self.other_exits = run, [0] * steps, 0
        share = (steps - 1) / steps if self.trains_full else 1
        self.role = run.declare_role(
            "predictor", trainable=True, updates=share * run.settings.run.steps
        )
        self.role.groups = {"fusion_residual": ["fusion.*", "residual.*"], "blocks": ["*"]}

    @cached_property
    def form(self) -> dict[str, Any]:
        asked = self.options.model_dump(include={"design", "source_blocks", "noise_share"})
        path = self._start(self.run)
        return header.form_of(self.run, path, asked) if path else asked

    @cached_property
    def design(self) -> Design:
        if self.form["design"] == "v4":
            return V4()
        return Refiner(sampler_of(self.run).timesteps, self.form["noise_share"])

    @property
    def sees_previous(self) -> bool:
        return self.design.sees_previous

    @property
    def asked_experts(self) -> list[Expert]:
        """Those that give the targets of the rollout that is being made."""
        timesteps = sampler_of(self.run).timesteps if self._regression else []
        asked = (self.design.asked_at(timestep) for timestep in timesteps[1:])
        return [self.student.at(timestep) for timestep in asked]

    @hookimpl
    def check(self, run: Run) -> dict[str, Any]:
        sampler = sampler_of(run).sampler
        if not sampler.causal or len(sampler.timesteps) < 2 or sampler.guidance != 1:
            raise run.recipe.error(
                TABLE, "needs a causal sampler of two or more steps, with no guidance"
            )
        needed = DATA if self.is_stage1 else ROLLOUT
        if run.training and needed not in run.services:
            raise run.recipe.error((*TABLE, "mode"), f"needs a plugin that provides '{needed}'")
        if run.training and not self._trained_schedule().ends_in_prediction:
            raise run.recipe.error(
                ("plugins", "sampler", "schedule"), "must end in P, for the Predictor to learn"
            )
        self.student = sampler.denoiser
        self.full = self.student.experts[0]  # of two, the one that takes the first step
        if self._regresses and self.student.boundary is not None and not sampler.context_pass:
            problem = "must be true with two experts, for the second to give the Predictor targets"
            raise run.recipe.error(("plugins", "sampler", "context_pass"), problem)
        self._check_blocks(run)
        if self.is_stage1:
            run.note_unused((*TABLE, "regression"), "stage 1 has no other loss")
            sampler_keys.note_unused_negative_prompt(run)
        if self.form["design"] == "v4":
            run.note_unused((*TABLE, "noise_share"), "the design is v4")
        self._check_start(run)
        return {"training_mode": self.options.mode}

    @hookimpl(specname="check", trylast=True)
    def check_pair_ahead(self, run: Run) -> None:
        """For `check` and `submit`, which have no `setup`. It reads Full, if that is at hand."""
        is_ahead_of_a_job = run.training and run.given_world and not run.resuming
        if is_ahead_of_a_job and self._is_strict(run) and (start := self._start(run)):
            pairing.check_alone(run, start, self.full.role)

    @hookimpl
    def setup(self, run: Run) -> None:
        self._expect_updates(run)
        full, path = load_start(run, self.full.role), self._start(run)
        pair = self._pair_with(run, full, path)
        sampler_of(run).student.load()
        with run.random.at("predictor").seeded():
            parts = self.design.parts(run, full, self.form["source_blocks"])
        blueprint, self.frozen = parts.blueprint, parts.from_full
        if path:
            untrained = blueprint.weights or blueprint.module.state_dict()
            blueprint.weights = {name: untrained[name] for name in self.frozen} | read_tensors(path)
            blueprint.source = str(path)
        if self._follows_full():
            blueprint.frozen_dtype = torch.float32
        blueprint.metadata |= self._metadata(run) | pair
        run.load_role(self.role, blueprint)

    def _follows_full(self) -> bool:
        """Whether the embeddings learn, in Full."""
        full = self.full.role
        if self.run.training:
            return full.parameters.keys() >= {*self.frozen}
        return full.learned and full.metadata["whole"] == "True"

    def _pair_with(self, run: Run, full: LoadedModel, start: Path | None) -> dict[str, str]:
        if is_dry(run):
            return {}
        own = pairing.fingerprints_of(run, full)
        if start and not run.resuming:
            pairing.check_pair(run, start, own, full.blueprint.source, self._is_strict(run))
        return pairing.record(own[:1], full.blueprint.source)

    def _is_strict(self, run: Run) -> bool:
        """Whether to refuse another Full. A stored pair opens as it was stored."""
        if self.options.allow_other_full:
            return False
        is_stored = not run.training and stored_path(run, self.role)
        pair = (self.full.role.name, self.full.role.kind, self.role.name)
        naming = [("model",), ("runs",), *(("roles", name) for name in pair)]
        return not is_stored or any(key[2:4] in naming for key in run.recipe.overridden())

    @hookimpl(trylast=True)
    def on_save(self, run: Run) -> None:
        """A Full that learns is another at every save."""
        forms = [tensors for role, tensors in run.weight_files.values() if role is self.full.role]
        if forms:
            found = [fingerprint(tensors, run.ranks) for tensors in forms]
            self.role.metadata |= pairing.record(found, f"{run.directory}, step {run.step}")

    @on_export.impl
    def on_export(self, run: Run, export: Export) -> dict[str, Any]:
        """Write the Predictor that goes with the exported Full, unless it is untrained."""
        if start := self._start(run):
            full = load_start(run, self.full.role)
            metadata = pairing.header_for_export(
                run, start, full, export.dtype, self._is_strict(run)
            )
            export.files[self.role.name] = "predictor.safetensors"
            weights = as_type(read_tensors(start), export.dtype)
            write_tensors(export.folder / "predictor.safetensors", weights, metadata)
            export.say("only fvtrain runs the Predictor; elsewhere Full has to take every step")
        return self.exported_options(run)

    @weight_options.impl
    def weight_options(self, role: Role) -> list[tuple[str, ...]] | None:
        return [("init",)] if role is self.role and self.options.init else None

    @dry_run_options.impl
    def dry_run_options(self) -> dict[str, Any]:
        return {"init": False, "source_blocks": list(range(self.depth))}

    def predict(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        def network(*inputs: object, **extras: object) -> Tensor:
            if sparse := self.full.extras.get("sparse"):  # its blocks attend as they do in Full
                extras["sparse"] = sparse
            return cast(Tensor, call_model(self.run, self.role, *inputs, **extras))

        if self._regression and self.is_stage1 and not self.design.has_one_target:
            x0 = x0.detach()  # so that no step is pulled towards a later step's target
        x0 = self.design.predict(network, step, x0, anchor, previous)
        if self._regression and torch.is_grad_enabled():
            self._regression.compare(step, x0)
        return x0

    @hookimpl(wrapper=True, specname="make_sample")
    def make_sample_with_errors(self, batch: Batch) -> Generator[None, Tensor, Tensor]:
        if self._regresses and batch.is_student:
            self._regression = batch.scratch["regression"] = Regression(self.design, self.student)
            batch.scratch["predictor_errors"] = self._regression.errors
        try:
            return (yield)
        finally:
            self._regression = None

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor | None:
        if not self.is_stage1:
            return None
        sampler = sampler_of(run).sampler
        return sampler.generate(
            condition_of(batch).or_bare_text(),
            lambda purpose: batch.normal(purpose, shape_of(batch)),
            sampler.default_schedule,
        )

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor] | None:
        if not self._regresses:
            return None
        _ = batch.sample  # making it leaves the errors
        regression: Regression = batch.scratch["regression"]
        if not regression.errors:  # the exit is a step of Full
            return None
        weight = 1 if self.is_stage1 else self.options.regression
        return {"predictor_loss": weight * regression.loss()}

    @property
    def _regresses(self) -> bool:
        return self.is_stage1 or self.options.regression > 0

    @hookimpl
    def after_optimizer(self, role: Role) -> None:
        self.on_weights_replaced(role)

    @hookimpl
    def on_weights_replaced(self, role: Role) -> None:
        """Follow Full's embeddings. Both models are sharded alike, so nothing is gathered."""
        if role is not self.full.role:
            return
        for name in self.frozen:
            if name in role.parameters:
                local(self.role.module.get_parameter(name)).copy_(local(role.parameters[name]))

    @hookimpl
    def after_step(self, run: Run) -> None:
        run.metrics["training_mode"] = self.options.mode
        run.metrics |= {name: run.metrics.get(source, 0.0) for name, source in LOG_NAMES.items()}
        if self.is_stage1:
            return
        rollout, steps = run.get(ROLLOUT), len(self.exit_counts)
        if (drawn := rollout.student_exit(run)) < steps:
            self.exit_counts[drawn] += 1
        else:
            self.other_exits += 1
        for step, count in enumerate(self.exit_counts):
            run.metrics[f"exit_count_{'p' if step else 'f'}{step}"] = count
        if self.other_exits:
            run.metrics["exit_count_other"] = self.other_exits

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return {"exit_counts": self.exit_counts, "other_exits": self.other_exits}

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.exit_counts, self.other_exits = state["exit_counts"], state.get("other_exits", 0)

    def exported_options(self, run: Run) -> dict[str, Any]:
        return {"init": False, "init_step": None} | self.form

    def _start(self, run: Run) -> Path | None:
        if is_dry(run):
            return None
        if stored := stored_path(run, self.role):
            return stored
        return self.options.init.path if self.options.init else None

    def _check_blocks(self, run: Run) -> None:
        layers = architecture_of(run, self.full.role, "plugins.predictor_v4").depth
        is_own = run.recipe.is_own((*TABLE, "source_blocks"))
        blocks = self.options.source_blocks if is_own else self.form["source_blocks"]
        if blocks != sorted(set(blocks)) or blocks[-1] >= layers:
            raise run.recipe.error((*TABLE, "source_blocks"), f"must rise, and stay below {layers}")
        self.design.family(run)  # refuses one that cannot make this design

    def _check_start(self, run: Run) -> None:
        path, expected = self._start(run), self.options.init_step
        if path is None:
            if run.training and not self.is_stage1 and "init" not in self.options.model_fields_set:
                raise UsageError(
                    "stage 2 needs a trained Predictor: pass --from with a run of "
                    "predictor_v4_stage1. If you mean to start from an untrained one, "
                    "--set plugins.predictor_v4.init=false"
                )
            if not is_dry(run):
                run.note_unused((*TABLE, "init_step"), "the Predictor starts untrained")
            return
        header.check_timesteps(path, sampler_of(run).timesteps)
        is_later = stored_path(run, self.role) and (run.resuming or not run.training)
        if expected is not None and not is_later:
            header.check_step(path, expected)

    def _trained_schedule(self) -> Schedule:
        sampler = sampler_of(self.run).sampler
        return Schedule.parse(sampler.default_schedule, len(sampler.timesteps))

    def _expect_updates(self, run: Run) -> None:
        """With exits other than FPPP's, its rate falls over the updates that they will give it."""
        rollout, sampler = run.find(ROLLOUT), sampler_of(run).sampler
        if rollout is None or self.role.options.schedule_updates:
            return
        exits = rollout.student_exits
        if sampler.schedule or max(exits) >= len(sampler.timesteps):
            share = fmean(rollout.schedules[each].ends_in_prediction for each in exits)
            self.role.schedule_updates = max(1, round(share * run.settings.run.steps))

    def _metadata(self, run: Run) -> dict[str, str]:
        trained, ema = self._trained_schedule(), run.find(EMA)
        exits = [
            f"{'P' if trained.until(step).ends_in_prediction else 'F'}{step}"
            for step in trained.steps
            if step >= self.first_exit
        ]
        return header.record(self.form, sampler_of(run).timesteps) | {
            "training_mode": self.options.mode,
            "rollout": "_".join(exits),
            "ema_decay": json.dumps(ema.decay if ema else None),
        }
