"""Make videos from prompts."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import fvtrain
from fvtrain import UsageError, add_nproc, at_most
from fvtrain_plugins.commands.arguments import make_folder, source_parser
from fvtrain_plugins.data.prompt_files import MAX_PROMPT_CHARACTERS, read_prompts
from fvtrain_plugins.launch.local import launch

if TYPE_CHECKING:
    from fvtrain import Run


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.nproc > 1 and "RANK" not in os.environ:
        return launch(["sample", *arguments], options.nproc)
    if options.vbench:
        _for_vbench(options)
    else:
        _numbered(options)
    return 0


def _parse(arguments: list[str]) -> Namespace:
    parser = source_parser("sample", __doc__)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    wanted.add_argument("--prompts", type=Path, metavar="FILE", help="a file of prompts")
    add = parser.add_argument
    add("--schedule", help="F, P or - for each step, such as FPPP (default: as trained)")
    add("--seed", type=int, default=0, metavar="N")
    add("--batch", type=at_most(4096), default=1, metavar="N", help="videos made at once")
    add("--output", type=Path, required=True, metavar="DIR", help="videos there are kept")
    text = "write PROMPT-0.mp4 to PROMPT-4.mp4, as the VBench tool expects. Run it again to resume"
    add("--vbench", action="store_true", help=text)
    text = "for --vbench: longer prompts to make the videos from, one for each of --prompts"
    add("--extended", type=Path, metavar="FILE", help=text)
    add_nproc(parser)
    options = parser.parse_args(arguments)
    if not options.vbench and (options.extended or options.nproc > 1):
        raise UsageError("--extended and --nproc go with --vbench")
    if not all(0 < len(each.strip()) <= MAX_PROMPT_CHARACTERS for each in options.prompt or ()):
        raise UsageError(f"a prompt must have 1 to {MAX_PROMPT_CHARACTERS:,} characters")
    return options


def _open(options: Namespace) -> tuple[Run, str]:
    """The model, not yet loaded, and the schedule."""
    from fvtrain_plugins.api import require_of_codec, require_text_alone, sampler_of
    from fvtrain_plugins.sampling.source import open_source

    run = open_source(options.source, raw=options.raw, overrides=options.set)
    fvtrain.refuse_idle_gpus(run.settings.run.device)
    require_of_codec(run, "sample", "encode_text", "decode", "fps")
    require_text_alone(run, "sample")
    sampler = sampler_of(run).sampler
    schedule = sampler.default_schedule if options.schedule is None else options.schedule
    sampler.check_schedule(schedule)
    return run, schedule


def _for_vbench(options: Namespace) -> None:
    from fvtrain_plugins.sampling import vbench

    entries = vbench.read_entries(options.prompts.expanduser()) if options.prompts else []
    entries += [vbench.Entry(prompt, vbench.SEEDS) for prompt in options.prompt or ()]
    extended = read_prompts(options.extended.expanduser()) if options.extended else None
    videos = vbench.videos_for(entries, extended)
    run, schedule = _open(options)
    run.call("setup")
    with fvtrain.using_threads(run.settings.run.threads):
        folder = make_folder(options.output).resolve()
        vbench.write_missing(run, videos, folder, schedule, options.seed, options.batch)


def _numbered(options: Namespace) -> None:
    prompts = options.prompt or read_prompts(options.prompts.expanduser())

    from fvtrain_plugins.api import family_of, sampler_of
    from fvtrain_plugins.sampling.media import write_video
    from fvtrain_plugins.sampling.request import Request

    run, schedule = _open(options)
    run.call("setup")
    sampler, folder = sampler_of(run).sampler, make_folder(options.output)
    first_number = _first_free_number(folder)
    for first in range(0, len(prompts), options.batch):
        some = prompts[first : first + options.batch]
        with fvtrain.using_threads(run.settings.run.threads):
            videos = Request.of(run, some, options.seed, first).videos(sampler, schedule)
        for index, (video, prompt) in enumerate(zip(videos, some, strict=True), first):
            path = folder / f"{first_number + index:05d}.mp4"
            write_video(path, video, family_of(run).codec.fps, prompt)
            entry = {
                "file": path.name,
                "prompt": prompt,
                "schedule": schedule,
                "seed": options.seed,
            }
            with (folder / "prompts.jsonl").open("a") as listing:
                listing.write(json.dumps(entry) + "\n")
            print(path, flush=True)


def _first_free_number(folder: Path) -> int:
    taken = [int(path.stem) for path in folder.glob("*.mp4") if re.fullmatch("[0-9]+", path.stem)]
    return max(taken, default=-1) + 1
