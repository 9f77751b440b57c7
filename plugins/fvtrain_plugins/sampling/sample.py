"""`fvtrain sample` as a function."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from fvtrain import Run, UsageError
from fvtrain.system.outputs import make_folder
from fvtrain.training.threads import using_threads
from fvtrain_plugins.data import control_prompts, image_prompts
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.image_prompts import PromptWithImages
from fvtrain_plugins.data.prompt_files import PromptFile, read_prompts
from fvtrain_plugins.protocols.data import control_names, require_text_alone
from fvtrain_plugins.protocols.family import require_of_codec
from fvtrain_plugins.sampling import vbench
from fvtrain_plugins.sampling.job import NumberedJob, PromptBatch
from fvtrain_plugins.sampling.loading import open_model
from fvtrain_plugins.sampling.long_video import LongVideo, clip_frames
from fvtrain_plugins.sampling.model import Model
from fvtrain_plugins.sampling.numbered import refuse_foreign_listing
from fvtrain_plugins.sampling.options import SampleOptions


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
    model = open_model("sample", options.source, options.raw, options.overrides)
    run, schedule = model.run, model.checked_schedule(options.schedule)
    require_text_alone(run, "sample --vbench")
    model.load_weights()
    model.note_cut_prompts(extended or [entry.prompt for entry in entries])
    with using_threads(run.settings.run.threads):
        folder = make_folder(options.output).resolve()
        vbench.write_missing(run, videos, folder, schedule, options.seed, options.batch)


def _sample_numbered(options: SampleOptions) -> None:
    listed = options.prompts
    source = PromptFile(listed.expanduser()) if isinstance(listed, Path) else listed
    refuse_foreign_listing(options.output.expanduser())
    model = open_model("sample", options.source, options.raw, options.overrides)
    schedule = model.checked_schedule(options.schedule)
    prompts = _with_images(model.run, options, source)
    subject = str(source.path) if isinstance(source, PromptFile) else "this command"
    prompts = _with_controls(model.run, options, source, prompts, subject)
    advice = "--image and any --last-image, or --prompts with their columns"
    batches = list(_batches(model.check_prompts(prompts, subject, advice), options.batch))
    long_video, switches = _long_video(model, options)
    flags = {
        "frames": options.frames,
        "switch": sorted(options.switches),
        "decoder": options.decoder,
    }
    extras = {key: value for key, value in flags.items() if value}
    if options.decoder:
        model.use_decoder(options.decoder)
    model.load_weights()
    job = NumberedJob(
        model, prompts, schedule, options.seed, options.frames, long_video, switches, extras
    )
    job.write(batches, make_folder(options.output))


def _long_video(model: Model, options: SampleOptions) -> tuple[LongVideo | None, dict[int, str]]:
    """Return the video if it is streamed, and each later prompt by its first latent frame."""
    if options.switches and not model.can_stream:
        raise UsageError(
            "--switch needs a causal model, and none that sees an image in every frame"
        )
    if not model.can_stream or not (options.frames or options.switches):
        model.latent_frames(options.frames)
        return None, {}
    require_of_codec(model.run, "--frames", "decoder")
    video = model.long_video(options.frames or clip_frames(model.run))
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
        return image_prompts.pair_with_images(source, first, last)
    if options.ignore_images or (first and not any(row.images for row in source.rows)):
        return image_prompts.pair_with_images(source.prompts, first, last)
    if first:
        raise UsageError(f"{source.path} names its own images, so it takes no --image")
    return image_prompts.prompts_in(run, source, "--ignore-images")


def _with_controls(
    run: Run,
    options: SampleOptions,
    source: PromptFile | Sequence[str],
    prompts: list[PromptWithImages],
    subject: str,
) -> list[PromptWithImages]:
    if isinstance(source, PromptFile):
        prompts = control_prompts.with_columns(run, prompts, source)
    given: dict[str, list[Path]] = {}
    for name, path in options.controls:
        given.setdefault(name, []).append(path.expanduser().absolute())
    prompts = control_prompts.with_controls(run, prompts, given)
    advice = "give --control NAME=FILE, or --prompts with a column NAME"
    control_prompts.require_controls(run, prompts, subject, advice, may_rest=True)
    for name in control_names(run):
        if name not in dict(prompts[0].controls):
            run.note(f"nothing steers these videos; {advice.replace('NAME', name)}")
    if prompts[0].controls:
        control_prompts.check_lengths(run, prompts, options.frames or clip_frames(run))
    return prompts


def _batches(sizes: list[Sides | None], batch_size: int) -> Iterator[PromptBatch]:
    """Group consecutive prompts of one size."""
    for sides, group in groupby(range(len(sizes)), sizes.__getitem__):
        indices = list(group)
        for first in range(0, len(indices), batch_size):
            yield indices[first : first + batch_size], sides
