"""The `predictor_v4` plugin. Its trainer extends Self-Forcing (Huang et al., arXiv 2506.08009)."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import mse_loss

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
    Export,
    Loaded,
    MakesPredictor,
    Step,
    call_model,
    condition_of,
    dry_run_options,
    family_of,
    flow,
    is_dry,
    load_start,
    on_export,
    read_metadata,
    read_tensors,
    sampler_of,
    shape_of,
    stored_path,
    unsupported,
    weight_options,
)
from fvtrain_plugins.methods.predictor_v4 import pairing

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

    class Options(Options):
        mode: Literal["stage1", "predictor_only", "joint"] = "joint"
        """`stage1` regresses onto a frozen Full; the others use DMD. `joint` trains Full too."""
        source_blocks: list[NonNegativeInt] = Field(min_length=1)
        """The blocks of Full that the Predictor copies, and whose cached history it reads."""
        init: Location | Literal[False] = False
        """A `predictor.safetensors` to start from. False: that of `--from`, or an untrained one."""
        init_step: NonNegativeInt | None = None
        """Refuse an `init` that has not had exactly this many updates."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.trains_full = options.mode == "joint"
        self.first_exit = 0 if self.trains_full else 1
        self.depth = len(options.source_blocks)
        self.is_stage1 = options.mode == "stage1"
        self.provides = (PREDICTOR, SAMPLE) if self.is_stage1 else (PREDICTOR,)

    @hookimpl
    def configure(self, run: Run) -> None:
        steps = len(sampler_of(run).timesteps)
        self.run, self.exit_counts = run, [0] * steps
        share = (steps - 1) / steps if self.trains_full else 1
        self.role = run.declare_role(
            "predictor", trainable=True, updates=share * run.settings.run.steps
        )
        self.role.groups = {"blocks": ["blocks.*"], "fusion_residual": ["fusion.*", "residual.*"]}

    @hookimpl
    def check(self, run: Run) -> dict[str, Any]:
        sampler, at = sampler_of(run).sampler, ("plugins", "predictor_v4")
        if not sampler.causal or len(sampler.timesteps) < 2 or sampler.guidance != 1:
            raise run.recipe.error(
                at, "needs a causal sampler of two or more steps, with no guidance"
            )
        if sampler.denoiser.boundary is not None:
            raise run.recipe.error(at, "needs a student with one expert")
        needed = DATA if self.is_stage1 else ROLLOUT
        if run.training and needed not in run.services:
            raise run.recipe.error((*at, "mode"), f"needs a plugin that provides '{needed}'")
        self.full = sampler.denoiser.experts[0]
        layers = _family(run).describe(run, self.full.role).depth
        blocks = self.options.source_blocks
        if blocks != sorted(set(blocks)) or blocks[-1] >= layers:
            raise run.recipe.error((*at, "source_blocks"), f"must rise, and stay below {layers}")
        if path := self._start(run):
            self._check_start(run, path)
        elif run.training and not self.is_stage1 and "init" not in self.options.model_fields_set:
            run.note("warning: the Predictor starts untrained; pass --from with a run of stage 1")
        return {"training_mode": self.options.mode}

    @hookimpl
    def setup(self, run: Run) -> None:
        sampler_of(run).student.load()
        full, family = load_start(run, self.full.role), _family(run)
        with run.random.at("predictor").seeded():
            parts = family.predictor(full.blueprint, full.merged(), self.options.source_blocks)
        blueprint, self.frozen = parts.blueprint, parts.from_full
        if path := self._start(run):
            untrained = blueprint.weights or blueprint.module.state_dict()
            blueprint.weights = {name: untrained[name] for name in self.frozen} | read_tensors(path)
            blueprint.source = str(path)
        if self._follows_full():
            blueprint.frozen_dtype = torch.float32
        blueprint.metadata |= self._metadata(run) | self._pair_with(run, full, path)
        run.load_role(self.role, blueprint)

    def _follows_full(self) -> bool:
        """Whether the embeddings learn, in Full."""
        full = self.full.role
        if self.run.training:
            return full.parameters.keys() >= {*self.frozen}
        return full.learned and full.metadata["whole"] == "True"

    def _pair_with(self, run: Run, full: Loaded, start: Path | None) -> dict[str, str]:
        if is_dry(run):
            return {}
        own = pairing.fingerprints_of(run, full)
        if start and not run.resuming:
            pairing.check_pair(run, start, own, full.blueprint.source)
        return pairing.record(own[:1], full.blueprint.source)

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
            header = pairing.header_for_export(run, start, load_start(run, self.full.role))
            export.files[self.role.name] = "predictor.safetensors"
            write_tensors(export.folder / "predictor.safetensors", read_tensors(start), header)
        return self.exported_options(run)

    @weight_options.impl
    def weight_options(self, role: Role) -> list[tuple[str, ...]] | None:
        return [("init",)] if role is self.role and self.options.init else None

    @dry_run_options.impl
    def dry_run_options(self) -> dict[str, Any]:
        return {"init": False, "source_blocks": list(range(self.depth))}

    def predict(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        noisy, timesteps = step.condition.as_shown(step.noisy, step.timesteps)
        inputs = (noisy, timesteps, step.text, x0, anchor, previous, step.cache)
        residual = cast(Tensor, call_model(self.run, self.role, *inputs, **step.extras))
        return x0 + residual.float()

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor | None:
        if not self.is_stage1:
            return None
        errors = batch.scratch["predictor_errors"] = []

        def regress(step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
            with torch.no_grad():
                velocity = self.full(step.noisy, step.timesteps, step.condition, cache=step.cache)
            # Detached, so that no step is pulled towards a later step's target.
            x0 = self.predict(step, x0.detach(), anchor, previous)
            if step.condition.given_frames < x0.shape[2]:
                made = step.condition.without_given
                target = flow.to_x0(step.noisy, velocity, step.timesteps)
                errors.append(mse_loss(made(x0), made(target)))
            return x0

        sampler = replace(sampler_of(run).sampler, predictor=regress)
        return sampler.generate(
            condition_of(batch).or_bare_text(),
            lambda purpose: batch.normal(purpose, shape_of(batch)),
            sampler.default_schedule,
        )

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor] | None:
        if not self.is_stage1:
            return None
        _ = batch.sample  # making it leaves the errors
        return {"predictor_loss": torch.stack(batch.scratch["predictor_errors"]).mean()}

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
        if not self.is_stage1:
            self.exit_counts[run.get(ROLLOUT).student_exit(run)] += 1
            for step, count in enumerate(self.exit_counts):
                run.metrics[f"exit_count_{'p' if step else 'f'}{step}"] = count

    @hookimpl
    def state_dict(self) -> dict[str, Any]:
        return {"exit_counts": self.exit_counts}

    @hookimpl
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.exit_counts = state["exit_counts"]

    def exported_options(self, run: Run) -> dict[str, Any]:
        return {"init": False, "init_step": None}

    def _start(self, run: Run) -> Path | None:
        if is_dry(run):
            return None
        if stored := stored_path(run, self.role):
            return stored
        return self.options.init.path if self.options.init else None

    def _check_start(self, run: Run, path: Path) -> None:
        header, timesteps = read_metadata(path), sampler_of(run).timesteps
        if "source_blocks" not in header:
            raise UsageError(f"{path} is not a Predictor that fvtrain saved")
        if (blocks := json.loads(header["source_blocks"])) != self.options.source_blocks:
            raise UsageError(f"{path} has source blocks {blocks}, not {self.options.source_blocks}")
        trained = json.loads(header["timesteps"])
        if [round(t, 2) for t in trained] != [round(t, 2) for t in timesteps]:
            raise UsageError(f"{path} was trained for the timesteps {trained}, not {timesteps}")
        expected, step = self.options.init_step, int(header["predictor_step"])
        is_later = stored_path(run, self.role) and (run.resuming or not run.training)
        if expected not in (None, step) and not is_later:
            raise UsageError(f"{path} is from step {step}, but init_step is {expected}")

    def _metadata(self, run: Run) -> dict[str, str]:
        timesteps, ema = sampler_of(run).timesteps, run.find(EMA)
        exits = range(self.first_exit, len(timesteps))
        return {
            "source_blocks": json.dumps(self.options.source_blocks),
            "timesteps": json.dumps(timesteps),
            "training_mode": self.options.mode,
            "rollout": "_".join(f"{'P' if step else 'F'}{step}" for step in exits),
            "ema_decay": json.dumps(ema.decay if ema else None),
        }


def _family(run: Run) -> MakesPredictor:
    family = family_of(run)
    if not isinstance(family, MakesPredictor):
        raise unsupported(run, MakesPredictor, "plugins.predictor_v4")
    return family
