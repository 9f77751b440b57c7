"""Make videos from prompts."""

import json
import re
from pathlib import Path

import fvtrain
from fvtrain import UsageError, at_most
from fvtrain_plugins.commands.arguments import make_folder, source_parser
from fvtrain_plugins.data.prompt_files import MAX_PROMPT_CHARACTERS, read_prompts


def main(arguments: list[str]) -> None:
    parser = source_parser("sample", __doc__)
    wanted = parser.add_mutually_exclusive_group(required=True)
    wanted.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    wanted.add_argument("--prompts", type=Path, metavar="FILE", help="a file of prompts")
    add = parser.add_argument
    add("--schedule", help="F or P for each step, such as FPPP (default: as trained)")
    add("--seed", type=int, default=0, metavar="N")
    add("--batch", type=at_most(4096), default=1, metavar="N", help="videos made at once")
    add("--output", type=Path, required=True, metavar="DIR", help="videos there are kept")
    options = parser.parse_args(arguments)
    prompts = options.prompt or read_prompts(options.prompts.expanduser())
    if not all(0 < len(prompt.strip()) <= MAX_PROMPT_CHARACTERS for prompt in prompts):
        raise UsageError(f"a prompt must have 1 to {MAX_PROMPT_CHARACTERS:,} characters")

    from fvtrain_plugins.api import family_of, require_of_codec, require_text_alone, sampler_of
    from fvtrain_plugins.sampling.media import write_video
    from fvtrain_plugins.sampling.request import Request
    from fvtrain_plugins.sampling.source import open_source

    run = open_source(options.source, raw=options.raw, overrides=options.set)
    fvtrain.refuse_idle_gpus(run.settings.run.device)
    require_of_codec(run, "sample", "encode_text", "decode", "fps")
    require_text_alone(run, "sample")
    sampler = sampler_of(run).sampler
    schedule = sampler.default_schedule if options.schedule is None else options.schedule
    sampler.check_schedule(schedule)
    run.call("setup")
    folder = make_folder(options.output)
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
