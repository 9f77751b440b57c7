"""The controls that go with prompts: where they are named, and how they become a model's values."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from fvtrain import Run, UsageError
from fvtrain.errors import suggest
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.control_tables import read_table
from fvtrain_plugins.data.image_prompts import PromptWithImages
from fvtrain_plugins.data.media_files import UnusableClip, locate
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.data.sizes import Size, fitted
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.model.services import SAMPLER
from fvtrain_plugins.protocols.control import Control
from fvtrain_plugins.protocols.family import family_of, pixel_frames

Source = Path | Tensor  # a file, or its rows [F, width], or its frames [F, 3, H, W] in [-1, 1]
Sources = Mapping[str, Source]  # of one video, by control


def control_named(run: Run, name: str) -> Control:
    controls = {control.name: control for control in Control.all_of(run)}
    if name not in controls:
        raise UsageError(f"this model takes no control '{name}'. {suggest(name, controls)}")
    return controls[name]


def with_controls(
    run: Run, prompts: Sequence[PromptWithImages], given: Mapping[str, Sequence[Source]]
) -> list[PromptWithImages]:
    """Add controls to prompts. Each has one source for all of them, or one for each."""
    for name, sources in given.items():
        control_named(run, name)
        if len(sources) not in (1, len(prompts)):
            counts = f"{len(sources)} of {name} for {len(prompts)} prompts"
            raise UsageError(f"there are {counts}; give one, or one for each")
        if prompts and name in dict(prompts[0].controls):
            raise UsageError(f"the file of prompts names its own {name}, so give no other")
    if not given:
        return list(prompts)
    return [
        prompt._replace(
            controls=(*prompt.controls, *((k, v[n % len(v)]) for k, v in given.items()))
        )
        for n, prompt in enumerate(prompts)
    ]


def with_columns(
    run: Run, prompts: Sequence[PromptWithImages], file: PromptFile
) -> list[PromptWithImages]:
    """Add the files that `file`, from which `prompts` came, names in a column for each control."""
    given = {}
    for control in Control.all_of(run):
        cells = file.column(control.name)
        if not any(cell for _, cell in cells):
            continue
        for place, cell in cells:
            if not (isinstance(cell, str) and cell.strip()):
                raise UsageError(f"{file.path}, {place}: {control.name} must name a file")
        given[control.name] = [locate(cell, file.path.parent) for _, cell in cells]
    return with_controls(run, prompts, given)


def require_controls(
    run: Run, prompts: Sequence[PromptWithImages], subject: str, advice: str, may_rest: bool
) -> None:
    """Refuse a missing control. With `may_rest`, only one that has no value at rest."""
    for control in Control.all_of(run):
        given = {control.name in dict(prompt.controls) for prompt in prompts}
        if False in given and (True in given or not may_rest or control.rest is None):
            advice = advice.replace("NAME", control.name)
            raise UsageError(f"{subject} has no {control.name}, which the model takes; {advice}")


def check_lengths(
    run: Run, prompts: Sequence[PromptWithImages], frames: int, may_be_longer: bool = False
) -> None:
    """Read each file once, so that a bad one is refused before any work is done."""
    for name, source in dict.fromkeys(pair for prompt in prompts for pair in prompt.controls):
        _read(run, control_named(run, name), source, frames, (1, 1), may_be_longer)


def encode_controls(
    run: Run, batch: Sequence[Sources], frames: int, sides: Sides, may_be_longer: bool = False
) -> dict[str, Tensor]:
    """Return a batch's values, up to the end of the chunk in which its `frames` end."""
    codec, sampler = family_of(run).codec, run.find(SAMPLER)
    causal = sampler.causal if sampler and sampler.causal else Causal(chunk_frames=1)
    latent_frames = causal.chunk_from(frames, codec.stride[0])
    padded = torch.arange(pixel_frames(codec, latent_frames)).clamp(max=frames - 1)
    fields = {}
    for name in batch[0]:
        control, values = control_named(run, name), []
        for sources in batch:
            content = _read(run, control, sources[name], frames, sides, may_be_longer)
            values.append(values_of(run, control, content[padded]))
        fields[name] = torch.stack(values).to(run.device, non_blocking=True)
    return fields


def values_of(run: Run, control: Control, content: Tensor) -> Tensor:
    """Encode one video's rows, or its frames [F, 3, H, W]."""
    codec = family_of(run).codec
    if control.columns is not None:
        return control.for_latents(content, codec.stride[0])
    with run.region("encode_control"):
        return codec.normalise(codec.encode(content.transpose(0, 1)[None]))[0]


def at_rest(run: Run, control: Control, latent_frames: int) -> Tensor:
    if control.rest is None:
        raise UsageError(f"this model needs its {control.name}, and here there is none")
    frames = pixel_frames(family_of(run).codec, latent_frames)
    return values_of(run, control, torch.tensor(control.rest).expand(frames, -1))


def _read(
    run: Run, control: Control, source: Source, frames: int, sides: Sides, may_be_longer: bool
) -> Tensor:
    codec = family_of(run).codec
    subject = str(source) if isinstance(source, Path) else f"the given {control.name}"
    if control.columns is None:
        content, unit = _frames_of(source, frames + 1, codec.fps, sides), "frames"
        unit += f" at {codec.fps:g} a second" * isinstance(source, Path)
    else:
        content, unit = read_table(control, source) if isinstance(source, Path) else source, "rows"
        if not control.is_action and pixel_frames(codec, len(content)) == frames:
            # A state for each latent frame, as minWM stores cameras.
            content = content.repeat_interleave(codec.stride[0], 0)[codec.stride[0] - 1 :]
    if len(content) < frames or (len(content) > frames and not may_be_longer):
        is_cut = control.columns is None and len(content) > frames
        count = f"more than {frames}" if is_cut else len(content)
        raise UsageError(f"{subject} has {count} {unit}, but the video has {frames} frames")
    return content[:frames]


def _frames_of(source: Source, most: int, fps: float, sides: Sides) -> Tensor:
    if isinstance(source, Tensor):
        levels, size = (source[:most] + 1) * 127.5, Size(*source.shape[2:])
        return torch.stack([fitted(frame, size, *sides) for frame in levels])
    from fvtrain_plugins.data.footage import open_footage  # late: its decoders are slow to import

    try:
        with open_footage(source) as footage:
            return torch.stack(list(islice(footage.frames(fps, *sides), most)))
    except UnusableClip as reason:
        raise UsageError(f"{source} is of no use, as {reason}") from None
