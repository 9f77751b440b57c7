"""Writes the folder of videos that the VBench tool reads (Huang et al., arXiv 2311.17982).

The tool takes the videos' suffix from the folder's first entry, so nothing else may lie there.
The record of what the folder is made from goes into one beside it.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fvtrain import Run, UsageError, writing
from fvtrain.system.job_environment import rank_and_world
from fvtrain.system.outputs import make_folder, writing_new
from fvtrain_plugins.api import family_of, sampler_of
from fvtrain_plugins.data.digests import json_sha256
from fvtrain_plugins.data.prompt_files import PromptFile
from fvtrain_plugins.data.tables import read_rows
from fvtrain_plugins.sampling.media import as_mp4
from fvtrain_plugins.sampling.progress import progress
from fvtrain_plugins.sampling.provenance import provenance_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.weights.pipelines import read_json

SEEDS, FLICKER_SEEDS = 5, 25  # the tool drops the flicker prompts' videos that move
NAME_BYTES = 255
FORMAT_VERSION = 1
DRAFT = re.compile(r"\.(.*-[0-9]+\.mp4)\.(part|lock)", re.DOTALL)  # as `writing` names them


class Entry(NamedTuple):
    prompt: str
    seeds: int


class VBenchVideo(NamedTuple):
    name: str
    text: str  # the prompt, or its extended form


def read_entries(path: Path, ignore_images: bool = False) -> list[Entry]:
    """Read VBench's `VBench_full_info.json`, or any file of prompts."""
    file = PromptFile(path)
    if not ignore_images:
        file.refuse_images("--vbench makes videos from text alone", "pass --ignore-images")
    rows = [row for _, row in read_rows(path, ("prompt", "caption", "prompt_en"))]
    if not any("prompt_en" in row for row in rows):
        return [Entry(prompt, SEEDS) for prompt in file.prompts]
    entries = []
    for number, row in enumerate(rows, 1):
        prompt, dimensions = row.get("prompt_en"), row.get("dimension")
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError(f"{path}: entry {number} has no prompt_en")
        is_flicker = "temporal_flickering" in str(dimensions)
        entries.append(Entry(prompt, FLICKER_SEEDS if is_flicker else SEEDS))
    return entries


def videos_for(entries: Sequence[Entry], extended: Sequence[str] | None) -> list[VBenchVideo]:
    """List the files to make. A repeated prompt has one set, from its first extended form."""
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
            if problem := _file_name_problem(name):
                raise UsageError(f"prompt {number + 1}, '{prompt:.60}', {problem}")
            videos[name] = VBenchVideo(name, text)
    return list(videos.values())


def _file_name_problem(name: str) -> str | None:
    encoded = name.encode(errors="replace")
    if "/" in name or "\0" in name or encoded.decode() != name:
        return "holds a character, such as a slash, that a file's name cannot"
    if len(encoded) > NAME_BYTES:
        return "is too long for a file's name; give short --prompts, and long ones as --extended"
    return None


def write_missing(
    run: Run, videos: Sequence[VBenchVideo], folder: Path, schedule: str, seed: int, batch: int
) -> None:
    """Write this rank's missing videos. Ranks never wait, so any number of them may resume."""
    rank, world = rank_and_world()
    record = {"format_version": FORMAT_VERSION} | provenance_of(run, schedule, seed)
    record["list of prompts"] = json_sha256(videos)
    _begin(folder, record, {video.name for video in videos})
    codec, sampler = family_of(run).codec, sampler_of(run).sampler
    missing = [video for video in videos[rank::world] if not (folder / video.name).exists()]
    run.shows_notes = rank == 0  # one bar for the job
    with progress(run, "sampling", len(missing)) as advance:
        for first in range(0, len(missing), batch):
            group = missing[first : first + batch]
            text = codec.encode_text([video.text for video in group])
            request = Request(run, text, [(f"{seed}.{video.name}", 0) for video in group])
            for video, pixels in zip(group, request.videos(sampler, schedule), strict=True):
                encoded = as_mp4(pixels, codec.fps, video.text)
                with _claiming(folder, record):
                    _add(folder / video.name, encoded)
            advance(len(group))
    present = sum((folder / video.name).exists() for video in videos)
    print(f"{len(missing)} videos made; {present} of {len(videos)} are in {folder}", flush=True)


def _begin(folder: Path, record: dict[str, Any], names: set[str]) -> None:
    """Make sure that everything in the folder belongs to this job."""
    for path in folder.iterdir():
        if path.suffix != ".mp4" and not DRAFT.fullmatch(path.name):
            raise UsageError(f"VBench needs a folder of videos alone, but {path} is there")
    with _claiming(folder, record):
        present = {path.name for path in folder.iterdir()}
        for name in present - names:
            if not (draft := DRAFT.fullmatch(name)):
                raise UsageError(f"{folder / name} is not among this job's videos; move it")
            # A missing video's draft may be in use. If not, making the video removes it.
            if not any(missing.endswith(draft[1]) for missing in names - present):
                (folder / name).unlink(missing_ok=True)
    if any((path := _record_path(folder)).parent.glob(".*.part")):  # a killed job's, or one in use
        with writing(path) as copy:
            copy.write_bytes(path.read_bytes())


def _record_path(folder: Path) -> Path:
    return make_folder(folder.with_name(f"{folder.name}.fvtrain")) / "record.json"


@contextmanager
def _claiming(folder: Path, record: dict[str, Any]) -> Iterator[None]:
    """The folder belongs to the first job that puts a video there. Until then, jobs take turns."""
    path = _record_path(folder)
    while not _has_videos(folder):
        with writing(path) as draft:
            if _has_videos(folder):  # since we began to wait
                _check_same_job(folder, read_json(path), record)
            draft.write_text(json.dumps(record, indent=1))
            if read_json(path) == record:  # or else in the next turn, once it is on the disk
                yield
                return
    _check_same_job(folder, read_json(path), record)
    yield


def _has_videos(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(entry.name.endswith(".mp4") for entry in entries)


def _check_same_job(folder: Path, old: dict[str, Any] | None, record: dict[str, Any]) -> None:
    if old is None or "model" not in old:
        raise UsageError(f"{folder} already holds other videos; use a new --output")
    # An earlier release recorded less.
    if changed := [key for key in record if key in old and old[key] != record[key]]:
        raise UsageError(f"{folder} was begun with another {changed[0]}; use a new --output")


def _add(path: Path, content: bytes) -> None:
    """Write the video, unless another job with the same record has, or is writing it."""
    with suppress(UsageError), writing_new([path]) as (_, draft):
        draft.write_bytes(content)
