"""The denoiser of a role: one network, or two experts that a timestep chooses between."""

import json
from typing import Protocol

from torch import Tensor

from fvtrain import Batch, Role, Run, Service, UsageError
from fvtrain.roles.role import Phase
from fvtrain_plugins.model.expert import Expert
from fvtrain_plugins.model.flow import Guidance, Quantile
from fvtrain_plugins.weights.loading import load_role


class Denoiser:
    """Build one in `configure`, which declares its roles, and `load` it in `setup`.

    Plugins that ask for the same name share the model. `updates` and `learns_in` are as in
    `run.declare_role`.
    """

    def __init__(
        self,
        run: Run,
        name: str,
        *,
        trainable: bool,
        updates: int | None = None,
        learns_in: Phase | None = None,
    ) -> None:
        self.run, self.name = run, name
        self.updates = run.settings.run.steps if updates is None else updates
        self.boundary: float | None = None
        self.experts: list[Expert] = []  # the high-noise one first
        self._request = {"trainable": trainable, "updates": self.updates, "learns_in": learns_in}
        if first := Denoiser.find(run, name):
            self._share_with(first)
            return
        parts = {name: True}
        mixture = run.find(EXPERTS)
        if mixture and mixture.splits(name):
            self.boundary, parts = mixture.boundary, mixture.parts(name)
        for part, may_learn in parts.items():
            learns = trainable and may_learn
            role = run.declare_role(
                part, trainable=learns, kind=name, updates=updates, learns_in=learns_in
            )
            self.experts.append(Expert(run, role))
        run.provide(_service(name), self)

    @staticmethod
    def find(run: Run, name: str) -> "Denoiser | None":
        """Return the denoiser of that name, if a plugin has built it. By `check`, all are built."""
        return run.find(_service(name))

    @staticmethod
    def all_of(run: Run) -> list["Denoiser"]:
        return [service for service in run.services.values() if isinstance(service, Denoiser)]

    @staticmethod
    def roles_of(run: Run) -> list[Role]:
        return [expert.role for denoiser in Denoiser.all_of(run) for expert in denoiser.experts]

    def at(self, timestep: float) -> Expert:
        """Return the expert for `timestep`. The boundary itself is the high-noise expert's."""
        if self.boundary is None:
            return self.experts[0]
        high_noise, low_noise = self.experts
        return high_noise if timestep >= self.boundary else low_noise

    def guidance_at(self, timestep: float, guidance: Guidance) -> float:
        """Return the guidance scale of the expert for `timestep`."""
        if not isinstance(guidance, tuple):
            return guidance
        self.check_guidance(guidance)
        return guidance[self.experts.index(self.at(timestep))]

    def check_guidance(self, guidance: Guidance, key: tuple[str, ...] = ()) -> None:
        """Refuse two scales for one network. `key` is where the recipe gives them."""
        if isinstance(guidance, tuple) and self.boundary is None:
            problem = (
                f"the guidance {list(guidance)} is for two experts, and '{self.name}' is one "
                "network; give one number, or split it with plugins.moe_boundary"
            )
            raise self.run.recipe.error(key, problem) if key else UsageError(problem)

    def load(self) -> None:
        """Load the weights, unless another plugin has done so."""
        for expert in self.experts:
            load_role(self.run, expert.role)

    def paired_with(self, other: "Denoiser") -> dict[Role, dict[str, tuple[Tensor, Tensor]]]:
        """For each role here, pair every weight that it trains with `other`'s, once both load.

        A layer that a plugin has added to this model alone, such as VSA's gate, is left out.
        """
        subject = f"the weights of '{self.name}' and '{other.name}' cannot be paired"
        if len(self.experts) != len(other.experts):
            raise UsageError(f"{subject}, as only one of them is split into two experts")
        if not any(expert.role.trainable for expert in self.experts):
            raise UsageError(f"{subject}, as '{self.name}' does not learn")
        pairs = {}
        for expert, partner in zip(self.experts, other.experts, strict=True):
            ours, theirs = expert.trained_weights, partner.trained_weights
            added = json.loads(expert.role.metadata.get("added", "[]"))
            names = [name for name in ours if name in theirs or name not in added]
            for name in names:
                if name not in theirs or theirs[name].shape != ours[name].shape:
                    raise UsageError(
                        f"{subject}, as '{partner.role.name}' trains no {name} of shape "
                        f"{list(ours[name].shape)}. They need one architecture, and a LoRA on "
                        "both or on neither"
                    )
            pairs[expert.role] = {name: (ours[name], theirs[name]) for name in names}
        return pairs

    def expect(self, quantile: Quantile) -> None:
        """In `check`: declare the training timesteps, to plan each expert's share of updates."""
        if self.boundary is None:
            return
        low = self.share_below(quantile)
        self.run.get(EXPERTS).refuse_starved(self, (1 - low, low))
        both_learn = all(expert.role.trainable for expert in self.experts)
        for expert, share in zip(self.experts, (1 - low, low), strict=True):
            if both_learn:
                expert.share = share
            else:
                expert.share = 1.0 if expert.role.trainable else 0.0
            planned = max(1, round(self.updates * expert.share))
            expert.role.schedule_updates = expert.role.options.schedule_updates or planned

    def share_below(self, quantile: Quantile) -> float:
        """Return the share of draws that go to the low-noise expert, found by bisection."""
        assert self.boundary is not None
        below, above = 0.0, 1.0
        for _ in range(50):
            middle = (below + above) / 2
            if quantile(middle) < self.boundary:
                below = middle
            else:
                above = middle
        return above

    def draw_timesteps(
        self, batch: Batch, purpose: str, quantile: Quantile, count: int = 1
    ) -> list[list[float]]:
        """Draw `count` timesteps per sample. Those of one update all go to the same expert."""
        first, last = 0.0, 1.0
        if self.boundary is not None:
            split = self.share_below(quantile)
            high_learns, low_learns = (expert.role.trainable for expert in self.experts)
            is_low = batch.shared.at(purpose, "side").uniform() < split
            if high_learns != low_learns:
                is_low = low_learns
            first, last = (0.0, split - 2**-50) if is_low else (split, 1.0)
        draws = zip(*(batch.uniform(f"{purpose}.{n}") for n in range(count)), strict=True)
        return [[quantile(first + (last - first) * draw) for draw in row] for row in draws]

    def _share_with(self, first: "Denoiser") -> None:
        if first._request != self._request:
            raise UsageError(
                f"two plugins ask for the denoiser '{self.name}' in different ways: "
                f"{first._request} and {self._request}. teacher_of(run) and critic_of(run) "
                "ask alike"
            )
        self.boundary, self.experts = first.boundary, first.experts


class ExpertsService(Protocol):
    boundary: float  # a timestep
    ratio: float  # the same, as a share of 1000

    def splits(self, name: str) -> bool: ...

    def parts(self, name: str) -> dict[str, bool]:
        """Map each expert's role name to whether it may be trained."""

    def refuse_starved(self, denoiser: Denoiser, shares: tuple[float, float]) -> None: ...


EXPERTS = Service[ExpertsService]("experts")


def _service(name: str) -> Service[Denoiser]:
    return Service(f"denoiser.{name}")


def teacher_of(run: Run) -> Denoiser:
    """The shared, frozen teacher. Call this in `configure`, and `load` it in `setup`."""
    Denoiser(run, "teacher", trainable=False)
    return run.get(_service("teacher"))


def critic_of(run: Run) -> Denoiser:
    """The critic that all plugins share. Only the critic's updates train it, if a step has any."""
    options = run.settings.run
    updates = options.steps * max(1, options.critic_updates)
    phase: Phase = "critic" if options.critic_updates else "student"
    Denoiser(run, "critic", trainable=True, updates=updates, learns_in=phase)
    return run.get(_service("critic"))
