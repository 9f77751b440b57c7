"""Encode captioned videos, or prompts alone, into FastVideo-compatible Parquet.

Run it again to resume. Under --nproc, torchrun or the Slurm script, the ranks share the work.
"""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import fvtrain
from fvtrain import UsageError
from fvtrain.cli import add_nproc, add_overrides, positive
from fvtrain_plugins.commands.arguments import make_folder
from fvtrain_plugins.launch.local import launch

if TYPE_CHECKING:
    from fvtrain import Run
    from fvtrain_plugins.data.preprocess import Preprocessor

LISTED_SKIPS = 20


def main(arguments: list[str]) -> int:
    parser = ArgumentParser("fvtrain preprocess", description=__doc__)
    add = parser.add_argument
    add("input", type=Path, help="a folder of clips, a listing of them, or a file of prompts")
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--model", help="a diffusers pipeline folder or Hub id")
    model.add_argument("--recipe", help="take the model and the video's shape from a recipe")
    add("--output", type=Path, required=True, metavar="DIR")
    for name, default in (("frames", 81), ("height", 480), ("width", 832)):
        add(f"--{name}", type=positive, metavar="N", help=f"default: the recipe's, or {default}")
    add("--fps", type=float, help="the rate at which frames are taken (default: the model's)")
    add("--text-only", action="store_true", help="encode the captions and not the clips")
    add_nproc(parser)
    add_overrides(parser)
    options = parser.parse_args(arguments)
    if options.fps is not None and not 0 < options.fps <= 1000:
        raise UsageError(f"--fps must be above 0 and at most 1000, not {options.fps}")
    if options.nproc > 1 and "RANK" not in os.environ:
        return launch(["preprocess", *arguments], options.nproc)

    from fvtrain_plugins.data.clips import list_items
    from fvtrain_plugins.data.preprocess import Preprocessor

    items = list_items(options.input.expanduser(), options.text_only)
    if not items:
        raise UsageError(f"{options.input} holds nothing to encode")
    run = _open_model(options)
    fvtrain.refuse_idle_gpus(run.settings.run.device)
    family = run.services["family"]
    shape = (family.options.frames, family.options.height, family.options.width)
    fps = options.fps or family.codec.fps
    job = Preprocessor(items, family.codec, shape, fps, make_folder(options.output))
    job.claim(str(family.options.model))
    _encode_own_shards(job)
    if not job.unfinished():
        _report(job)
    return 0


def _open_model(options: Namespace) -> "Run":
    from fvtrain import load_plugins, load_recipe
    from fvtrain_plugins.sampling.source import sampling_run

    overrides = options.set + [
        f"plugins.wan.{name}={json.dumps(value, ensure_ascii=False)}"
        for name in ("model", "frames", "height", "width")
        if (value := getattr(options, name))
    ]
    if options.model:
        return sampling_run({"wan": {}}, Path.cwd(), overrides)
    recipe = load_recipe(options.recipe, overrides)
    device = recipe.validate(fvtrain.Settings, recipe.values).run.device
    plugins = load_plugins(recipe)
    tables = {
        name: plugin.table
        for name, plugin in plugins.items()
        if {"family", "codec"} & {*getattr(plugin.instance, "provides", ())}
    }
    return sampling_run(tables, Path.cwd(), [f"run.device={device}"], trusted=True)


def _encode_own_shards(job: "Preprocessor") -> None:
    from rich.progress import Progress

    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    shards = [shard for shard in job.unfinished() if shard % world == rank]
    live = rank == 0 and sys.stdout.isatty()
    with Progress(disable=not live) as bar:
        task = bar.add_task("encoding", total=sum(len(job.shards[shard]) for shard in shards))
        for done, shard in enumerate(shards, 1):
            job.write_shard(shard, lambda: bar.advance(task))
            if not live:
                print(f"rank {rank}: {done} of {len(shards)} shards", flush=True)


def _report(job: "Preprocessor") -> None:
    skipped = job.finish()
    for entry in skipped[:LISTED_SKIPS]:
        print(f"skipped {entry['file']}: {entry['reason']}", file=sys.stderr)
    listing = job.output / "skipped.jsonl"
    if len(skipped) == len(job.items):
        raise UsageError(f"every clip was skipped; {listing} says why")
    written = len(job.items) - len(skipped)
    print(f"{written} samples in {job.output}; {len(skipped)} skipped ({listing})")
