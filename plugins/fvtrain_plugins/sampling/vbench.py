"""Writes the folder of videos that the VBench tool reads (Huang et al., arXiv 2311.17982).

The tool takes the videos' suffix from the folder's first entry, so nothing else may lie there.
Drafts, and the record of what the folder holds, go into one beside it.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fvtrain import Run, UsageError, fingerprint
from fvtrain_plugins.api import family_of, read_json, sampler_of
from fvtrain_plugins.data.prompt_files import read_prompts, read_rows
from fvtrain_plugins.sampling.media import write_video, write_whole
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.request import Request

SEEDS, FLICKER_SEEDS = 5, 25  # the tool drops the flicker prompts' videos that move
NAME_BYTES = 255
FORMAT_VERSION = 1


class Entry(NamedTuple):
    prompt: str
    seeds: int


class Video(NamedTuple):
    name: str
    text: str  # what it is made from


def read_entries(path: Path) -> list[Entry]:
    """From VBench's `VBench_full_info.json`, or from any file of prompts."""
    rows = [row for _, row in read_rows(path, ("prompt", "caption", "prompt_en"))]
    if not any("prompt_en" in row for row in rows):
        return [Entry(prompt, SEEDS) for prompt in read_prompts(path)]
    entries = []
    for number, row in enumerate(rows, 1):
        prompt, dimensions = row.get("prompt_en"), row.get("dimension")
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"{path}: entry {number} has no prompt_en")
        is_flicker = "temporal_flickering" in str(dimensions)
        entries.append(Entry(prompt, FLICKER_SEEDS if is_flicker else SEEDS))
    return entries


def videos_for(entries: Sequence[Entry], extended: Sequence[str] | None) -> list[Video]:
    """A prompt that is listed twice has one set of files, made from its first extended form."""
    if extended is not None and len(extended) != len(entries):
        raise UsageError(
            f"--extended has {len(extended)} prompts, and needs one for each of the {len(entries)}"
        )
    texts: dict[str, str] = {}
    videos = {}
    for number, (prompt, seeds) in enumerate(entries):
        text = texts.setdefault(prompt, extended[number] if extended else prompt)
        for index in range(seeds):
            name = f"{prompt}-{index}.mp4"
            if problem := _unfit(name):
                raise UsageError(f"prompt {number + 1}, '{prompt:.60}', {problem}")
            videos[name] = Video(name, text)
    return list(videos.values())


def _unfit(name: str) -> str | None:
    encoded = name.encode(errors="replace")
    if "/" in name or "\0" in name or encoded.decode() != name:
        return "holds a character, such as a slash, that a file's name cannot"
    if len(encoded) > NAME_BYTES:
        return "is too long for a file's name; give short --prompts, and long ones as --extended"
    return None


def write_missing(
    run: Run, videos: Sequence[Video], folder: Path, schedule: str, seed: int, batch: int
) -> None:
    """Ranks share no model and never wait for each other, so any number of them may go on."""
    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    beside = folder.with_name(f"{folder.name}.fvtrain")
    _claim(folder, beside, _record(run, videos, schedule, seed), rank)
    codec, sampler = family_of(run).codec, sampler_of(run).sampler
    missing = [video for video in videos[rank::world] if not (folder / video.name).exists()]
    run.is_main = rank == 0  # one bar for the job
    with progress(run, "sampling", len(missing)) as advance:
        for first in range(0, len(missing), batch):
            some = missing[first : first + batch]
            text = codec.encode_text([video.text for video in some])
            request = Request(run, text, [(f"{seed}.{video.name}", 0) for video in some])
            for video, pixels in zip(some, request.videos(sampler, schedule), strict=True):
                draft = beside / f"{rank}.part"
                write_video(draft, pixels, codec.fps, video.text)
                draft.replace(folder / video.name)
            advance(len(some))
    there = sum((folder / video.name).exists() for video in videos)
    print(f"{len(missing)} videos made; {there} of {len(videos)} are in {folder}", flush=True)


def _record(run: Run, videos: Sequence[Video], schedule: str, seed: int) -> dict[str, Any]:
    sampler = sampler_of(run).sampler
    weights = {
        name: fingerprint(role.module.state_dict(), run.ranks) for name, role in run.roles.items()
    }
    settings = [sampler.timesteps, sampler.solver, sampler.guidance, str(sampler.causal)]
    return {
        "format_version": FORMAT_VERSION,
        "model": weights,
        "sampler": [*settings, sampler.context_noise, sampler.context_pass],
        "negative prompt": sampler_of(run).negative_prompt if sampler.guidance != 1 else None,
        "video size": list(family_of(run).latent_shape),
        "schedule": schedule,
        "seed": seed,
        "list of prompts": hashlib.sha256(json.dumps(videos).encode()).hexdigest(),
    }


def _claim(folder: Path, beside: Path, record: dict[str, Any], rank: int) -> None:
    """Begin the folder, or make sure that its videos are this very job's."""
    path = beside / "record.json"
    # Look for videos before the record: another rank writes them in the opposite order.
    entries = list(folder.iterdir())
    if stranger := next((each for each in entries if each.suffix != ".mp4"), None):
        raise UsageError(f"VBench needs a folder of videos alone, but {stranger} is there")
    old = read_json(path)
    if entries and old is None:
        raise UsageError(f"{folder} already holds other videos; use a new --output")
    if entries and old and (changed := [key for key in record if old.get(key) != record[key]]):
        raise UsageError(f"{folder} was begun with another {changed[0]}; use a new --output")
    try:
        beside.mkdir(exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create the folder {beside}: {error.strerror}") from None
    if folder.stat().st_dev != beside.stat().st_dev:
        raise UsageError(f"{folder} is a mount point; name a folder within it")
    draft = beside / f"{rank}.part"
    write_whole(draft, json.dumps(record, indent=1).encode())
    draft.replace(path)
