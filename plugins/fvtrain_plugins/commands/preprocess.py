"""Encode captioned videos and stills, or prompts alone, into FastVideo-compatible Parquet.

Run it again to resume. Under --nproc, torchrun or the Slurm script, the ranks share the work.
"""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_nproc, add_overrides, positive
from fvtrain.cli.relaunch import relaunch_on_ranks
from fvtrain_plugins.preprocessing.options import DEFAULT_FAMILY, PreprocessOptions


def main(arguments: list[str]) -> None:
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
    text = "what limits the loss: NAME_mask files beside the clips (the default), or their alpha"
    add("--masks", choices=("files", "alpha", "none"), default="files", help=text)
    text = "put it in place of [trigger], or else before each caption that lacks it"
    add("--trigger", metavar="WORD", help=text)
    add("--update", action="store_true", help="encode clips again whose files have changed")
    add_nproc(parser)
    add_overrides(parser)
    flags = vars(parser.parse_args(arguments))
    nproc, overrides = flags.pop("nproc"), flags.pop("set")
    options = PreprocessOptions(**flags, overrides=overrides)
    relaunch_on_ranks(["preprocess", *arguments], nproc)

    from fvtrain_plugins.preprocessing.preprocess import preprocess

    preprocess(options)


def _lengths(text: str) -> list[int]:
    return sorted({positive(part) for part in text.split(",")})
