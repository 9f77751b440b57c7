"""Train nano's weights again: glide's from nothing, then swerve's, then weave's or steer's."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_overrides


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain remake-nano", description=__doc__)
    parser.add_argument("--world", choices=["glide", "swerve", "weave", "steer"], default="glide")
    text = "holds each stage's run, and the result (default: runs/nano, or runs/WORLD)"
    parser.add_argument("--output", type=Path, metavar="DIR", help=text)
    add_overrides(parser)
    options = parser.parse_args(arguments)

    from fvtrain_plugins.nano.remake import remake

    print(f"nano's weights are in {remake(options.world, options.output, options.set)}")
