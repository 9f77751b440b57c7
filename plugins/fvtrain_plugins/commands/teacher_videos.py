"""Make a Parquet dataset of the teacher's own videos, for a method that needs clips.

Run it again to resume. Under --nproc, torchrun or the Slurm script, the ranks share the work.
"""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_nproc, add_overrides, at_most, positive
from fvtrain.cli.relaunch import relaunch_on_ranks


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain teacher-videos", description=__doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a recipe or a run, for its teacher and the videos' size")
    add("--prompts", type=Path, required=True, metavar="FILE")
    add("--output", type=Path, required=True, metavar="DIR")
    add("--limit", type=positive, metavar="N", help="take only the first N prompts")
    add("--samples-per-prompt", type=at_most(10**6), default=1, metavar="N")
    add("--seed", type=int, default=0, metavar="N")
    add("--steps", type=int, help="of the Euler solver (default: 48, or 16 on nano)")
    add("--shift", type=float, help="of the Euler solver (default: 5, or 3 on nano)")
    text = "one number, or HIGH,LOW for two experts (default: 5; 4,3 for two experts; 1 on nano)"
    add("--guidance", type=guidance, help=text)
    add_nproc(parser)
    add_overrides(parser)
    flags = vars(parser.parse_args(arguments))
    nproc, overrides = flags.pop("nproc"), flags.pop("set")
    relaunch_on_ranks(["teacher-videos", *arguments], nproc)

    from fvtrain_plugins.preprocessing.teacher_videos import make_teacher_videos

    make_teacher_videos(**flags, overrides=overrides)


def guidance(text: str) -> float | tuple[float, float]:
    high, comma, low = text.partition(",")
    return (float(high), float(low)) if comma else float(high)
