"""Encode captioned videos and stills, or prompts alone, into FastVideo-compatible Parquet.

Run it again to resume. Under --nproc, torchrun or the Slurm script, the ranks share the work.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fvtrain
from fvtrain import UsageError
from fvtrain.cli.arguments import add_nproc, add_overrides, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain.plugins.loading import load_plugins

if TYPE_CHECKING:
    from fvtrain import Recipe, Run
    from fvtrain_plugins.data.clip_folders import Item
    from fvtrain_plugins.preprocessing.encoding import Cutting
    from fvtrain_plugins.preprocessing.writer import Preprocessor

LISTED_SKIPS, PROGRESS_LINES = 20, 20
DEFAULT_FAMILY = "wan"
SIZES = ("frames", "height", "width")


def main(arguments: list[str]) -> int:
    from fvtrain.parallel.devices import refuse_idle_gpus

    parser = ArgumentParser("fvtrain preprocess", description=__doc__)
    add = parser.add_argument
    add("input", type=Path, help="a folder of clips, a listing of them, or a file of prompts")
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--model", help="a diffusers pipeline folder or Hub id")
    model.add_argument("--recipe", help="take the model and the video's shape from a recipe")
    text = f"the plugin that --model belongs to (default: {DEFAULT_FAMILY})"
    add("--family", metavar="NAME", help=text)
    add("--output", type=Path, required=True, metavar="DIR")
    for name, default in (("frames", 81), ("height", 480), ("width", 832)):
        add(f"--{name}", type=positive, metavar="N", help=f"default: the recipe's, or {default}")
    add("--fps", type=float, help="the rate at which frames are taken (default: the model's)")
    add("--buckets", action="store_true", help="keep each clip's shape, at about that area")
    text = "crop a clip however much it loses (default: it keeps its shape if that is over a third)"
    add("--crop", action="store_true", help=text)
    text = "for --buckets, in place of --frames: a sample has the most of these that are left"
    add("--lengths", type=_lengths, default=[], metavar="N,N", help=text)
    text = "take up to N from a long clip, one after another"
    add("--samples-per-clip", type=positive, default=1, metavar="N", help=text)
    text = "encode only each caption and image, or a clip's first frame, for distillation"
    add("--first-frames", action="store_true", help=text)
    add("--text-only", action="store_true", help="encode the captions and not the clips")
    add("--update", action="store_true", help="encode clips again whose files have changed")
    add_nproc(parser)
    add_overrides(parser)
    options = parser.parse_args(arguments)
    if options.fps is not None and not 0 < options.fps <= 1000:
        raise UsageError(f"--fps must be above 0 and at most 1000, not {options.fps}")
    if options.family and options.recipe:
        raise UsageError("--family goes with --model; a recipe selects its own")
    _check_cutting(options)
    relaunch_on_ranks(["preprocess", *arguments], options.nproc)

    from fvtrain_plugins.data.listings import list_items

    items = list_items(options.input.expanduser(), options.text_only)
    if not items:
        raise UsageError(f"{options.input} holds nothing to encode")
    if not items[0].video and (flags := _cutting_flags(options)):
        raise UsageError(f"{flags[0]} needs clips or images, and here there are only prompts")
    run = _open_model(options)
    refuse_idle_gpus(run.settings.run.device)
    do_own_share(_job(run, items, options), update=options.update)
    return 0


def do_own_share(
    job: "Preprocessor", *, update: bool = False, prepare: Callable[[], None] | None = None
) -> None:
    """`prepare` is called if this rank has work. The rank that finishes last reports."""
    from fvtrain_plugins.preprocessing.reuse import is_complete, own_shards

    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    with own_shards(job, rank, world, update) as shards:
        if shards and prepare:
            prepare()
        _encode(job, shards, rank)
        if is_complete(job):
            _report(job)


def _lengths(text: str) -> list[int]:
    return sorted({positive(part) for part in text.split(",")})


def _cutting_flags(options: Namespace) -> list[str]:
    given = {
        "--buckets": options.buckets,
        "--lengths": options.lengths,
        "--samples-per-clip": options.samples_per_clip > 1,
        "--first-frames": options.first_frames,
    }
    return [flag for flag, value in given.items() if value]


def _check_cutting(options: Namespace) -> None:
    if options.lengths:
        if options.frames or not options.buckets:
            raise UsageError("--lengths goes with --buckets, and in place of --frames")
        options.frames = max(options.lengths)
    if options.first_frames and (options.lengths or options.samples_per_clip > 1):
        raise UsageError("--first-frames takes one frame, so no --lengths or --samples-per-clip")


def _open_model(options: Namespace) -> "Run":
    """A run with the family and its codec, and no role."""
    from fvtrain_plugins.api import CODEC, FAMILY
    from fvtrain_plugins.sampling.source import sampling_run

    if options.model:
        family = options.family or DEFAULT_FAMILY
        return sampling_run({family: {}}, Path.cwd(), options.set + _flags_for(family, options))
    recipe = fvtrain.load_recipe(options.recipe, options.set)
    families = _providers(recipe, FAMILY)
    if not families:
        raise UsageError(f"{recipe.name} selects no model family")
    for assignment in _flags_for(next(iter(families)), options):
        recipe.override(assignment)
    device = recipe.validate(fvtrain.Settings, recipe.values).run.device
    tables = _providers(recipe, FAMILY) | _providers(recipe, CODEC)
    return sampling_run(tables, Path.cwd(), [f"run.device={device}"], trusted=True)


def _flags_for(family: str, options: Namespace) -> list[str]:
    """Each flag sets the family's key of the same name."""
    return [
        f"plugins.{family}.{name}={json.dumps(value, ensure_ascii=False)}"
        for name in ("model", *SIZES)
        if (value := getattr(options, name))
    ]


