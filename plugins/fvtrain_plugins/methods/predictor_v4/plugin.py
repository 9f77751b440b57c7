"""The `predictor_v4` plugin. Its trainer extends Self-Forcing (Huang et al., arXiv 2506.08009)."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import (
    Batch,
    Blueprint,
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
from fvtrain_plugins.methods.predictor_v4 import pairing
from fvtrain_plugins.models import flow
from fvtrain_plugins.models.denoiser import call_model
from fvtrain_plugins.models.family import family_of
from fvtrain_plugins.models.stored import read_metadata, read_tensors, stored_path
from fvtrain_plugins.sampling.plugin import sampler_of
from fvtrain_plugins.sampling.sampler import Step
from fvtrain_plugins.weights.loading import Loaded, load_start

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
    needs = ("sampler",)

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
        self.is_stage1 = options.mode == "stage1"
        self.provides = ("predictor", "sample") if self.is_stage1 else ("predictor",)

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
        if sampler.denoiser.boundary is not None or "wan" not in run.plugins:
            raise run.recipe.error(at, "needs a Wan student with one expert")
        needed = "data" if self.is_stage1 else "rollout"
        if run.training and needed not in run.services:
            raise run.recipe.error((*at, "mode"), f"needs a plugin that provides '{needed}'")
        self.full = sampler.denoiser.experts[0]
        layers = run.services["family"].config(run, self.full.role)["num_layers"]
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
        from fvtrain_plugins.methods.predictor_v4.network import EMBEDDINGS, PredictorNetwork

        sampler_of(run).student.load()
        full = load_start(run, self.full.role)
        spare: Any = full.blueprint.module
        with run.random.at("predictor").seeded():
            network = PredictorNetwork(spare, self.options.source_blocks)
        adapted = full.merged()
        weights = network.state_dict()
        for name in (name for name, tensor in weights.items() if tensor.is_meta):
            head, _, rest = name.partition(".")
            index, _, inner = rest.partition(".")
            source = (
                f"blocks.{network.source_blocks[int(index)]}.{inner}" if head == "blocks" else name
            )
            weights[name] = adapted[source]
        self.frozen = [name for name in weights if name.startswith(EMBEDDINGS)]
        if path := self._start(run):
            weights = {name: weights[name] for name in self.frozen} | read_tensors(path)
        blueprint = Blueprint(
            network.to("meta"),
            weights,
            source=str(path),
            blocks=network.blocks,
            exact=[network.condition_embedder.time_embedder],
            frozen_dtype=torch.float32 if self._follows_full() else None,
            metadata=self._metadata(run) | self._pair_with(run, full, path),
        )
        run.load_role(self.role, blueprint)

    def _follows_full(self) -> bool:
        """Whether the embeddings learn, in Full."""
        full = self.full.role
        if self.run.training:
            return full.parameters.keys() >= {*self.frozen}
        return full.learned and "adapter" not in self.full.extras

    def _pair_with(self, run: Run, full: Loaded, start: Path | None) -> dict[str, str]:
        if "sketch" in run.services:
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

    def export(self, run: Run, full: Loaded, path: Path) -> bool:
        """Write the Predictor that goes with `full`, unless it is untrained."""
        start = self._start(run)
        if start is None:
            return False
        header, own = read_metadata(start), pairing.fingerprints_of(run, full)
        if pairing.check_pair(run, start, own, full.blueprint.source):
            known = json.loads(header.get("full_fingerprints", "[]"))
            source = header.get("full_source", full.blueprint.source)
            header |= pairing.record(list(dict.fromkeys([*known, own[0]])), source)
        write_tensors(path, read_tensors(start), header)
        return True

    def weight_keys(self, role: Role) -> list[tuple[str, ...]]:
        """The keys of this plugin's table that name weights for `role`."""
        return [("init",)] if role is self.role and self.options.init else []

    def predict(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        inputs = (step.noisy, step.timesteps, step.text, x0, anchor, previous, step.cache)
        residual: Tensor = call_model(self.run, self.role, *inputs)
        return x0 + residual.float()

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor | None:
        if not self.is_stage1:
            return None
        errors = batch.scratch["predictor_errors"] = []

        def regress(step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
            with torch.no_grad():
                velocity = self.full(step.noisy, step.timesteps, step.text, cache=step.cache)
            # Detached, so that no step is pulled towards a later step's target.
            x0 = self.predict(step, x0.detach(), anchor, previous)
            errors.append(mse_loss(x0, flow.to_x0(step.noisy, velocity, step.timesteps)))
            return x0

        sampler, shape = (
            replace(sampler_of(run).sampler, predictor=regress),
            family_of(run).latent_shape,
        )
        return sampler.generate(
            batch.data["text"],
            lambda purpose: batch.normal(purpose, shape),
            sampler.default_schedule,
        )

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor] | None:
        if not self.is_stage1 or batch.sample is None:
            return None
        return {"predictor_loss": torch.stack(batch.scratch["predictor_errors"]).mean()}

    @hookimpl
    def after_optimizer(self, role: Role) -> None:
        self.on_weights_replaced(role)

    @hookimpl
    def on_weights_replaced(self, role: Role) -> None:
        """Follow Full's embeddings. Both models are sharded alike, so nothing is gathered."""
        if role is self.full.role:
            for name in (name for name in self.frozen if name in role.parameters):
                local(self.role.module.get_parameter(name)).copy_(local(role.parameters[name]))

    @hookimpl
    def after_step(self, run: Run) -> None:
        run.metrics["training_mode"] = self.options.mode
        run.metrics |= {name: run.metrics.get(source, 0.0) for name, source in LOG_NAMES.items()}
        if not self.is_stage1:
            self.exit_counts[run.services["rollout"].student_exit(run)] += 1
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
        if "sketch" in run.services:
            return None
        return stored_path(run, self.role) or (
            self.options.init.path if self.options.init else None
        )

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
        timesteps, ema = sampler_of(run).timesteps, run.services.get("ema")
        exits = range(self.first_exit, len(timesteps))
        config = json.loads(self.full.role.metadata["config"]) | {
            "num_layers": len(self.options.source_blocks)
        }
        return {
            "source_blocks": json.dumps(self.options.source_blocks),
            "timesteps": json.dumps(timesteps),
            "config": json.dumps(config),
            "training_mode": self.options.mode,
            "rollout": "_".join(f"{'P' if step else 'F'}{step}" for step in exits),
            "full_key": self.full.role.metadata["source_key"],
            "ema_decay": json.dumps(ema.options.decay if ema else None),
        }
