"""What the sampler keeps of a step, a chunk and a stream, and what it asks of a Predictor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fvtrain_plugins.model import flow
from fvtrain_plugins.model.causal import Features, KvCache
from fvtrain_plugins.model.expert import Expert
from fvtrain_plugins.protocols.condition import Condition


class Estimate(NamedTuple):
    """The input and the result of a Full step."""

    noisy: Tensor
    timestep: float
    x0: Tensor

    @property
    def noise(self) -> Tensor:
        """The noise that `noisy` and `x0` imply. At the first step, it is the drawn noise."""
        return torch.lerp(self.x0.detach(), self.noisy, flow.MAX_TIMESTEP / self.timestep)

    def first_rows(self, rows: int) -> "Estimate":
        return Estimate(self.noisy[:rows], self.timestep, self.x0[:rows])


@dataclass(kw_only=True)
class Step:
    """The input of one denoising step of one chunk."""

    index: int
    noisy: Tensor
    timesteps: Tensor
    condition: Condition
    cache: KvCache | None  # of this step's expert
    caches: Mapping[Expert, KvCache]
    last_full: Estimate | None  # this chunk's latest F
    last_frame: Tensor | None = None  # [B, C, 1, H, W], as the previous chunk was cached


Observer = Callable[[Step, Tensor], None]  # called with each step and its x0


class Predictor(Protocol):
    """The network that takes a schedule's P steps."""

    @property
    def sees_previous(self) -> bool:
        """Whether it reads the previous chunk's hidden states. If not, context passes end early."""

    @property
    def target_experts(self) -> Sequence[Expert]:
        """The experts that make its targets in the current rollout, and so need a cache too."""

    def predict(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        """Improve `x0`, given the hidden states of the latest F and of the previous chunk."""


@dataclass
class OpenChunk:
    """A chunk that is being denoised. Rows that exit early are cut off the end of its tensors."""

    condition: Condition
    noises: dict[int, Tensor]  # by step
    noisy: Tensor
    previous: Tensor | None  # the previous chunk's hidden states
    last_full: Estimate | None = None
    features: Features | None = None  # of the latest F
    kept: dict[Expert, Features] = field(default_factory=dict)  # as in `FinishedChunk`
    exited: list[Tensor] = field(default_factory=list)  # the results of the rows that were cut off

    def exit_rows(self, x0: Tensor, rows: int) -> Tensor:
        """Let all but the first `rows` samples exit with `x0`. Return the others' x0."""
        assert self.last_full is not None
        self.exited.insert(0, x0[rows:])
        self.noisy, self.last_full = self.noisy[:rows], self.last_full.first_rows(rows)
        self.noises = {index: noise[:rows] for index, noise in self.noises.items()}
        self.condition = self.condition.rows(slice(rows))
        self.previous = None if self.previous is None else self.previous[:rows]
        return x0[:rows]


@dataclass
class FinishedChunk:
    """A chunk that awaits its context pass, which is run only if another chunk follows."""

    context: Tensor
    condition: Condition
    # The features that later chunks may pass gradient to, by the expert that made them.
    with_gradient: dict[Expert, Features]
    # Without a context pass, the features of each expert's last F are cached instead.
    kept: dict[Expert, Features] = field(default_factory=dict)


@dataclass
class Stream:
    """The state of a causal video. Pass it to `Sampler.stream` again to continue that video."""

    frames: int = 0
    caches: dict[Expert, KvCache] = field(default_factory=dict)
    finished: FinishedChunk | None = None
    previous: Tensor | None = None  # the last cached chunk's hidden states, for the Predictor
    last_frame: Tensor | None = None  # that chunk's last latent frame, for the Predictor too

    def detach(self) -> None:
        """Cut the gradient to everything that has been sampled so far."""
        for cache in self.caches.values():
            cache.detach()
        if self.finished:
            self.finished = replace(self.finished, with_gradient={})
