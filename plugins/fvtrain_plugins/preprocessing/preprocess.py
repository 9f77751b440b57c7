"""`fvtrain preprocess` as a function."""

import json
from pathlib import Path
from typing import Any

from fvtrain import Recipe, Run, UsageError, load_recipe
from fvtrain.config.settings import Settings
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.plugins.loading import load_plugins
from fvtrain_plugins.api import (
    CODEC,
    FAMILY,
    Control,
    TakesAnySize,
    family_of,
    images_of,
    require_of_codec,
)
from fvtrain_plugins.data.buckets import buckets_of, video_shape
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.control_files import with_control_files
from fvtrain_plugins.data.listings import list_items
from fvtrain_plugins.preprocessing import migrations
from fvtrain_plugins.preprocessing.encoding import Cutting
from fvtrain_plugins.preprocessing.job import run_job
from fvtrain_plugins.preprocessing.options import DEFAULT_FAMILY, PreprocessOptions
from fvtrain_plugins.preprocessing.writer import DatasetWriter
from fvtrain_plugins.protocols.data import family_fields
from fvtrain_plugins.protocols.family import family_with, name_of_family
from fvtrain_plugins.sampling.source import sampling_run


def preprocess(options: PreprocessOptions) -> None:
    """Encode this rank's share of `options.input` into the dataset `options.output`."""
    masks = "none" if options.first_frames or options.text_only else options.masks
    trigger = options.trigger and options.trigger.strip()
    items = list_items(options.input.expanduser(), options.text_only, masks, trigger)
    if not items:
        raise UsageError(f"{options.input} holds nothing to encode")
    if not items[0].video:
        _refuse_flags_for_clips(options)
    run = _open_model(options)
    refuse_idle_gpus(run.settings.run.device)
    run_job(_writer(run, items, options, trigger), update=options.update)


def _refuse_flags_for_clips(options: PreprocessOptions) -> None:
    flags = {
        "--buckets": options.buckets,
        "--samples-per-clip": options.samples_per_clip > 1,
        "--first-frames": options.first_frames,
        "--masks alpha": options.masks == "alpha",
    }
    for flag, is_set in flags.items():
        if is_set:
            raise UsageError(f"{flag} needs clips or images, and here there are only prompts")


def _open_model(options: PreprocessOptions) -> Run:
    """Return a run with the family and its codec, and no role."""
    if not options.recipe:
        family = options.family or DEFAULT_FAMILY
        overrides = [*options.overrides, *_family_overrides(family, options)]
        return sampling_run({family: {}}, Path.cwd(), overrides)
    recipe = load_recipe(options.recipe, options.overrides)
    families = _providers(recipe, FAMILY)
    if not families:
        raise UsageError(f"{recipe.name} selects no model family")
    for assignment in _family_overrides(next(iter(families)), options):
        recipe.override(assignment)
    device = recipe.validate(Settings, recipe.values).run.device
    tables = _providers(recipe, FAMILY) | _providers(recipe, CODEC)
    for name, plugin in load_plugins(recipe).items():
        if isinstance(getattr(plugin.instance, "control", None), Control):
            tables[name] = plugin.table
    return sampling_run(tables, Path.cwd(), [f"run.device={device}"], trusted=True)


def _family_overrides(family: str, options: PreprocessOptions) -> list[str]:
    values = {
        "model": options.model,
        "frames": max(options.lengths, default=options.frames),
        "height": options.height,
        "width": options.width,
    }
    return [
        f"plugins.{family}.{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value
    ]


def _providers(recipe: Recipe, service: str) -> dict[str, dict[str, Any]]:
    """Return the table of each plugin that provides `service`."""
    return {
        name: plugin.table
        for name, plugin in load_plugins(recipe).items()
        if service in getattr(plugin.instance, "provides", ())
    }


def _writer(
    run: Run, items: list[Item], options: PreprocessOptions, trigger: str | None
) -> DatasetWriter:
    require_of_codec(run, "preprocess", "encode_text", "stride", "fps")
    if items[0].video:
        require_of_codec(run, "preprocess", "encode", "fingerprint")
    table, codec = run.plugins[name_of_family(run)].table, family_of(run).codec
    frames, height, width = video_shape(run)
    shape = table.get("frames", frames), table.get("height", height), table.get("width", width)
    images, output = images_of(run), options.output.expanduser()
    cutting = _cutting(run, options)
    lacks_images = images and 0 not in images.counts and not items[0].video
    if lacks_images and not (options.text_only or migrations.is_old_dataset(output)):
        raise UsageError(
            f"this model starts from an image, and {options.input} has only prompts. Name an "
            "image for each and pass --first-frames, or pass --text-only for another model"
        )
    fps, fields = options.fps or codec.fps, family_fields(run)
    if controls := [] if options.text_only else Control.all_of(run):
        if options.first_frames or not items[0].video:
            raise UsageError(
                f"the model takes {controls[0].name}, which comes with whole clips. To distil it "
                f"without those, give plugins.prompts a file with a column {controls[0].name}"
            )
        items = with_control_files(items, controls)
    return DatasetWriter(
        items, codec, shape, fps, output, fields, images, cutting, None, trigger, controls
    )


def _cutting(run: Run, options: PreprocessOptions) -> Cutting:
    stride, images = family_of(run).codec.stride[0], images_of(run)
    if options.buckets:
        family_with(run, TakesAnySize, "--buckets")
    for length in options.lengths:
        if (length - 1) % stride:
            raise UsageError(f"--lengths: {length} is not one more than a multiple of {stride}")
    if options.first_frames and (images is None or images.count > 1):
        raise UsageError("--first-frames needs a model whose videos start from one image")
    sizes = buckets_of(run)
    always_crops = options.crop or migrations.is_old_dataset(options.output.expanduser())
    return Cutting(
        buckets=sizes if options.buckets else [],
        lengths=options.lengths,
        samples_per_clip=options.samples_per_clip,
        first_frames=options.first_frames,
        spare_sizes=[] if always_crops else sizes,
    )
