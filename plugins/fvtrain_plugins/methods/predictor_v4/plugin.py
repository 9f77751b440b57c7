"""The `predictor_v4` plugin. Its trainer extends Self-Forcing (Huang et al., arXiv 2506.08009)."""

import json
from collections.abc import Generator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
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
    Step,
    architecture_of,
    call_model,
    condition_of,
    dry_run_options,
    is_dry,
    on_export,
    read_tensors,
    sampler_of,
    shape_of,
    start_of,
    weight_options,
)
from fvtrain_plugins.methods import sampler_keys
from fvtrain_plugins.methods.predictor_v4 import exits, header, pairing
from fvtrain_plugins.methods.predictor_v4.designs import V4, Design, Finisher, Name, Refiner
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
        design: Name = "finisher"
        """The network and its loss. A loaded Predictor's file sets `design`, `source_blocks` and
        `noise_share`."""
        noise_share: Annotated[float, Field(ge=0, le=1)] = 0.75
        """The share of Full's input noise that a P step keeps, to make texture from. 1 is an Euler
        step. `v4` ignores it."""
        source_blocks: list[NonNegativeInt] = Field(min_length=1)
        """The blocks of Full that the Predictor copies, and whose cached history it reads."""
        init: Location | Literal[False] = False
        """A `predictor.safetensors` to start from. Unset: the Predictor of the `--from` run, which
        stage 2 needs. False lets stage 2 start from an untrained Predictor."""
        init_step: NonNegativeInt | None = None
        """Refuse an `init` that has not had exactly this many updates."""
        regression: NonNegativeFloat = 0.0
        """The weight of stage 1's regression loss, added to the DMD loss in stage 2."""
        allow_other_full: bool = False
        """Let a Predictor run on another Full than the one that it was trained on."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.trains_full = options.mode == "joint"
        self.depth = len(options.source_blocks)
        self.is_stage1 = options.mode == "stage1"
        self.provides = (PREDICTOR, SAMPLE) if self.is_stage1 else (PREDICTOR,)
        self._regression: Regression | None = None  # while a rollout that needs one is made

    @hookimpl
    def configure(self, run: Run) -> None:
        steps = len(sampler_of(run).timesteps)
        self.run, self.exit_counts = run, exits.ExitCounts([0] * steps)
        share = (steps - 1) / steps if self.trains_full else 1
        self.role = run.declare_role(
            "predictor", trainable=True, updates=share * run.settings.run.steps
        )
        self.role.groups = {"fusion_residual": ["fusion.*", "residual.*"], "blocks": ["*"]}

    @cached_property
    def network_options(self) -> dict[str, Any]:
        """The options that the network is built with: the starting file's, or the recipe's."""
        requested = self.options.model_dump(include={"design", "source_blocks", "noise_share"})
        path = self._starting_file()
        return header.network_options(self.run, path, requested) if path else requested

    @cached_property
    def design(self) -> Design:
        if self.network_options["design"] == "v4":
            return V4()
        design = Refiner if self.network_options["design"] == "refiner" else Finisher
        return design(sampler_of(self.run).timesteps, self.network_options["noise_share"])

    @property
    def sees_previous(self) -> bool:
        return self.design.sees_previous

    @property
    def target_experts(self) -> list[Expert]:
        timesteps = sampler_of(self.run).timesteps[1:] if self._regression else []
        return [self.student.at(self.design.target_timestep(timestep)) for timestep in timesteps]

    @hookimpl
    def check(self, run: Run) -> dict[str, Any]:
        sampler = sampler_of(run).sampler
        if not sampler.causal or len(sampler.timesteps) < 2 or sampler.guidance != 1:
            problem = "needs a causal sampler of two or more steps, with no guidance"
            raise run.recipe.error(run.key_of(self), problem)
        needed = DATA if self.is_stage1 else ROLLOUT
        if run.training and needed not in run.services:
            problem = f"needs a plugin that provides '{needed}'"
            raise run.recipe.error(run.key_of(self, "mode"), problem)
        if run.training and not sampler.trained_schedule.ends_in_prediction:
            problem = "must end in P, for the Predictor to learn"
            raise run.recipe.error(run.key_of(SAMPLER, "schedule"), problem)
        self.student = sampler.denoiser
        self.full = self.student.experts[0]  # of two experts, the one that takes the first step
        if self._regresses and self.student.boundary is not None and not sampler.context_pass:
            problem = "must be true with two experts, for the second to give the Predictor targets"
            raise run.recipe.error(run.key_of(SAMPLER, "context_pass"), problem)
        self._check_blocks(run)
        if self.is_stage1:
            run.note_unused(run.key_of(self, "regression"), "stage 1 has no other loss")
            sampler_keys.note_unused_negative_prompt(run)
        if self.network_options["design"] == "v4":
            run.note_unused(run.key_of(self, "noise_share"), "the design is v4")
        self._check_start(run)
        return {"training_mode": self.options.mode}

    @hookimpl(specname="check", trylast=True)
    def check_pair_before_the_job(self, run: Run) -> None:
        """`fvtrain check` and `submit` never reach `setup`, where a job checks the pair."""
        is_before_a_job = run.training and run.given_world and not run.resuming
        if is_before_a_job and self._is_strict(run) and (path := self._starting_file()):
            pairing.check_if_downloaded(run, path, self.full.role)

    @hookimpl
    def setup(self, run: Run) -> None:
        if not self.role.options.schedule_updates and (updates := exits.expected_updates(run)):
            self.role.schedule_updates = updates
        pair, path = pairing.Pairing(run, self.full.role), self._starting_file()
        metadata = self._metadata(run)
        if not is_dry(run):
            metadata |= pairing.record(pair.fingerprints[:1], pair.source)
        if path and not run.resuming:
            pair.check(path, self._is_strict(run))
        self.student.load()
        build, blocks = self.design.builder(run), self.network_options["source_blocks"]
        with run.random.at("predictor").seeded():
            parts = build(pair.full.blueprint, pair.full.merged(), blocks)
        blueprint, self.frozen = parts.blueprint, parts.from_full
        if path:
            untrained = blueprint.weights or blueprint.module.state_dict()
            blueprint.weights = {name: untrained[name] for name in self.frozen} | read_tensors(path)
            blueprint.source = str(path)
        if self._follows_full():
            blueprint.frozen_dtype = torch.float32
        blueprint.metadata |= metadata
        run.load_role(self.role, blueprint)

    def _follows_full(self) -> bool:
        """Whether Full trains the embeddings that the Predictor holds frozen copies of."""
        full = self.full.role
        if self.run.training:
            return full.parameters.keys() >= {*self.frozen}
        return full.learned and full.metadata["whole"] == "True"

    def _is_strict(self, run: Run) -> bool:
        """Whether to refuse another Full. A stored pair opens, unless `--set` replaces weights."""
        if self.options.allow_other_full:
            return False
        is_stored = not run.training and start_of(run, self.role).layers
        roles = (self.full.role.name, self.full.role.kind, self.role.name)
        weight_keys = [("model",), ("runs",), *(("roles", name) for name in roles)]
        return not is_stored or any(key[2:4] in weight_keys for key in run.recipe.overridden())

    @hookimpl(trylast=True)
    def on_save(self, run: Run) -> None:
        """Record Full's fingerprints anew, as they change while it trains."""
        saved = [tensors for role, tensors in run.weight_files.values() if role is self.full.role]
        if saved:
            fingerprints = [fingerprint(tensors, run.ranks) for tensors in saved]
            self.role.metadata |= pairing.record(fingerprints, f"{run.directory}, step {run.step}")

    @on_export.impl
    def on_export(self, run: Run, export: Export) -> dict[str, Any]:
        """Write the Predictor that goes with the exported Full, unless it is untrained."""
        if path := self._starting_file():
            pair = pairing.Pairing(run, self.full.role)
            metadata = pair.header_for_export(path, export, self._is_strict(run))
            export.files[self.role.name] = "predictor.safetensors"
            weights = export.converted(read_tensors(path))
            write_tensors(export.folder / "predictor.safetensors", weights, metadata)
            export.say("ComfyUI and Self-Forcing know no Predictor; there Full takes every step")
        return {"init": False, "init_step": None} | self.network_options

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
            condition_of(batch),
            lambda purpose: batch.normal(purpose, shape_of(batch)),
            sampler.default_schedule,
        )

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor] | None:
        if not self._regresses:
            return None
        _ = batch.sample  # making the sample gathers the errors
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
        """Copy Full's embeddings. Both models are sharded alike, so nothing is gathered."""
        if role is not self.full.role:
            return
        for name in self.frozen:
            if name in role.parameters:
                local(self.role.module.get_parameter(name)).copy_(local(role.parameters[name]))

    @hookimpl
    def after_step(self, run: Run) -> None:
        run.metrics["training_mode"] = self.options.mode
        run.metrics |= {name: run.metrics.get(source, 0.0) for name, source in LOG_NAMES.items()}
        if not self.is_stage1:
            self.exit_counts.add(run.get(ROLLOUT).student_exit(run))
            run.metrics |= self.exit_counts.metrics()

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return asdict(self.exit_counts)

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.exit_counts = exits.ExitCounts(**state)

    def _starting_file(self) -> Path | None:
        """The Predictor of the stored run that is opened, or else `init`."""
        if is_dry(self.run):
            return None
        if stored := start_of(self.run, self.role).layers:
            return stored[-1].path
        return self.options.init.path if self.options.init else None

    def _check_blocks(self, run: Run) -> None:
        depth = architecture_of(run, self.full.role, ".".join(run.key_of(self))).depth
        key, blocks = run.key_of(self, "source_blocks"), self.options.source_blocks
        if not run.recipe.is_own(key):
            blocks = self.network_options["source_blocks"]
        if blocks != sorted(set(blocks)) or blocks[-1] >= depth:
            raise run.recipe.error(key, f"must rise, and stay below {depth}")
        self.design.builder(run)  # refuses a family that cannot build this design

    def _check_start(self, run: Run) -> None:
        path, expected = self._starting_file(), self.options.init_step
        if path is None:
            if run.training and not self.is_stage1 and "init" not in self.options.model_fields_set:
                raise UsageError(
                    "stage 2 needs a trained Predictor: pass --from with a run of "
                    "predictor_v4_stage1. If you mean to start from an untrained one, "
                    f"--set {'.'.join(run.key_of(self, 'init'))}=false"
                )
            if not is_dry(run):
                run.note_unused(run.key_of(self, "init_step"), "the Predictor starts untrained")
            return
        header.check_timesteps(path, sampler_of(run).timesteps)
        is_past_init = start_of(run, self.role).layers and (run.resuming or not run.training)
        if expected is not None and not is_past_init:
            header.check_step(path, expected)

    def _metadata(self, run: Run) -> dict[str, str]:
        trained, ema = sampler_of(run).sampler.trained_schedule, run.find(EMA)
        exit_names = [
            f"{'P' if trained.until(step).ends_in_prediction else 'F'}{step}"
            for step in trained.steps
            if step > 0 or self.trains_full
        ]
        return header.record(self.network_options, sampler_of(run).timesteps) | {
            "training_mode": self.options.mode,
            "rollout": "_".join(exit_names),
            "ema_decay": json.dumps(ema.decay if ema else None),
        }
