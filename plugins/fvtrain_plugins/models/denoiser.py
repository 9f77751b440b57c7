"""The denoiser of a role: one network, or two experts that a timestep chooses between."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fvtrain import Batch, Blueprint, Role, Run
from fvtrain_plugins.weights.loading import load_start, prepare_role

# The timestep below which a given share of all draws falls. It never decreases.
Quantile = Callable[[float], float]


def call_model(run: Run, role: Role, *inputs: Any, **extras: Any) -> Any:
    """Call a role's module where the profiler and the performance monitor see it."""
    if monitor := run.services.get("monitor"):
        monitor.count(role, inputs, extras)
    with run.region(f"{role.name}.forward"):
        return role.module(*inputs, **extras)


@dataclass(eq=False)
class Expert:
    run: Run
    role: Role
    # Arguments of every call, such as a LoRA adapter's name. Roles may share one module.
    extras: dict[str, Any] = field(default_factory=dict)
    share: float = 1.0  # of the denoiser's updates

    def __call__(self, latents: Tensor, timesteps: Tensor, text: Tensor, **extras: Any) -> Tensor:
        """The velocity, in fp32."""
        velocity: Tensor = self.forward(latents, timesteps, text, **extras)
        return velocity.float()

    def forward(self, *inputs: Tensor, **extras: Any) -> Any:
        given = {name: value for name, value in extras.items() if value is not None}
        return call_model(self.run, self.role, *inputs, **given, **self.extras)


class Denoiser:
    """Build one in `configure`, which declares its roles, and `load` it in `setup`."""

    def __init__(self, run: Run, name: str, *, trainable: bool, updates: int | None = None) -> None:
        self.run, self.name = run, name
        self.updates = run.settings.run.steps if updates is None else updates
        self.boundary: float | None = None
        parts = {name: True}
        if (mixture := run.services.get("experts")) and mixture.splits(name):
            self.boundary, parts = mixture.boundary, mixture.parts(name)
        self.experts = [
            Expert(
                run,
                run.declare_role(part, trainable=trainable and learns, kind=name, updates=updates),
            )
            for part, learns in parts.items()
        ]
        run.services[f"denoiser.{name}"] = self

    @staticmethod
    def all_of(run: Run) -> list["Denoiser"]:
        return [service for service in run.services.values() if isinstance(service, Denoiser)]

    @staticmethod
    def roles_of(run: Run) -> list[Role]:
        return [expert.role for denoiser in Denoiser.all_of(run) for expert in denoiser.experts]

    def at(self, timestep: float) -> Expert:
        """The high-noise expert, which comes first, owns the boundary itself."""
        return self.experts[self.boundary is not None and timestep < self.boundary]

    def load(self) -> None:
        """Load the weights, unless another plugin has asked already."""
        for role in (expert.role for expert in self.experts if not hasattr(expert.role, "module")):
            if (lora := self.run.services.get("lora")) and lora.adapts(role):
                lora.load(self.run, role)
            else:
                loaded = load_start(self.run, role)
                prepare_role(loaded)
                self.run.load_role(role, loaded.blueprint)

    def expect(self, quantile: Quantile) -> None:
        """Say, in `check`, at which timesteps it learns, to give each expert its share."""
        if self.boundary is None:
            return
        low = self.share_below(quantile)
        learning = [expert for expert in self.experts if expert.role.trainable]
        self.run.services["experts"].refuse_starved(self, (1 - low, low))
        for expert, share in zip(self.experts, (1 - low, low), strict=True):
            expert.share = share if len(learning) == 2 else float(expert.role.trainable)
            planned = max(1, round(self.updates * expert.share))
            expert.role.schedule_updates = expert.role.options.schedule_updates or planned

    def share_below(self, quantile: Quantile) -> float:
        assert self.boundary is not None
        below, above = 0.0, 1.0
        for _ in range(50):
            middle = (below + above) / 2
            below, above = (middle, above) if quantile(middle) < self.boundary else (below, middle)
        return above

    def draw_timesteps(
        self, batch: Batch, purpose: str, quantile: Quantile, count: int = 1
    ) -> list[list[float]]:
        """`count` timesteps per sample. In one update, all fall to the same expert."""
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


def quantile_of(timesteps: list[float]) -> Quantile:
    """The distribution that picks evenly from a list."""
    rising = sorted(timesteps)
    return lambda share: rising[min(int(share * len(rising)), len(rising) - 1)]


def blueprint_of(run: Run, role: Role) -> Blueprint:
    """The family's model for `role`, as changed by the plugins that provide `adapter.*`."""
    return load_start(run, role).blueprint
