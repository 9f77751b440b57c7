"""The videos that an evaluation asks for, with their encoded prompts, images and controls."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from fvtrain import Batch, Run
from fvtrain_plugins.api import family_of, image_fields, images_of, shape_of
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.control_prompts import Sources, encode_controls
from fvtrain_plugins.data.image_prompts import PromptWithImages, encode_images, read_images
from fvtrain_plugins.data.prompts import padded, without_padding
from fvtrain_plugins.evaluation.sharing import rank_batches
from fvtrain_plugins.protocols.data import control_names
from fvtrain_plugins.protocols.family import Shape
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.spill import Spill

Images = Callable[[int], Tensor]  # a prompt's, by its number: [3, count, H, W]
Controls = Callable[[int], Sources]  # likewise


class VideoSpec(NamedTuple):
    """One video. Its noise depends on `seed` and `number` alone."""

    prompt: int
    seed: int | str
    number: int


def cycling_specs(prompts: int, videos: int, seed: int) -> list[VideoSpec]:
    return [VideoSpec(number % prompts, seed, number) for number in range(videos)]


class SampleSet:
    """Videos in batches that are the same at any number of ranks, which take them in turn."""

    def __init__(
        self,
        run: Run,
        prompts: Sequence[str],
        specs: Sequence[VideoSpec],
        batch: int,
        images: Images | None = None,
        controls: Controls | None = None,
        frames: int | None = None,
    ) -> None:
        """`frames` is the length of the controls, if it is not that of a clip."""
        self.run, self.prompts, self.specs, self.batch = run, prompts, specs, batch
        self.images, self.controls, self.frames = images, controls, frames
        self.shape: Shape | None = None  # if it is not the recipe's
        self.text = Spill()  # by prompt
        self.fields: defaultdict[str, Spill] = defaultdict(Spill)  # by name and prompt

    def with_other_seeds(self, name: str) -> "SampleSet":
        other = copy(self)
        other.specs = [spec._replace(seed=f"{name}.{spec.seed}") for spec in self.specs]
        return other

    def encode(self) -> None:
        """Encode this rank's prompts and images, so that the encoders can be released."""
        codec = family_of(self.run).codec
        specs = (spec for numbers in self.rank_batches() for spec in self.specs_of(numbers))
        for prompt in sorted({spec.prompt for spec in specs}):
            with self.run.region("encode_prompt"):
                self.text[prompt] = without_padding(codec.encode_text([self.prompts[prompt]])[0])
            fields = encode_images(self.run, [self.images(prompt)]) if self.images else {}
            if self.controls:
                shape = video_shape(self.run)
                size = self.frames or shape[0], shape[1:]
                fields |= encode_controls(self.run, [self.controls(prompt)], *size)
            for name, field in fields.items():
                self.fields[name][prompt] = field[0]
        if self.images and (model := images_of(self.run)):
            model.release()

    def rank_batches(self) -> Iterator[range]:
        return rank_batches(self.run, len(self.specs), self.batch)

    def specs_of(self, numbers: range) -> Sequence[VideoSpec]:
        """A rank with no video repeats the first, as sharded models need all ranks in a call."""
        return self.specs[numbers.start : numbers.stop] or self.specs[:1]

    def prompts_of(self, numbers: range) -> list[int]:
        return [self.specs[number].prompt for number in numbers]

    def request(self, numbers: range) -> Request:
        specs, length = self.specs_of(numbers), family_of(self.run).codec.text_shape[0]
        text = torch.stack([padded(self.text[spec.prompt], length) for spec in specs])
        fields = {
            name: torch.stack([field[spec.prompt] for spec in specs])
            for name, field in self.fields.items()
        }
        addresses = [(spec.seed, spec.number) for spec in specs]
        return Request(self.run, text, addresses, fields, self.shape)

    def images_for(self, numbers: range) -> Tensor | None:
        """Return the videos' images [B, 3, count, H, W], if the prompts have any."""
        if self.images is None:
            return None
        return torch.stack([self.images(prompt) for prompt in self.prompts_of(numbers)])


class DataSamples(SampleSet):
    """The first `count` samples of the run's first update, which all have one shape."""

    def __init__(self, run: Run, count: int, seeds: Sequence[int], batch: int) -> None:
        first_update = run.batches(1)[0][0]
        count = min(count, first_update.update_size)
        source = Batch(run, 1, 0, range(count), first_update.update_size)
        specs = [VideoSpec(number, seed, number) for number in range(count) for seed in seeds]
        super().__init__(run, source.data["prompts"], specs, batch)
        self.shape = shape_of(source)
        for number in range(count):
            self.text[number] = source.data["text"][number]
            for name in (*image_fields(run), *control_names(run)):
                self.fields[name][number] = source.data[name][number]


def images_in(run: Run, prompts: Sequence[PromptWithImages]) -> Images | None:
    """Return a function that reads a prompt's images, at the recipe's size."""
    if not prompts[0].images:
        return None
    return lambda number: read_images(prompts[number].images, video_shape(run)[1:])


def controls_in(prompts: Sequence[PromptWithImages]) -> Controls | None:
    return (lambda number: dict(prompts[number].controls)) if prompts[0].controls else None