def _providers(recipe: "Recipe", service: str) -> dict[str, dict[str, Any]]:
    """The table of each plugin that provides `service`."""
    return {
        name: plugin.table
        for name, plugin in load_plugins(recipe).items()
        if service in getattr(plugin.instance, "provides", ())
    }


def _job(run: "Run", items: list["Item"], options: Namespace) -> "Preprocessor":
    from fvtrain_plugins.api import family_of, images_of, require_of_codec
    from fvtrain_plugins.preprocessing.reuse import earlier_release
    from fvtrain_plugins.preprocessing.writer import Preprocessor
    from fvtrain_plugins.protocols.data import family_fields
    from fvtrain_plugins.protocols.family import name_of_family

    require_of_codec(run, "preprocess", "encode_text", "stride", "fps")
    if items[0].video:
        require_of_codec(run, "preprocess", "encode", "fingerprint")
    name, codec = name_of_family(run), family_of(run).codec
    table, (_, frames, height, width) = run.plugins[name].table, family_of(run).latent_shape
    time, rows, columns = codec.stride
    shape = (
        table.get("frames", (frames - 1) * time + 1),
        table.get("height", height * rows),
        table.get("width", width * columns),
    )
    images, cutting = images_of(run), _cutting(run, options)
    lacks_images = images and 0 not in images.counts and not items[0].video
    if lacks_images and not (options.text_only or earlier_release(options.output)):
        raise UsageError(
            f"this model starts from an image, and {options.input} has only prompts. Name an "
            "image for each and pass --first-frames, or pass --text-only for another model"
        )
    fps, output = options.fps or codec.fps, options.output.expanduser()
    return Preprocessor(items, codec, shape, fps, output, family_fields(run), images, cutting)


def _cutting(run: "Run", options: Namespace) -> "Cutting":
    from fvtrain_plugins import api
    from fvtrain_plugins.data.buckets import buckets_of
    from fvtrain_plugins.preprocessing.encoding import Cutting
    from fvtrain_plugins.preprocessing.reuse import earlier_release

    family, images = api.family_of(run), api.images_of(run)
    if options.buckets:
        api.family_with(run, api.TakesAnySize, "--buckets")
    if odd := [each for each in options.lengths if (each - 1) % family.codec.stride[0]]:
        problem = f"one more than a multiple of {family.codec.stride[0]}"
        raise UsageError(f"--lengths: {odd[0]} is not {problem}")
    if options.first_frames and (images is None or images.count > 1):
        raise UsageError("--first-frames needs a model whose videos start from one image")
    sizes, crops = buckets_of(run), options.crop or earlier_release(options.output)
    return Cutting(
        buckets=sizes if options.buckets else [],
        lengths=options.lengths,
        samples_per_clip=options.samples_per_clip,
        first_frames=options.first_frames,
        spare_sizes=[] if crops else sizes,
    )


def _encode(job: "Preprocessor", shards: list[int], rank: int) -> None:
    from rich.progress import Progress

    live, items = rank == 0 and sys.stdout.isatty(), job.shards
    every = max(1, len(shards) // PROGRESS_LINES)
    with Progress(disable=not live) as bar:
        task = bar.add_task("encoding", total=sum(len(items[shard]) for shard in shards))
        for done, shard in enumerate(shards, 1):
            job.write_shard(shard, lambda: bar.advance(task))
            if not live and done % every == 0:
                print(f"rank {rank}: {done} of {len(shards)} shards", flush=True)


def _report(job: "Preprocessor") -> None:
    from fvtrain_plugins.preprocessing.summary import summary

    for entry in job.finish()[:LISTED_SKIPS]:
        print(f"skipped {entry['file']}: {entry['reason']}", file=sys.stderr)
    if not job.samples():
        raise UsageError(f"every clip was skipped; {job.output / 'skipped.jsonl'} says why")
    print(summary(job))
