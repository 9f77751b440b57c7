"""The `prompts` plugin: a file of prompts as the only data."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from fvtrain import Batch, Location, Options, Run, hookimpl
from fvtrain_plugins.api import (
    DATA,
    FAMILY,
    Price,
    Remedy,
    Sketches,
    family_of,
    memory_remedies,
    require_of_codec,
)
from fvtrain_plugins.data.prompt_files import read_prompts


class Prompts:
    """Prompts from a file, in a new order each epoch."""

    provides = (DATA,)
    needs = (FAMILY,)
    fields = ("prompts", "text")

    class Options(Options):
        path: Location
        """Text with a prompt per line, or CSV, TSV, JSON, JSONL or Parquet."""
        cache: bool = False
        """Encode all prompts at the start, keep them in host memory, and drop the text encoder."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.keeps_text_encoder = not options.cache
        self.cached: dict[str, Tensor] = {}

    @hookimpl
    def check(self) -> dict[str, Any]:
        self.prompts = read_prompts(self.options.path.path)
        digest = hashlib.sha256()
        for prompt in self.prompts:
            digest.update(prompt.encode(errors="replace") + b"\0")
        return {"samples": len(self.prompts), "prompts_sha256": digest.hexdigest()}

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
        order, codec = run.random.at("data"), family_of(run).codec
        prompts = [
            self.prompts[order.shuffled(place, len(self.prompts))] for place in batch.positions
        ]
        if not self.cached:
            return {"prompts": prompts, "text": codec.encode_text(prompts)}
        text = torch.stack([padded(self.cached[prompt], codec.text_shape[0]) for prompt in prompts])
        return {"prompts": prompts, "text": text.to(run.device)}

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
