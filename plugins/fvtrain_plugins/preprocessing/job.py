"""Writes one rank's shards of a dataset, and shows the progress."""

import sys
from collections.abc import Callable

from fvtrain import UsageError
from fvtrain.system.progress import progress_bar
from fvtrain_plugins.data.dataset_folder import SKIPPED
from fvtrain_plugins.preprocessing.reuse import is_complete, pending_shards
from fvtrain_plugins.preprocessing.summary import summary
from fvtrain_plugins.preprocessing.writer import DatasetWriter
from fvtrain_plugins.sampling.source import rank_and_world

LISTED_SKIPS, PROGRESS_LINES = 20, 20


def run_job(
    writer: DatasetWriter, *, update: bool = False, prepare: Callable[[], None] | None = None
) -> None:
    """Call `prepare` if this rank has shards to write. The last rank to end prints the summary."""
    rank, world = rank_and_world()
    with pending_shards(writer, rank, world, update) as shards:
        if shards and prepare:
            prepare()
        _write_shards(writer, shards, rank)
        if is_complete(writer):
            _finish(writer)


def _write_shards(writer: DatasetWriter, shards: list[int], rank: int) -> None:
    has_bar, every = rank == 0 and sys.stdout.isatty(), max(1, len(shards) // PROGRESS_LINES)
    items = sum(len(writer.shards[shard]) for shard in shards)
    with progress_bar("encoding", items, shown=has_bar) as update:
        for done, shard in enumerate(shards, 1):
            writer.write_shard(shard, lambda: update(advance=1))
            if not has_bar and done % every == 0:
                print(f"rank {rank}: {done} of {len(shards)} shards", flush=True)


def _finish(writer: DatasetWriter) -> None:
    for entry in writer.finish()[:LISTED_SKIPS]:
        print(f"skipped {entry['file']}: {entry['reason']}", file=sys.stderr)
    if not writer.samples():
        raise UsageError(f"every clip was skipped; {writer.output / SKIPPED} says why")
    print(summary(writer))
