"""Flow matching (Lipman et al., arXiv 2210.02747), bidirectional or block-causal.

The logit-normal and mode timestep distributions are those of Esser et al. (arXiv 2403.03206).
"""

import math
from statistics import NormalDist
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import mse_loss

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import DATA, SAMPLE, SAMPLER, condition_of, flow, sampler_of
from fvtrain_plugins.methods import sampler_keys

# The options that only one distribution of timesteps reads.
USED_BY = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}


class FlowMatching:
    """Fine-tuning on videos. A causal student gets a timestep per chunk."""

    provides = (SAMPLE,)
    needs = (SAMPLER, DATA)
    reads = ("latents",)

    class Options(Options):
        timesteps: Literal["uniform", "logit_normal", "mode"] = "uniform"
        """The distribution of σ, before the shift."""
        logit_mean: float = 0.0
        """The mean of logit σ, for `logit_normal` timesteps."""
        logit_std: PositiveFloat = 1.0
        """The standard deviation of logit σ, for `logit_normal` timesteps."""
        mode_scale: Annotated[float, Field(ge=-1, le=1.75)] = 1.29
        """Above 0, `mode` timesteps favour the middle of the range; below 0, its ends."""
        shift: flow.Shift = 1.0
        """Moves the drawn timesteps towards noise."""
        target: Literal["velocity", "x0"] = "velocity"
        """Where the error is measured. The network predicts the velocity either way."""
        teacher_forcing: bool = False
        """Show a causal student the clean history, not the noised one."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        if "latents" not in run.get(DATA).fields:
            name = run.key_of(self)[1]
            raise UsageError(f"plugin '{name}' needs videos, but the data holds none")
        if self.options.teacher_forcing:
            sampler_keys.require_chunks(run, run.key_of(self, "teacher_forcing"))
            sampler_keys.refuse_context_noise(run, "teacher forcing")
        sampler_keys.note_unused_negative_prompt(run)
        for key, distribution in USED_BY.items():
            if self.options.timesteps != distribution:
                run.note_unused(run.key_of(self, key), f"timesteps is not '{distribution}'")
        sampler_of(run).student.expect(self.timestep)

    def timestep(self, share: float) -> float:
        options, sigma = self.options, share
        if options.timesteps == "logit_normal" and 0 < share < 1:
            logit = NormalDist(options.logit_mean, options.logit_std).inv_cdf(share)
            sigma = (1 + math.tanh(logit / 2)) / 2
        elif options.timesteps == "mode":
            sigma = share + options.mode_scale * (math.cos(math.pi * share / 2) ** 2 - 1 + share)
        return flow.shifted(sigma * flow.MAX_TIMESTEP, options.shift)

    @hookimpl
    def make_sample(self, run: Run, batch: Batch) -> Tensor:
        student, causal = sampler_of(run).student, sampler_of(run).causal
        clean = batch.data["latents"]
        chunks = clean.shape[2] // causal.chunk_frames if causal else 1
        drawn = student.draw_timesteps(batch, "timestep", self.timestep, chunks)
        timesteps = flow.by_chunk(drawn, causal, like=clean)
        noise = batch.normal("noise", clean.shape[1:])
        noisy = flow.add_noise(clean, noise, timesteps)
        history = clean if self.options.teacher_forcing else None
        expert = student.at(drawn[0][0])
        velocity = expert(noisy, timesteps, condition_of(batch), causal=causal, clean=history)
        batch.scratch["velocity"] = (velocity, noise - clean)
        return flow.to_x0(noisy, velocity, timesteps)

    @hookimpl
    def student_loss(self, batch: Batch) -> dict[str, Tensor]:
        estimate, target = batch.sample, batch.data["latents"]
        if self.options.target == "velocity":
            estimate, target = batch.scratch["velocity"]
        generated = condition_of(batch).without_given
        return {"flow_loss": mse_loss(generated(estimate), generated(target))}
