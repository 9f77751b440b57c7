"""The videos that an evaluation asks for, and how the ranks share them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fvtrain import Run
from fvtrain_plugins.api import family_of, images_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.image_prompts import PromptWithImages, encode_images, read_images
from fvtrain_plugins.data.prompts import padded, without_padding
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.spill import Spill

T = TypeVar("T")
Images = Callable[[int], Tensor]  # a prompt's, by its number: [3, count, H, W]


class Job(NamedTuple):
    """One video. Its noise depends on `seed` and `number` alone."""

    prompt: int
    seed: int | str
    number: int


class SampleSet:
    """Batches are the same at any number of ranks, which take them in turn."""

    def __init__(
        self,
        run: Run,
        prompts: Sequence[str],
        jobs: Sequence[Job],
        batch: int,
        images: Images | None = None,
    ) -> None:
        self.run, self.prompts, self.jobs, self.batch = run, prompts, jobs, batch
        self.images = images
        self.text = Spill()  # by prompt
        self.image_fields: defaultdict[str, Spill] = defaultdict(Spill)  # by name and prompt

    @classmethod
    def cycling(
        cls,
        run: Run,
        prompts: Sequence[str],
        samples: int,
        seed: int,
        batch: int,
        images: Images | None = None,
    ) -> "SampleSet":
        """`samples` videos that go through the prompts again and again."""
        jobs = [Job(number % len(prompts), seed, number) for number in range(samples)]
        return cls(run, prompts, jobs, batch, images)

    def with_other_seeds(self, name: str) -> "SampleSet":
        other = copy(self)
        other.jobs = [job._replace(seed=f"{name}.{job.seed}") for job in self.jobs]
        return other

    def encode(self) -> None:
        """This rank's prompts, after which the text encoder may go."""
        codec = family_of(self.run).codec
        own = {job.prompt for numbers in self.turns() for job in self.jobs_of(numbers)}
        for prompt in sorted(own):
            with self.run.region("encode_prompt"):
                self.text[prompt] = without_padding(codec.encode_text([self.prompts[prompt]])[0])
            if self.images:
                for name, field in encode_images(self.run, [self.images(prompt)]).items():
                    self.image_fields[name][prompt] = field[0]
        if self.images and (model := images_of(self.run)):
            model.release()

    def turns(self) -> Iterator[range]:
        return turns(self.run, len(self.jobs), self.batch)

    def jobs_of(self, numbers: range) -> Sequence[Job]:
        """Sharded models need all ranks at every call, so one with no job repeats the first."""
        return self.jobs[numbers.start : numbers.stop] or self.jobs[:1]

    def prompts_of(self, numbers: range) -> list[int]:
        return [self.jobs[number].prompt for number in numbers]

    def request(self, numbers: range) -> Request:
        jobs, length = self.jobs_of(numbers), family_of(self.run).codec.text_shape[0]
        text = torch.stack([padded(self.text[job.prompt], length) for job in jobs])
        image_fields = {
            name: torch.stack([field[job.prompt] for job in jobs])
            for name, field in self.image_fields.items()
        }
        return Request(self.run, text, [(job.seed, job.number) for job in jobs], image_fields)

    def images_for(self, numbers: range) -> Tensor | None:
        """[B, 3, count, H, W], if the prompts have any."""
        if self.images is None:
            return None
        return torch.stack([self.images(prompt) for prompt in self.prompts_of(numbers)])


def images_in(run: Run, cues: Sequence[PromptWithImages]) -> Images | None:
    """They are read when they are needed, at the recipe's size."""
    if not cues[0].images:
        return None
    return lambda number: read_images(cues[number].images, video_shape(run)[1:])


def turns(run: Run, count: int, batch: int) -> Iterator[range]:
    """Which of `count` items this rank takes in each turn. In the last it may have none."""
    for turn in range(0, count, batch * run.ranks.data_ranks):
        first = turn + run.ranks.data_rank * batch
        yield range(first, min(first + batch, count))


def reports(run: Run, numbers: range) -> bool:
    """Whether this rank has results to give. Of those that share a sample, the first has."""
    return bool(numbers) and run.ranks.rank % run.ranks.sequence == 0


def in_order(run: Run, own: T | None) -> list[T]:
    """Every rank's result of one turn, on every rank."""
    return [each for each in run.ranks.gather(own) if each is not None]
