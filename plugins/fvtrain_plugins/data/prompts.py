"""The `prompts` plugin: a file of prompts, with any images, as the only data."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import Batch, Location, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    FAMILY,
    Price,
    Remedy,
    Sketches,
    family_of,
    image_fields,
    images_of,
    memory_remedies,
    require_of_codec,
)
from fvtrain_plugins.data import cues
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.cues import Cue
from fvtrain_plugins.data.prompt_files import PromptFile


class Prompts:
    """Prompts from a file, in a new order each epoch."""

    provides = (DATA,)
    needs = (FAMILY,)
    fields: tuple[str, ...] = ("prompts", "text")

    class Options(Options):
        path: Location
        """Text with a prompt per line, or CSV, TSV, JSON, JSONL or Parquet."""
        cache: bool = False
        """Encode all prompts at the start, keep them in host memory, and drop the text encoder."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.keeps_text_encoder = not options.cache
        self.images: list[tuple[Path, ...]] = []  # of each prompt, if they have any
        self.cached: dict[str, Tensor] = {}

    @hookimpl(specname="configure", trylast=True)
    def configure_fields(self, run: Run) -> None:
        self.run = run
        self.fields = (*self.fields, *image_fields(run))

    @hookimpl
    def check(self) -> dict[str, Any]:
        found = self._read(self.run, PromptFile(self.options.path.path))
        self.prompts = [cue.prompt for cue in found]
        self.images = [cue.images for cue in found if cue.images]
        digest = hashlib.sha256()
        for prompt, images in found:
            digest.update(prompt.encode(errors="replace") + b"\0")
            for image in images:
                digest.update(repr((image.name, image.stat().st_size)).encode())
        return {"samples": len(self.prompts), "prompts_sha256": digest.hexdigest()}

    def _read(self, run: Run, file: PromptFile) -> list[Cue]:
        images = images_of(run)
        if images and not images.count:
            return cues.without_images(run, file, "the recipe does not set the model's `images`")
        found = cues.cues_in(run, file)
        if images and (count := len(found[0].images)) != images.count:
            raise UsageError(
                f"{file.path} has {cues.IN_WORDS[count]} for each prompt, but the recipe takes "
                f"{cues.IN_WORDS[images.count]}. Their columns are image and last_image"
            )
        cues.check_files(run, found)
        return found

    @hookimpl(specname="check")
    def check_codec(self, run: Run) -> None:
        if self.options.cache:
            require_of_codec(run, "plugins.prompts.cache", "release_text_encoder")

    @hookimpl
    def on_start(self, run: Run) -> None:
        if not self.options.cache:
            return
        codec = family_of(run).codec
        for prompt in dict.fromkeys(self.prompts):
            with run.region("encode_prompt"):
                text = codec.encode_text([prompt])[0].cpu()
            self.cached[prompt] = without_padding(text).clone()
        codec.release_text_encoder()

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        order = run.random.at("data")
        numbers = [order.shuffled(place, len(self.prompts)) for place in batch.positions]
        prompts = [self.prompts[number] for number in numbers]
        data = {"prompts": prompts, "text": self._text(run, prompts)}
        if self.images:
            sides = video_shape(run)[1:]
            pixels = [cues.read_images(self.images[number], sides) for number in numbers]
            data |= cues.encode_images(run, pixels)
        return data

    def _text(self, run: Run, prompts: list[str]) -> Tensor:
        codec = family_of(run).codec
        if not self.cached:
            return codec.encode_text(prompts)
        text = torch.stack([padded(self.cached[prompt], codec.text_shape[0]) for prompt in prompts])
        return text.to(run.device)

    @memory_remedies.impl
    def remedies(self, run: Run) -> list[Remedy] | None:
        family = family_of(run)
        if self.options.cache or not isinstance(family, Sketches):
            return None
        encoder = family.text_encoder()
        if encoder.on_host or not encoder.size:
            return None
        return [Remedy(Price.SLOWER_START, {"cache": True})]


def without_padding(text: Tensor) -> Tensor:
    used = text.any(dim=1).nonzero()
    last = int(used.max()) if len(used) else 0
    return text[: last + 1]


def padded(text: Tensor, length: int) -> Tensor:
    """[L, D] filled up with zero rows, or cut, to `length` rows."""
    return torch.nn.functional.pad(text, (0, 0, 0, length - len(text)))
