"""Compares a checkpoint's weight file with its checksum, under whichever name it is opened."""

from collections.abc import Iterable
from pathlib import Path

from fvtrain import Checkpoint
from fvtrain.parallel.ranks import Ranks


def checkpoint_of(path: Path) -> Checkpoint | None:
    """Return the checkpoint that holds the weight file `path`, whole or in shards."""
    if not all((path.parent / name).is_file() for name in ("state.json", "checksums.json")):
        return None
    checkpoint = Checkpoint(path.parent)
    return checkpoint if checkpoint.holds(path.name) else None


def verify(paths: Iterable[Path], ranks: Ranks | None = None) -> None:
    """Files outside checkpoints pass. With `ranks`, call it on all of them: they share the work."""
    for path in paths:
        # In the Hub's cache a link lies in the checkpoint. Elsewhere the link's target does.
        for name in dict.fromkeys((path, path.resolve())):
            if checkpoint := checkpoint_of(name):
                if ranks and ranks.world > 1:
                    ranks.connect()
                checkpoint.verify([name.name], ranks)
