"""Writes one rank's shards of a dataset, and prints the progress and the summary."""

import re
import sys
from collections import Counter
from collections.abc import Callable

from fvtrain import UsageError
from fvtrain.system.job_environment import rank_and_world
from fvtrain.system.progress import progress_bar
from fvtrain_plugins.data.dataset_folder import CROPPED, SKIPPED
from fvtrain_plugins.data.sizes import NOTABLE_CROP
from fvtrain_plugins.preprocessing.reuse import is_complete, pending_shards
from fvtrain_plugins.preprocessing.writer import DatasetWriter
from fvtrain_plugins.protocols.family import pixel_frames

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
    skipped, cropped, samples = writer.finish(), writer.omissions("cropped"), writer.samples()
    for entry in skipped[:LISTED_SKIPS]:
        print(f"skipped {entry['file']}: {entry['reason']}", file=sys.stderr)
    if not samples:
        raise UsageError(f"every clip was skipped; {writer.output / SKIPPED} says why")
    if writer.has_videos:
        print(*_bucket_table(writer, samples), *_omission_table(writer, skipped), sep="\n")
    if cuts := [entry["tokens_cut"] for entry in cropped if "tokens_cut" in entry]:
        print(
            f"{len(cuts)} captions are longer than the model reads, and lost up to {max(cuts)} "
            f"tokens ({writer.output / CROPPED})"
        )
    if writer.masked:
        print(f"{len(writer.masked)} of {len(writer.items)} clips have a mask")
    total = f"{samples.total()} samples in {writer.output}"
    print(f"{total}; {len(skipped)} skipped ({writer.output / SKIPPED})")


def _bucket_table(writer: DatasetWriter, samples: Counter[tuple[int, ...]]) -> list[str]:
    rows = [
        (pixel_frames(writer.codec, latents), height, width, count)
        for (latents, height, width), count in sorted(samples.items())
    ]
    header = ("frames", "height", "width", "samples")
    return ["".join(f"{cell:>8}" for cell in row) for row in (header, *rows)]


def _omission_table(writer: DatasetWriter, skipped: list[dict[str, str]]) -> list[str]:
    cropped, listing = writer.omissions("cropped"), writer.output / CROPPED
    rows = Counter(f"skipped: {re.split(r'[:,] ', entry['reason'])[0]}" for entry in skipped)
    if shares := [entry["picture_lost"] for entry in cropped if "picture_lost" in entry]:
        advice = "" if writer.cutting.buckets else "; --buckets keeps their shapes"
        lost = f"{NOTABLE_CROP:.0%} to {max(shares):.0%} of the picture"
        rows[f"cropped by {lost}{advice} ({listing})"] = len(shares)
    if seconds := [entry["seconds_unused"] for entry in cropped if "seconds_unused" in entry]:
        unused = f"{sum(seconds):,.0f} s unused in all"
        rows[f"cut short, with {unused}; --samples-per-clip takes more ({listing})"] = len(seconds)
    lines = [f"{count:>8}  {label}" for label, count in rows.items()]
    return [f"{'files':>8}", *lines] if lines else []
