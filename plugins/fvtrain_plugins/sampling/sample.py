"""`fvtrain sample` as a function."""

from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from io import StringIO
from itertools import groupby
from pathlib import Path

from fvtrain import Recipe, Run, UsageError
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.system.outputs import make_folder
from fvtrain.training.threads import using_threads
from fvtrain_plugins.data import buckets, image_prompts
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.image_prompts import PromptWithImages
from fvtrain_plugins.data.prompt_files import PromptFile, read_prompts
from fvtrain_plugins.model.services import SAMPLER, sampler_of
from fvtrain_plugins.protocols.data import require_text_alone, require_text_and_images_alone
from fvtrain_plugins.protocols.family import FAMILY, family_of, require_of_codec
from fvtrain_plugins.sampling import vbench
from fvtrain_plugins.sampling.job import NumberedJob, PromptBatch
from fvtrain_plugins.sampling.long_video import LongVideo, can_stream, clip_frames
from fvtrain_plugins.sampling.numbered import refuse_foreign_listing
from fvtrain_plugins.sampling.options import SampleOptions
from fvtrain_plugins.sampling.source import open_for_command, refuse_unlearned_images


def sample(options: SampleOptions) -> None:
    """Write the videos into `options.output`."""
    if options.vbench:
        _sample_for_vbench(options)
    else:
        _sample_numbered(options)


def _sample_for_vbench(options: SampleOptions) -> None:
    if isinstance(options.prompts, Path):
        entries = vbench.read_entries(options.prompts.expanduser(), options.ignore_images)
    else:
        entries = [vbench.Entry(prompt, vbench.SEEDS) for prompt in options.prompts]
    extended = read_prompts(options.extended.expanduser()) if options.extended else None
    videos = vbench.videos_for(entries, extended)
    run, schedule = _open(options)
    require_text_alone(run, "sample --vbench")
    run.call("setup")
    image_prompts.note_cut_prompts(run, extended or [entry.prompt for entry in entries])
    with using_threads(run.settings.run.threads):
        folder = make_folder(options.output).resolve()
        vbench.write_missing(run, videos, folder, schedule, options.seed, options.batch)


def _sample_numbered(options: SampleOptions) -> None:
    listed = options.prompts
    source = PromptFile(listed.expanduser()) if isinstance(listed, Path) else listed
    refuse_foreign_listing(options.output.expanduser())
    run, schedule = _open(options)
    prompts = _with_images(run, options, source)
    long_video, switches = _long_video(run, options)
    batches = list(_batches(_sizes(run, prompts, options.overrides), options.batch))
    extras = {"frames": options.frames, "switch": sorted(options.switches)}
    extras = {key: value for key, value in extras.items() if value}
    run.call("setup")
    with using_threads(run.settings.run.threads):
        job = NumberedJob(run, prompts, schedule, options.seed, long_video, switches, extras)
        job.write(batches, make_folder(options.output))


def _open(options: SampleOptions) -> tuple[Run, str]:
    """Return the model, not yet loaded, and the schedule."""
    run = open_for_command("sample", options.source, options.raw, options.overrides)
    if options.frames and not can_stream(run):
        overrides = [*options.overrides, *_length_overrides(run, options.frames)]
        with redirect_stderr(StringIO()):  # it has just said where its weights come from
            run = open_for_command("sample", options.source, options.raw, overrides)
    refuse_idle_gpus(run.settings.run.device)
    require_of_codec(run, "sample", "encode_text", "decode", "fps")
    require_text_and_images_alone(run, "sample")
    sampler = sampler_of(run).sampler
    schedule = sampler.default_schedule if options.schedule is None else options.schedule
    sampler.parse(schedule)
    return run, schedule


def _length_overrides(run: Run, frames: int) -> list[str]:
    """Return the overrides that set the length for a model that cannot stream."""
    values, causal = {run.key_of(FAMILY, "frames"): frames}, sampler_of(run).causal
    if causal and causal.window is None:
        values[run.key_of(SAMPLER, "window")] = family_of(run).latent_shape[1]
    return [f"{'.'.join(key)}={value}" for key, value in values.items()]


def _long_video(run: Run, options: SampleOptions) -> tuple[LongVideo | None, dict[int, str]]:
    """Return the video if it is streamed, and each later prompt by its first latent frame."""
    if options.switches and not can_stream(run):
        raise UsageError(
            "--switch needs a causal model, and none that sees an image in every frame"
        )
    if not can_stream(run) or not (options.frames or options.switches):
        return None, {}
    video = LongVideo(run, options.frames or clip_frames(run))
    switches: dict[int, str] = {}
    for seconds, prompt in sorted(options.switches):
        if (frame := video.switch_at(seconds)) in switches:
            raise UsageError(f"--switch {seconds:g} falls to the same chunk as the one before it")
        switches[frame] = prompt
    return video, switches


def _with_images(
    run: Run, options: SampleOptions, source: PromptFile | Sequence[str]
) -> list[PromptWithImages]:
    """Pair each prompt with its images, from the file's columns or from `options`."""
    first, last = (
        [path.expanduser().absolute() for path in paths]
        for paths in (options.images, options.last_images)
    )
    if not isinstance(source, PromptFile):
        prompts = image_prompts.pair_with_images(source, first, last)
    elif options.ignore_images or (first and not any(row.images for row in source.rows)):
        prompts = image_prompts.pair_with_images(source.prompts, first, last)
    elif first:
        raise UsageError(f"{source.path} names its own images, so it takes no --image")
    else:
        prompts = image_prompts.prompts_in(run, source, "--ignore-images")
    subject = str(source.path) if isinstance(source, PromptFile) else "this command"
    advice = "--image and any --last-image, or --prompts with their columns"
    image_prompts.check_count(run, prompts, subject, advice)
    refuse_unlearned_images(run, len(prompts[0].images))
    return prompts


def _sizes(
    run: Run, prompts: list[PromptWithImages], overrides: Sequence[str]
) -> list[Sides | None]:
    """Return the bucket of each prompt's image, unless --set gives a size. None for no image."""
    if not prompts[0].images:
        return [None] * len(prompts)
    size_keys = {run.key_of(FAMILY, side) for side in ("height", "width")}
    sizes, overridden = buckets.buckets_of(run), Recipe("--set")
    for assignment in overrides:
        overridden.override(assignment)
    if len(sizes) == 1 or size_keys & set(overridden.overridden()):
        image_prompts.check_files(run, prompts)
        return [buckets.video_shape(run)[1:]] * len(prompts)
    size_of = {image: image_prompts.size_of(image) for _, images in prompts for image in images}
    return [buckets.nearest(sizes, size_of[images[0]]) for _, images in prompts]


def _batches(sizes: list[Sides | None], batch_size: int) -> Iterator[PromptBatch]:
    """Group consecutive prompts of one size."""
    for sides, group in groupby(range(len(sizes)), sizes.__getitem__):
        indices = list(group)
        for first in range(0, len(indices), batch_size):
            yield indices[first : first + batch_size], sides
