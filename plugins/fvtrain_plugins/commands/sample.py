"""Make videos from prompts, and from images where the model takes them."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from io import StringIO
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import fvtrain
from fvtrain import UsageError
from fvtrain.cli.arguments import add_nproc, at_most
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.commands.arguments import MAX_FRAMES, source_parser
from fvtrain_plugins.data.prompt_files import PromptFile, read_prompts
from fvtrain_plugins.data.tables import MAX_PROMPT_CHARACTERS

if TYPE_CHECKING:
    from fvtrain import Run
    from fvtrain_plugins.data.buckets import Sides
    from fvtrain_plugins.data.image_prompts import PromptWithImages
    from fvtrain_plugins.sampling.long_video import LongVideo


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    relaunch_on_ranks(["sample", *arguments], options.nproc)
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
    text = "the first frame: one for all prompts, or one for each. The video keeps its shape"
    add("--image", type=Path, action="append", default=[], metavar="FILE", help=text)
    text = "the last frame, likewise"
    add("--last-image", type=Path, action="append", default=[], metavar="FILE", help=text)
    text = "make videos from text alone, though --prompts names images or clips"
    add("--ignore-images", action="store_true", help=text)
    add("--schedule", help="F, P or - for each step, such as FPPP (default: as trained)")
    text = "the video's length. A causal model streams it into the file, in constant memory"
    add("--frames", type=at_most(MAX_FRAMES), metavar="N", help=text)
    text = "from the first chunk at or after that time, go on with this prompt; may be repeated"
    add("--switch", nargs=2, action="append", default=[], metavar=("SECONDS", "TEXT"), help=text)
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
    if options.last_image and not options.image:
        raise UsageError("--last-image goes with --image")
    if options.image and options.vbench:
        raise UsageError("--vbench makes videos from text alone, so it takes no --image")
    if options.vbench and (options.frames or options.switch):
        raise UsageError("--vbench makes videos of the model's length, so no --frames or --switch")
    options.switch = sorted((_seconds(time), text) for time, text in options.switch)
    typed = [*(options.prompt or ()), *(text for _, text in options.switch)]
    if not all(0 < len(each.strip()) <= MAX_PROMPT_CHARACTERS for each in typed):
        raise UsageError(f"a prompt must have 1 to {MAX_PROMPT_CHARACTERS:,} characters")
    return options


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= MAX_FRAMES:
            return float(text)
    raise UsageError(f"--switch takes a time in seconds above 0, then a prompt, not '{text}'")


def _open(options: Namespace) -> tuple[Run, str]:
    """The model, not yet loaded, and the schedule."""
    from fvtrain.parallel.devices import refuse_idle_gpus
    from fvtrain_plugins.api import require_of_codec, sampler_of
    from fvtrain_plugins.protocols.data import require_text_and_images_alone
    from fvtrain_plugins.sampling.long_video import can_stream
    from fvtrain_plugins.sampling.source import open_for_command

    run = open_for_command("sample", options.source, options.raw, options.set)
    if options.frames and not can_stream(run):
        overrides = [*options.set, *_length_overrides(run, options.frames)]
        with redirect_stderr(StringIO()):  # it has just said where its weights come from
            run = open_for_command("sample", options.source, options.raw, overrides)
    refuse_idle_gpus(run.settings.run.device)
    require_of_codec(run, "sample", "encode_text", "decode", "fps")
    require_text_and_images_alone(run, "sample")
    sampler = sampler_of(run).sampler
    schedule = sampler.default_schedule if options.schedule is None else options.schedule
    sampler.check_schedule(schedule)
    return run, schedule


def _length_overrides(run: Run, frames: int) -> list[str]:
    """For a model that makes its video in one piece."""
    from fvtrain_plugins.api import family_of, sampler_of
    from fvtrain_plugins.protocols.family import name_of_family

    overrides, causal = [f"plugins.{name_of_family(run)}.frames={frames}"], sampler_of(run).causal
    if causal and causal.window is None:
        overrides.append(f"plugins.sampler.window={family_of(run).latent_shape[1]}")
    return overrides


def _long_video(run: Run, options: Namespace) -> tuple[LongVideo | None, dict[int, str]]:
    """The video, if it is streamed, and the prompts that take over at some of its latent frames."""
    from fvtrain_plugins.sampling.long_video import LongVideo, can_stream, clip_frames

    if options.switch and not can_stream(run):
        raise UsageError(
            "--switch needs a causal model, and none that sees an image in every frame"
        )
    if not can_stream(run) or not (options.frames or options.switch):
        return None, {}
    video = LongVideo(run, options.frames or clip_frames(run))
    switches: dict[int, str] = {}
    for seconds, prompt in options.switch:
        if (frame := video.switch_at(seconds)) in switches:
            raise UsageError(f"--switch {seconds:g} falls to the same chunk as the one before it")
        switches[frame] = prompt
    return video, switches


def _for_vbench(options: Namespace) -> None:
    from fvtrain.training.threads import using_threads
    from fvtrain_plugins.api import require_text_alone
    from fvtrain_plugins.data.image_prompts import note_cut_prompts
    from fvtrain_plugins.sampling import vbench

    entries = []
    if options.prompts:
        entries = vbench.read_entries(options.prompts.expanduser(), options.ignore_images)
    entries += [vbench.Entry(prompt, vbench.SEEDS) for prompt in options.prompt or ()]
    extended = read_prompts(options.extended.expanduser()) if options.extended else None
    videos = vbench.videos_for(entries, extended)
    run, schedule = _open(options)
    require_text_alone(run, "sample --vbench")
    run.call("setup")
    note_cut_prompts(run, extended or [entry.prompt for entry in entries])
    with using_threads(run.settings.run.threads):
        folder = make_folder(options.output).resolve()
        vbench.write_missing(run, videos, folder, schedule, options.seed, options.batch)


def _numbered(options: Namespace) -> None:
    from fvtrain.training.threads import using_threads

    file = PromptFile(options.prompts.expanduser()) if options.prompts else None

    from fvtrain_plugins.sampling.job import Job
    from fvtrain_plugins.sampling.numbered import refuse_foreign_listing

    refuse_foreign_listing(options.output.expanduser())
    run, schedule = _open(options)
    asked, (long, switches) = _cues(run, options, file), _long_video(run, options)
    batches = list(_batches(_sizes(run, asked, options.set), options.batch))
    listed = {key: given for key in ("frames", "switch") if (given := getattr(options, key))}
    run.call("setup")
    with using_threads(run.settings.run.threads):
        job = Job(run, asked, schedule, options.seed, long, switches, listed)
        job.write(batches, make_folder(options.output))


def _cues(run: Run, options: Namespace, file: PromptFile | None) -> list[PromptWithImages]:
    from fvtrain_plugins.data import image_prompts
    from fvtrain_plugins.sampling.source import refuse_unlearned_images

    if file and not (options.image or options.ignore_images):
        asked = image_prompts.prompts_in(run, file, "--ignore-images")
    elif file and not options.ignore_images and any(row.images for row in file.rows):
        raise UsageError(f"{file.path} names its own images, so it takes no --image")
    else:
        given = options.image, options.last_image
        columns = ([path.expanduser().absolute() for path in each] for each in given)
        asked = image_prompts.pair_with_images(file.prompts if file else options.prompt, *columns)
    how = "--image and any --last-image, or --prompts with their columns"
    image_prompts.check_count(run, asked, str(file.path) if file else "this command", how)
    refuse_unlearned_images(run, len(asked[0].images))
    return asked


def _sizes(run: Run, asked: list[PromptWithImages], overrides: list[str]) -> list[Sides | None]:
    """The bucket of each one's image, unless --set gives a size. None where there is no image."""
    from fvtrain_plugins.data import buckets, image_prompts
    from fvtrain_plugins.protocols.family import name_of_family

    if not asked[0].images:
        return [None] * len(asked)
    keys = {("plugins", name_of_family(run), side) for side in ("height", "width")}
    sizes, given = buckets.buckets_of(run), fvtrain.Recipe("--set")
    for assignment in overrides:
        given.override(assignment)
    if len(sizes) == 1 or keys & set(given.overridden()):
        image_prompts.check_files(run, asked)
        return [buckets.video_shape(run)[1:]] * len(asked)
    shown = {path: image_prompts.size_of(path) for cue in asked for path in cue.images}
    return [buckets.nearest(sizes, shown[cue.images[0]]) for cue in asked]


def _batches(sizes: list[Sides | None], most: int) -> Iterator[tuple[list[int], Sides | None]]:
    """The numbers of neighbours that have one size."""
    for sides, group in groupby(range(len(sizes)), sizes.__getitem__):
        numbers = list(group)
        for first in range(0, len(numbers), most):
            yield numbers[first : first + most], sides
