"""Train nano's shipped weights again: glide's from nothing, and swerve's from glide's teacher."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_overrides


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain remake-nano", description=__doc__)
    parser.add_argument("--world", choices=["glide", "swerve"], default="glide")
    text = "holds each stage's run, and the result (default: runs/nano, or runs/swerve)"
    parser.add_argument("--output", type=Path, metavar="DIR", help=text)
    add_overrides(parser)
    options = parser.parse_args(arguments)

    from fvtrain_plugins.wan.nano_weights import remake

    is_glide = options.world == "glide"
    output = options.output or Path("runs", "nano" if is_glide else options.world)
    output = output.expanduser().resolve()
    weights = output / ("weights" if is_glide else "swerve_weights")
    remake(weights, output, options.set, options.world)
    print(f"nano's weights are in {weights}")
