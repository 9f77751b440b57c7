"""Train nano's shipped weights again, from nothing."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain import add_overrides


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain remake-nano", description=__doc__)
    text = "holds each stage's run, and the result in weights/ (default: runs/nano)"
    parser.add_argument("--output", type=Path, default=Path("runs/nano"), metavar="DIR", help=text)
    add_overrides(parser)
    options = parser.parse_args(arguments)

    from fvtrain_plugins.wan.nano_weights import remake

    output = options.output.expanduser().resolve()
    remake(output / "weights", output, options.set)
    print(f"nano's weights are in {output / 'weights'}")
