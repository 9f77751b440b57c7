"""The `prompts` plugin: a file of prompts, with any images, as the only data."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fvtrain import Batch, Location, Options, Run, UsageError, hookimpl
from fvtrain_plugins.data import control_prompts, image_prompts
from fvtrain_plugins.data.buckets import video_shape
from fvtrain_plugins.data.image_prompts import PromptWithImages
from fvtrain_plugins.data.parts import WHOLE
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.protocols.abilities import Sketches
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.data import DATA, STREAMS, control_names, controlled_shape
from fvtrain_plugins.protocols.family import FAMILY, family_of, pixel_frames, require_of_codec
from fvtrain_plugins.protocols.images import image_fields, images_of
from fvtrain_plugins.protocols.planning import Price, Remedy, memory_remedies

# For `plan`, which has no tokenizer. A Chinese character is three bytes; English takes about four.
BYTES_PER_TOKEN = 3
TYPICAL_TOKENS = 150  # of an extended prompt, for a file that is not at hand
CHECKED_VIDEOS = 64  # control videos at the start, as each is decoded. Later ones are when drawn
CROP_ADVICE = (
    "Keep their shapes with `preprocess --first-frames --buckets`, train at another size, or raise "
    "plugins.prompts.max_crop"
)


class Prompts:
    """Prompts from a file, in a new order each epoch."""

    provides = (DATA,)
    needs = (FAMILY,)
    free_keys = ("cache", "ignore_images", "max_crop")
    earlier_defaults: ClassVar = {"verbatim": True}
    fields: tuple[str, ...] = ("prompts", "text")

    class Options(Options):
        path: Location
        """Text with a prompt per line, or CSV, TSV, JSON, JSONL, YAML, TOML or Parquet."""
        cache: bool = False
        """Encode the prompts that this rank will draw into host memory, then drop the encoder."""
        verbatim: bool = False
        """Take each line or cell as one prompt, even if it looks like a header, YAML or a list."""
        ignore_images: bool = False
        """Accept a file that names images, though the recipe makes videos from text alone."""
        max_crop: float = Field(0.5, ge=0, le=1)
        """The share of an image that the crop to the recipe's size may cut off."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.keeps_text_encoder = not options.cache
        self.images: list[tuple[image_prompts.Image, ...]] = []  # of each prompt, if they have any
        self.cached: dict[str, Tensor] = {}

    @hookimpl(specname="configure", trylast=True)
    def configure_fields(self, run: Run) -> None:
        self.run = run
        self.fields = (*self.fields, *image_fields(run), *control_names(run))

    @hookimpl
    def check(self) -> dict[str, Any]:
        file = self._file()
        prompts = self._with_controls(self.run, self._read(self.run, file), file)
        self.controls = [dict(prompt.controls) for prompt in prompts if prompt.controls]
        self.prompts = [prompt.prompt for prompt in prompts]
        self.images = [prompt.images for prompt in prompts if prompt.images]
        digest = hashlib.sha256()
        for prompt, images, controls in prompts:
            digest.update(prompt.encode(errors="replace") + b"\0")
            for path, part in map(image_prompts.scene_of, images):
                digest.update(repr((path.name, _file_size(path))).encode())
                if part != WHOLE:
                    digest.update(repr(tuple(part)).encode())
            for name, source in controls:
                assert isinstance(source, Path)
                digest.update(repr((source.name, _file_size(source, f"the {name}"))).encode())
        return {"samples": len(self.prompts), "prompts_sha256": digest.hexdigest()}

    def _file(self) -> PromptFile:
        return PromptFile(self.options.path.path, self.options.verbatim)

    def _read(self, run: Run, file: PromptFile) -> list[PromptWithImages]:
        images, key = images_of(run), run.key_of(self, "ignore_images")
        if not (images and images.count):
            if self.options.ignore_images:
                return image_prompts.pair_with_images(file.prompts)
            reason = "the recipe does not set the model's `images`"
            reason = reason if images else image_prompts.TEXT_ALONE
            return image_prompts.without_images(run, file, reason, f"{'.'.join(key)} = true")
        if self.options.ignore_images:
            raise run.recipe.error(key, "the recipe's videos start from images")
        prompts = image_prompts.prompts_in(run, file)
        if (count := len(prompts[0].images)) != images.count:
            raise UsageError(
                f"{file.path} has {image_prompts.IN_WORDS[count]} for each prompt, but the recipe "
                f"takes {image_prompts.IN_WORDS[images.count]}. "
                "Their columns are image and last_image"
            )
        # A resume compares the images' names and sizes in bytes, and need not open them again.
        if not run.resuming:
            image_prompts.check_files(run, prompts, self.options.max_crop, CROP_ADVICE)
        return prompts

    def _with_controls(
        self, run: Run, prompts: list[PromptWithImages], file: PromptFile
    ) -> list[PromptWithImages]:
        if not control_names(run):
            return prompts
        prompts = control_prompts.with_columns(run, prompts, file)
        advice = "name a file for each prompt in a column NAME"
        control_prompts.require_controls(run, prompts, str(file.path), advice, may_rest=False)
        self.frames = pixel_frames(family_of(run).codec, controlled_shape(run)[1])
        self.may_be_longer = STREAMS in run.services  # a stream's length is not the user's choice
        if not run.resuming:
            has_videos = any(control.columns is None for control in Control.all_of(run))
            checked = prompts[:CHECKED_VIDEOS] if has_videos else prompts
            control_prompts.check_lengths(run, checked, self.frames, self.may_be_longer)
        return prompts

    @hookimpl(specname="check")
    def check_codec(self, run: Run) -> None:
        if self.options.cache:
            require_of_codec(run, ".".join(run.key_of(self, "cache")), "release_text_encoder")

    @hookimpl
    def on_start(self, run: Run) -> None:
        if run.is_main and not run.resuming:
            image_prompts.note_cut_prompts(run, self.prompts)
        if self.options.cache:
            self._encode_into_cache(run, self._prompts_to_draw(run))

    def _prompts_to_draw(self, run: Run) -> Iterable[str]:
        """Return this rank's prompts from step 1 on: a resumed stream keeps an earlier one."""
        if _draws_of_a_rank(run) >= len(self.prompts):
            return self.prompts
        steps = range(1, run.settings.run.steps + 1)
        batches = (batch for step in steps for update in run.batches(step) for batch in update)
        return (self.prompts[number] for batch in batches for number in self._numbers(run, batch))

    def _encode_into_cache(self, run: Run, prompts: Iterable[str]) -> None:
        codec = family_of(run).codec
        for prompt in dict.fromkeys(prompts):
            with run.region("encode_prompt"):
                text = codec.encode_text([prompt])[0].cpu()
            self.cached[prompt] = without_padding(text).clone()
        codec.release_text_encoder()

    def cache_bytes(self, run: Run) -> float:
        if not self.options.cache:
            return 0
        count, (most_tokens, width) = _draws_of_a_rank(run), family_of(run).codec.text_shape
        tokens: float = min(most_tokens, TYPICAL_TOKENS)
        if self.options.path.exists():
            prompts = set(self._file().prompts)
            sizes = (len(prompt.encode(errors="replace")) / BYTES_PER_TOKEN for prompt in prompts)
            count = min(count, len(prompts))
            tokens = fmean(min(most_tokens, size + 1) for size in sizes)
        return count * tokens * width * torch.float32.itemsize

    def _numbers(self, run: Run, batch: Batch) -> list[int]:
        order = run.random.at("data")
        return [order.shuffled(place, len(self.prompts)) for place in batch.positions]

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        numbers = self._numbers(run, batch)
        prompts = [self.prompts[number] for number in numbers]
        data = {"prompts": prompts, "text": self._text(run, prompts)}
        if self.images:
            sides = video_shape(run)[1:]
            pixels = [image_prompts.read_images(self.images[number], sides) for number in numbers]
            data |= image_prompts.encode_images(run, pixels)
        if self.controls:
            sources, sides = [self.controls[number] for number in numbers], video_shape(run)[1:]
            data |= control_prompts.encode_controls(
                run, sources, self.frames, sides, self.may_be_longer
            )
        return data

    def _text(self, run: Run, prompts: list[str]) -> Tensor:
        codec = family_of(run).codec
        if not self.cached:
            return codec.encode_text(prompts)
        # A plugin may ask for a batch that is not this rank's.
        if others := [prompt for prompt in prompts if prompt not in self.cached]:
            self._encode_into_cache(run, others)
        text = torch.stack([padded(self.cached[prompt], codec.text_shape[0]) for prompt in prompts])
        return text.to(run.device, non_blocking=True)

    @memory_remedies.impl
    def remedies(self, run: Run) -> list[Remedy] | None:
        family = family_of(run)
        if self.options.cache or not isinstance(family, Sketches):
            return None
        encoder = family.text_encoder()
        if encoder.on_host or not encoder.size:
            return None
        return [Remedy(Price.SLOWER_START, {"cache": True})]


def _file_size(path: Path, kind: str = "the image") -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise UsageError(f"cannot read {kind} {path}: {error.strerror}") from None


def _draws_of_a_rank(run: Run) -> int:
    options = run.settings.run
    samples = options.steps * (options.critic_updates + 1) * options.global_batch
    return samples // run.ranks.data_ranks


def without_padding(text: Tensor) -> Tensor:
    used = text.any(dim=1).nonzero()
    last = int(used.max()) if len(used) else 0
    return text[: last + 1]


def padded(text: Tensor, length: int) -> Tensor:
    """Pad `text` [L, D] with zero rows, or cut it, to `length` rows."""
    return torch.nn.functional.pad(text, (0, 0, 0, length - len(text)))
