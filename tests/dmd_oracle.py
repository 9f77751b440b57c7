"""A step of bidirectional DMD from its formulas, on stock diffusers' models in float64."""

import torch

from causal_oracle import gradient_error, stock_copy, velocity
from helpers import build
from shallow import one_block

SHAPE = (12, 6, 4, 4)
STEPS = [1000, 900, 600, 300]
GUIDANCE = 3
SETTINGS = [
    f"plugins.sampler.steps={STEPS}",
    f"plugins.dmd.guidance={GUIDANCE}",
    "run={global_batch=3, critic_updates=1}",
]


class Oracle:
    """A run whose roles all differ, and a copy of each. Noise levels are σ, as [B, 1, 1, 1, 1]."""

    def __init__(self, *overrides):
        self.run, self.models = build(one_block("dmd"), *SETTINGS, *overrides), {}
        for number, (name, role) in enumerate(self.run.roles.items()):
            role.module.proj_out.weight.data *= 1 + number / 10
            self.models[name] = stock_copy(role.module)

    def at(self, step, phase=-1):
        """Go to that update, as training would."""
        self.run.step = step
        self.batch = self.run.batches(step)[phase][0]
        return self.batch

    def normal(self, purpose):
        return self.batch.normal(purpose, SHAPE).double()

    def levels(self, timesteps):
        return torch.as_tensor(timesteps).double().expand(3).view(-1, 1, 1, 1, 1) / 1000

    def velocity(self, role, noisy, sigma):
        model, text = self.models[role], self.batch.data["text"]
        conditional = velocity(model, noisy, sigma * 1000, text)
        if not role.startswith("teacher"):
            return conditional
        unconditional = velocity(model, noisy, sigma * 1000, 0 * text)
        return (unconditional + GUIDANCE * (conditional - unconditional)).detach()

    def x0(self, role, noisy, sigma):
        return noisy - sigma * self.velocity(role, noisy, sigma)

    def rollout(self, sigmas, euler=False, role=lambda sigma: "student"):
        """The last step's input and x0."""
        noisy = self.normal("noise.0")
        for step, sigma in enumerate(sigmas[:-1]):
            v, then = self.velocity(role(sigma), noisy, sigma).detach(), sigmas[step + 1]
            renoised = (1 - then) * (noisy - sigma * v) + then * self.normal(f"noise.{step + 1}")
            noisy = noisy + (then - sigma) * v if euler else renoised
        return noisy, self.x0(role(sigmas[-1]), noisy, sigmas[-1])

    def on_grid(self, exit_step, **options):
        return self.rollout([self.levels(t) for t in STEPS[: exit_step + 1]], **options)

    def scoring(self):
        """The level and the noise that this update has drawn."""
        noise, timesteps, _ = self.run.services["dmd"].noising(self.batch)
        return self.levels(timesteps), noise.double()

    def direction(self, x, noisy=None, shown=None, critic="critic", teacher="teacher"):
        """DMD's g and ω."""
        sigma, noise = self.scoring()
        noisy = (1 - sigma) * x + sigma * noise if noisy is None else noisy
        real = self.x0(teacher, noisy if shown is None else shown, sigma)
        omega = (x - real).abs().mean((1, 2, 3, 4), keepdim=True)
        return ((self.x0(critic, noisy, sigma) - real) / omega).detach(), omega.detach()

    def critic_errors(self, x):
        sigma, noise = self.scoring()
        noisy = (1 - sigma) * x.detach() + sigma * noise
        return (self.velocity("critic", noisy, sigma) - (noise - x.detach())).square()

    def assert_matches(self, **expected):
        """Compare the update's loss terms, and the gradient of every role."""
        hook = "student_loss" if self.batch.is_student else "critic_loss"
        terms = {n: t for part in self.run.call(hook, batch=self.batch) for n, t in part.items()}
        found = {name: term.double() for name, term in terms.items()}
        torch.testing.assert_close(found, expected, rtol=2e-4, atol=0)
        sum(terms.values()).backward()
        sum(expected.values()).backward()
        for name, role in self.run.roles.items():
            if self.models[name].proj_out.weight.grad is None:
                assert role.module.proj_out.weight.grad is None
            else:
                assert gradient_error(role.module, self.models[name]) < 1e-3, name
            role.module.zero_grad()
            self.models[name].zero_grad()


def pulled(x, direction):
    return (x - (x - direction).detach()).square().mean() / 2
