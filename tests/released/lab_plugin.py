"""A lab's plugin, as it was written against the release. It must never need a change."""

import torch
from fvtrain_plugins.models import flow
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.models.family import family_of

from fvtrain import Blueprint, Options, hookimpl, save_weights
from fvtrain_plugins.sampling.plugin import sampler_of


class Anchor:
    """Pulls samples towards a frozen model's estimate, and trains a probe on them."""

    needs = ("sample", "sampler")
    provides = ("adapter.anchor",)

    class Options(Options):
        weight: float = 0.5

    def __init__(self, options):
        self.options = options
        self.seen = 0

    @hookimpl
    def configure(self, run):
        self.reference = Denoiser(run, "reference", trainable=False)
        self.probe = run.declare_role("probe", trainable=True)

    def adapt(self, run, role, blueprint):
        if role.name == "reference":
            blueprint.weights["proj_out.bias"] = blueprint.weights["proj_out.bias"] * 2

    @hookimpl
    def setup(self, run):
        self.reference.load()
        with run.random.at("probe").seeded():
            run.load_role(self.probe, Blueprint(torch.nn.Linear(4, 1)))

    @hookimpl
    def critic_loss(self, batch):
        return {"probe_loss": (self.probe.module(batch.sample) - 1).square().mean()}

    @hookimpl
    def student_loss(self, run, batch):
        timestep = sampler_of(run).timesteps[-1]
        with torch.no_grad():
            noise = batch.normal("anchor", family_of(run).latent_shape)
            noisy = flow.add_noise(batch.sample, noise, timestep)
            timesteps = flow.as_timesteps([timestep] * len(batch), noisy)
            velocity = self.reference.at(timestep)(noisy, timesteps, batch.data["text"])
        error = batch.sample - flow.to_x0(noisy, velocity, timestep)
        self.seen += len(batch)
        return {"anchor_loss": self.options.weight * error.square().mean()}

    @hookimpl
    def after_step(self, run):
        run.metrics["seen"] = self.seen
        run.metrics["ema_roles"] = len(run.services["ema"].started())

    @hookimpl
    def on_save(self, run, directory):
        save_weights(run, self.probe, self.probe.weights, directory / "probe_copy.safetensors")

    @hookimpl
    def state_dict(self):
        return {"seen": self.seen}

    @hookimpl
    def load_state_dict(self, state):
        self.seen = state["seen"]
