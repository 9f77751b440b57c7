"""The sampling loop of training, validation, `sample` and `eval`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from fvtrain import UsageError
from fvtrain_plugins.model import flow
from fvtrain_plugins.model.causal import Cache, Causal, Features, KeyValue, KvCache
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.expert import Expert
from fvtrain_plugins.model.past import Past
from fvtrain_plugins.model.rolling_cache import RollingCache
from fvtrain_plugins.model.schedule import SKIP, Schedule, taken
from fvtrain_plugins.protocols.condition import Condition

Noise = Callable[[str], Tensor]  # for a purpose, [B, C, F, H, W]


class Estimate(NamedTuple):
    """What a Full step was given, and what it made of that."""

    noisy: Tensor
    timestep: float
    x0: Tensor

    @property
    def noise(self) -> Tensor:
        """What its input holds besides its x0. At the first step, the very noise drawn."""
        return torch.lerp(self.x0.detach(), self.noisy, flow.MAX_TIMESTEP / self.timestep)

    def first_rows(self, rows: int) -> "Estimate":
        return Estimate(self.noisy[:rows], self.timestep, self.x0[:rows])


@dataclass
class Step:
    """The input of one denoising step of one chunk."""

    index: int
    noisy: Tensor
    timesteps: Tensor
    text: Tensor
    cache: KvCache | None
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    given: Tensor | None = None
    last_full: Estimate | None = None  # of this chunk's latest F
    caches: Mapping[Expert, KvCache] = field(default_factory=dict)  # `cache` is one of these

    @property
    def condition(self) -> Condition:
        return Condition(self.text, self.extras, self.given)


Observer = Callable[[Step, Tensor], None]  # it gets each step, and that step's x0


class Predictor(Protocol):
    def __call__(self, step: Step, x0: Tensor, anchor: Tensor, previous: Tensor | None) -> Tensor:
        """A new x0 from the last one, the latest F's hidden states and the previous chunk's."""


@dataclass
class Finished:
    """A chunk that awaits its context pass, which is run only if another chunk follows."""

    context: Tensor
    condition: Condition
    # The features whose gradient later chunks may reach, by the expert that made them.
    with_gradient: dict[Expert, Features]
    # Where there is no context pass: what each expert's last F left, to be cached in its place.
    kept: dict[Expert, Features] = field(default_factory=dict)


class _Chunk(NamedTuple):
    x0: Tensor
    features: Features | None  # of its last F
    kept: dict[Expert, Features]


@dataclass
class Stream:
    """How far a causal video has come. Give it to `Sampler.stream` again for more of that video."""

    frames: int = 0
    caches: dict[Expert, KvCache] = field(default_factory=dict)
    finished: Finished | None = None
    previous: Tensor | None = None  # the last cached chunk's hidden states, for the Predictor

    def detach(self) -> None:
        """Make all that has been sampled a constant."""
        for cache in self.caches.values():
            cache.detach()
        if self.finished:
            self.finished = replace(self.finished, with_gradient={})


@dataclass(frozen=True)
class Sampler:
    """Its methods take a `Schedule` as text."""

    denoiser: Denoiser
    timesteps: Sequence[float]
    solver: Literal["renoise", "euler"] = "renoise"
    guidance: flow.Guidance = 1.0
    causal: Causal | None = None
    context_noise: float = 0.0
    predictor: Predictor | None = None
    make_cache: Callable[[Causal], KvCache] | None = None  # None: whichever is cheaper
    schedule: str | None = None  # the one that it is trained for, if not the default
    context_pass: bool = True  # False caches the keys and values of each chunk's last F
    # If not, the context pass stops a little sooner. Asked late, as a starting file may decide it.
    predictor_sees_previous: Callable[[], bool] = field(default=lambda: True, compare=False)
    # The experts that are asked for the Predictor's targets, and so need the history as well.
    predictor_asks: Callable[[], Sequence[Expert]] = field(default=tuple, compare=False)

    def __post_init__(self) -> None:
        self.denoiser.check_guidance(self.guidance)

    @property
    def default_schedule(self) -> str:
        return self.schedule or "F" + ("P" if self.predictor else "F") * (len(self.timesteps) - 1)

    @property
    def full_schedule(self) -> str:
        return "F" * len(self.timesteps)

    @property
    def usual_schedules(self) -> list[str]:
        """Those to compare. A Predictor has to beat skipping steps, which needs no training."""
        skipping = ["F" + SKIP * (len(self.timesteps) - 2) + "F"] if self.predictor else []
        return list(dict.fromkeys([self.full_schedule, self.default_schedule, *skipping, "F"]))

    def check_schedule(self, schedule: str) -> None:
        self.parse(schedule)

    def parse(self, schedule: str) -> Schedule:
        """Refuses a schedule that this sampler cannot run."""
        parsed, subject = (
            Schedule.parse(schedule, len(self.timesteps)),
            f"the schedule '{schedule}'",
        )
        if parsed.predicts and self.predictor is None:
            raise UsageError(f"{subject} needs a Predictor, and this model has none")
        if parsed.first != parsed.later:
            if self.causal is None:
                raise UsageError(f"{subject} needs chunks, and this model is bidirectional")
            if not self.context_pass and self.denoiser.boundary is not None:
                raise UsageError(f"with two experts, {subject} needs the context pass")
        return parsed

    def generate(
        self,
        text: Condition | Tensor,
        noise: Noise,
        schedule: str,
        *,
        negative: Tensor | None = None,
        rows: Sequence[int] | None = None,
        history_gradient: bool = False,
        observe: Observer | None = None,
    ) -> Tensor:
        """Latents [B, C, F, H, W]: the chunks of `stream`, joined."""
        chunks = list(
            self.stream(
                text,
                noise,
                schedule,
                negative=negative,
                rows=rows,
                history_gradient=history_gradient,
                observe=observe,
            )
        )
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=2)

    def stream(
        self,
        text: Condition | Tensor,
        noise: Noise,
        schedule: str,
        state: Stream | None = None,
        *,
        negative: Tensor | None = None,
        rows: Sequence[int] | None = None,
        history_gradient: bool = False,
        observe: Observer | None = None,
    ) -> Iterator[Tensor]:
        """Chunks of latents, for as many frames as `noise` has. A bidirectional video is one chunk.

        With the `state` of an earlier call it goes on from there, under this call's text. `noise`
        is then for the new frames alone, and the condition's frames count from the video's first.

        Where gradient is enabled, it covers the last F and the P steps after it. Only the first
        `rows[i]` samples take step i: that batches unguided rollouts with different exits.
        """
        parsed, condition = self.parse(schedule), self._with_branches(text, negative)
        drawn = parsed.steps if self.solver == "renoise" else [0]
        noises = {index: noise(f"noise.{index}") for index in drawn}
        if self.causal is None:
            if state is not None:
                raise UsageError("only a causal sampler can carry a stream on")
            yield self._denoise(condition, noises, parsed.first, rows, Stream(), observe).x0
            return

        size, frames = self.causal.chunk_frames, noises[0].shape[2]
        if frames % size:
            raise UsageError(f"chunks of {size} do not divide {frames} latent frames")
        state = state or Stream()
        self._open(state, parsed, self.causal, frames, history_gradient)
        context_noise = noise("noise.context") if self.context_noise else None
        needs_hidden_states = "P" in parsed.later and self.predictor_sees_previous()
        for start in range(0, frames, size):
            self._cache_finished(state, needs_hidden_states)
            if start == 0:
                state.detach()  # since an earlier call, the text or the weights may have changed
            own = condition.frames(state.frames, state.frames + size)
            own_noises = {index: draw[:, :, start : start + size] for index, draw in noises.items()}
            letters = parsed.later if state.frames else parsed.first
            x0, features, kept = self._denoise(own, own_noises, letters, rows, state, observe)

            context = x0.detach()
            if context_noise is not None:
                own_noise = context_noise[:, :, start : start + size]
                context = flow.add_noise(context, own_noise, self.context_noise)
            last_full = self.denoiser.at(self.timesteps[letters.rindex("F")])
            linked = (
                {last_full: features} if history_gradient and features and features.layers else {}
            )
            state.finished = Finished(context, own, linked, kept)
            state.frames += size
            yield x0

    def recached(
        self,
        past: Past,
        text: Condition | Tensor,
        noise: Noise,
        schedule: str,
        *,
        negative: Tensor | None = None,
    ) -> Stream:
        """A stream that goes on from `past`, with caches that are built afresh under `text`.

        The chunks that the next one sees take the context pass again, the oldest first and each at
        its own position. Each sees only those of them that its own window holds.
        """
        if not self.context_pass:
            raise UsageError("a cache cannot be built again for a model that has no context pass")
        condition, size = self._with_branches(text, negative), past.causal.chunk_frames
        experts = self._experts_of(self.parse(schedule), past.frames)
        state = Stream(past.frames, {expert: Cache(past.causal) for expert in experts})
        for first, context in past.to_cache().items():
            self._cache_finished(state, whole=False)
            for cache in state.caches.values():
                cache.start = first
            if self.context_noise:
                drawn = noise(f"noise.context.{first}")[:, :, :size]
                context = flow.add_noise(context, drawn, self.context_noise)
            state.finished = Finished(context, condition.frames(first, first + size), {})
        return state

    def _with_branches(self, text: Condition | Tensor, negative: Tensor | None) -> Condition:
        condition = Condition.of(text)
        if self.guidance == 1:
            return condition
        if negative is None:
            raise UsageError("a sampler with guidance needs the `negative` text")
        return Condition.cat([condition, condition.unconditional(negative)])

    def _experts_of(self, schedule: Schedule, frames: int) -> list[Expert]:
        """Those that need a cache from frame `frames` on, the first step's first."""
        called = [
            self.denoiser.at(timestep)
            for letters in (schedule[1:] if frames else schedule)
            for letter, timestep in zip(letters, self.timesteps, strict=False)
            if letter == "F"
        ]
        return list(dict.fromkeys([*called, *(self.predictor_asks() if schedule.predicts else ())]))

    def _cache(self, causal: Causal, frames: int, history_gradient: bool) -> KvCache:
        if self.make_cache:
            return self.make_cache(causal)
        # A window overwrites frames, so each call with gradient would need a copy of its own.
        if history_gradient or (causal.window is not None and torch.is_grad_enabled()):
            return Cache(causal)
        return RollingCache(causal, frames)

    def _open(
        self, state: Stream, schedule: Schedule, causal: Causal, frames: int, history_gradient: bool
    ) -> None:
        """Give `state` a cache that suits this call, for each expert that the schedule calls."""
        experts = self._experts_of(schedule, state.frames)
        if not state.frames and not state.caches:
            state.caches = {each: self._cache(causal, frames, history_gradient) for each in experts}
        elif absent := [expert.role.name for expert in experts if expert not in state.caches]:
            raise UsageError(f"'{absent[0]}' has not seen the earlier chunks of this stream")
        if history_gradient:
            for expert, cache in state.caches.items():
                if isinstance(cache, RollingCache):
                    state.caches[expert] = cache.immutable()

    def _cache_finished(self, state: Stream, whole: bool) -> None:
        finished = state.finished
        if finished is None:
            return
        for expert, cache in state.caches.items():
            has_predictor = expert is self.denoiser.experts[0]
            if self.context_pass:
                seen = self._run_context_pass(expert, cache, finished, whole and has_predictor)
            elif expert in finished.kept:
                seen = finished.kept[expert]
            else:
                raise UsageError(f"'{expert.role.name}' took no step, so it needs a context pass")
            cache.append(_with_gradient_of(seen.layers, finished.with_gradient.get(expert)))
            if has_predictor:
                state.previous = seen.hidden
        state.finished = None

    def _run_context_pass(
        self, expert: Expert, cache: KvCache, finished: Finished, whole: bool
    ) -> Features:
        """Unless `whole`, it stops at the last layer's keys and values."""
        context = self._per_branch(finished.context)
        timesteps = torch.full((len(context),), float(self.context_noise), device=context.device)
        with torch.no_grad():
            expert.conditioned(
                context, timesteps, finished.condition, cache=cache, keys_only=not whole
            )
        return cache.take_features()

    def _denoise(
        self,
        condition: Condition,
        noises: dict[int, Tensor],
        letters: str,
        rows: Sequence[int] | None,
        state: Stream,
        observe: Observer | None,
    ) -> _Chunk:
        learning, last_full, steps = torch.is_grad_enabled(), letters.rindex("F"), taken(letters)
        noisy, previous, features, estimate = noises[0], state.previous, None, None
        exited: list[Tensor] = []
        kept: dict[Expert, Features] = {}
        for index, following in zip_longest(steps, steps[1:]):
            timestep = self.timesteps[index]
            # The Predictor is cut from the first step's expert, and reads that one's cache.
            expert = self.denoiser.at(timestep if letters[index] == "F" else self.timesteps[0])
            cache = state.caches.get(expert)
            timesteps = torch.full((len(condition),), timestep, device=noisy.device)
            shown = condition.text, cache, condition.extras, condition.given
            step = Step(index, noisy, timesteps, *shown, estimate, state.caches)
            if letters[index] == "F":
                learns = learning and index == last_full and expert.role.trainable
                with torch.set_grad_enabled(learns):
                    x0 = flow.to_x0(noisy, self._velocity(expert, step), timestep)
                estimate = Estimate(noisy, timestep, x0)
                features = cache.take_features() if cache else None
                if features and not self.context_pass:
                    kept[expert] = _copied(features, kept.get(expert))
                if features and not learns:  # no gradient can need its keys and values
                    features = Features(features.hidden, [])
            else:
                assert self.predictor is not None and features is not None
                with torch.set_grad_enabled(learning and index > last_full):
                    x0 = self.predictor(step, x0, features.hidden[: len(x0)], previous)
            if condition.given is not None:
                x0 = condition.rows(slice(len(x0))).with_given(x0)
            if observe:
                observe(step, x0)
            if following is None:
                break

            if rows and (left := rows[following]) < len(x0):
                assert estimate is not None
                exited.insert(0, x0[left:])
                x0, noisy, estimate = x0[:left], noisy[:left], estimate.first_rows(left)
                noises = {index: draw[:left] for index, draw in noises.items()}
                condition = condition.rows(slice(left))
                previous = None if previous is None else previous[:left]
            if self.solver == "euler":
                noisy = torch.lerp(x0.detach(), noisy, self.timesteps[following] / timestep)
            else:
                noisy = flow.add_noise(x0.detach(), noises[following], self.timesteps[following])
        if exited:
            x0 = torch.cat([x0, *exited])
        return _Chunk(x0, features, kept)

    def _velocity(self, expert: Expert, step: Step) -> Tensor:
        noisy = self._per_branch(step.noisy)
        velocity = expert(noisy, step.timesteps, step.condition, cache=step.cache)
        if self.guidance == 1:
            return velocity
        conditional, unconditional = velocity.chunk(2)
        scale = self.denoiser.guidance_at(self.timesteps[step.index], self.guidance)
        return flow.guided(conditional, unconditional, scale)

    def _per_branch(self, latents: Tensor) -> Tensor:
        return latents if self.guidance == 1 else torch.cat([latents, latents])


def spaced_timesteps(steps: int | list[float], shift: float) -> list[float]:
    if isinstance(steps, int):
        steps = [flow.MAX_TIMESTEP * (steps - index) / steps for index in range(steps)]
    return [flow.shifted(step, shift) for step in steps]


def _with_gradient_of(layers: list[KeyValue], exit_call: Features | None) -> list[KeyValue]:
    """The context pass's values, with the gradient of the exit call's keys and values."""
    if exit_call is None:
        return layers
    return [
        (key + (live_key - live_key.detach()), value + (live_value - live_value.detach()))
        for (key, value), (live_key, live_value) in zip(layers, exit_call.layers, strict=True)
    ]


def _copied(features: Features, earlier: Features | None) -> Features:
    """Constants that no later call overwrites. Rows that have exited keep their `earlier` ones."""

    def joined(new: Tensor, old: Tensor) -> Tensor:
        return torch.cat([new.detach(), old[len(new) :].detach()])

    earlier = earlier or features
    return Features(
        joined(features.hidden, earlier.hidden),
        [
            (joined(key, old_key), joined(value, old_value))
            for (key, value), (old_key, old_value) in zip(
                features.layers, earlier.layers, strict=True
            )
        ],
    )
