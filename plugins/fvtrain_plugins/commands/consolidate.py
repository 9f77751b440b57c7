"""Write whole weight files for a checkpoint that holds only shards.

fvtrain reads either kind. This is for other programs, and for handing one file to someone.
"""

from argparse import ArgumentParser
from pathlib import Path

import fvtrain


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain consolidate", description=__doc__)
    text = "a checkpoint, or a run folder for its newest one"
    parser.add_argument("source", type=Path, metavar="SOURCE", help=text)
    source = parser.parse_args(arguments).source.expanduser().resolve()
    checkpoint = fvtrain.Checkpoint.at(source)
    try:
        written = checkpoint.consolidate()
    except OSError as error:
        raise fvtrain.RunError(f"could not write to {checkpoint.path}: {error}") from error
    for name in written:
        print(f"wrote {checkpoint.path / name}")
    if not written:
        print(f"{checkpoint.path} has its whole weight files already")
