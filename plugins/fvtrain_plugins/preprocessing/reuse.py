"""Decides what a `DatasetWriter` may keep of an earlier attempt, and refuses any other dataset.

The ranks share nothing but the folder. Rank 0 claims it and writes the manifest; each rank then
checks and writes only its own shards.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import RunError, UsageError, write_file
from fvtrain.errors import listed
from fvtrain.system.outputs import claimed, make_folder
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.dataset_folder import MANIFEST, MODELS, SHARDS, SKIPPED
from fvtrain_plugins.data.parquet_store import opened
from fvtrain_plugins.preprocessing import migrations
from fvtrain_plugins.preprocessing.writer import DatasetWriter

PATIENCE = 1800  # seconds that a rank waits for rank 0 to begin the dataset
TOLERANCE = 0.2  # between two devices' embeddings of a caption. Unrelated ones differ by 1.4
NOT_COMPARED = ("shard_items", MODELS, *migrations.RETIRED_KEYS)
KEY_DESCRIPTIONS = {
    "items": "number of clips or prompts",
    "items_sha256": "list of clips, captions or time ranges",
    "keeps_picture": "--crop",
    "masks": "--masks, or with none beside its clips",
    "trigger": "--trigger",
}


@contextmanager
def pending_shards(
    writer: DatasetWriter, rank: int, world: int, update: bool
) -> Iterator[list[int]]:
    """Begin or resume the dataset, and yield the shards that this rank has yet to write."""
    with claimed(writer.output) if rank == 0 else nullcontext():
        has_data = writer.folder.has_data()
        if rank == 0:
            _begin(writer)
        else:
            _wait_for_beginning(writer)
        yield _unwritten_shards(writer, rank, world, update or not has_data)


def _begin(writer: DatasetWriter) -> None:
    manifest = _matching_manifest(writer)
    if manifest is None:  # whatever was begun here before has made no sample
        manifest = writer.manifest
        for stale in writer.folder.lists():
            stale.unlink(missing_ok=True)
    make_folder(writer.output / SHARDS)
    write_file(writer.output / MANIFEST, json.dumps(manifest, indent=1))


def _wait_for_beginning(writer: DatasetWriter) -> None:
    deadline = time.monotonic() + PATIENCE
    while _matching_manifest(writer) is None:
        if time.monotonic() > deadline:
            raise RunError(f"rank 0 has not begun {writer.output}, which all ranks must share")
        time.sleep(0.5)


def _matching_manifest(writer: DatasetWriter) -> dict[str, Any] | None:
    """Return the folder's manifest if it is this job's, or None if the job may begin anew."""
    output = writer.output
    # Look for data before the manifest: another rank writes them in the opposite order.
    has_data = writer.folder.has_data()
    existing = list(filter(os.path.lexists, [output / MANIFEST, *writer.folder.lists()]))
    stored = writer.folder.manifest()
    if stored is None:
        if existing:
            problem = f"{existing[0]} is damaged, or is not from a dataset that fvtrain began"
            raise UsageError(f"{problem}; use a new --output")
        if has_data:
            raise UsageError(f"{output} already holds other Parquet files; use a new --output")
        return None
    changed = _differences(stored, writer.manifest)
    if has_data and not changed and not _has_same_text_encoder(writer, stored):
        changed = ["text_encoder"]
    if changed and has_data:
        names = ", another ".join(KEY_DESCRIPTIONS.get(key, key) for key in changed)
        raise UsageError(f"{output} was begun with another {names}; use a new --output")
    if changed or (migrations.is_old_manifest(stored) and not has_data):
        return None
    writer.shard_items = stored["shard_items"]
    return stored


def _differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    keys = (key for key in current | stored if key not in NOT_COMPARED)
    changed = [key for key in keys if stored.get(key) != current.get(key)]
    models = stored.get(MODELS, {})
    changed += [name for name, value in current[MODELS].items() if models.get(name, value) != value]
    return list(dict.fromkeys(changed))


def _has_same_text_encoder(writer: DatasetWriter, stored: dict[str, Any]) -> bool:
    """Where there are no fingerprints to compare, a stored caption is encoded again."""
    if "text_encoder" in stored.get(MODELS, {}) and "text_encoder" in writer.manifest[MODELS]:
        return True
    shards = (writer.output / SHARDS).glob("data_chunk_*.parquet")
    path = next((path for path in sorted(shards) if _schema_of(path)), None)
    if path is None:
        return True
    names = columns.tensor_columns("text_embedding")
    with opened(path) as file:
        row = file.read_row_group(0, ["caption", *names]).slice(0, 1).to_pylist()[0]
    rows = (row, writer.encoder.text(row["caption"]))
    before, now = (columns.unpack(*(sample[name] for name in names)) for sample in rows)
    return before.shape == now.shape and bool((now - before).norm() <= TOLERANCE * before.norm())


def _schema_of(path: Path) -> Any:
    """Return None if the file is absent or cut short."""
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return None


def _unwritten_shards(writer: DatasetWriter, rank: int, world: int, update: bool) -> list[int]:
    shards, changed = [], []
    for shard in range(rank, len(writer.shards), world):
        if not _is_written(writer, shard):
            shards.append(shard)
        elif clips := _changed_clips(writer, shard):
            shards.append(shard)
            changed += clips
    if changed and not update:
        raise UsageError(
            f"clips, their masks or their controls have changed, come or gone since "
            f"{writer.output} was made: {listed(changed, 3)}. Use a new --output, or pass --update "
            "to encode their shards again. "
            "Runs on this dataset then resume only with --allow-changes"
        )
    if shards:
        (writer.output / SKIPPED).unlink(missing_ok=True)
    for shard in shards:
        if _schema_of(writer.folder.shard(shard)) is None:
            writer.folder.shard(shard).unlink(missing_ok=True)
        writer.folder.receipt(shard, "skipped").unlink(missing_ok=True)
    return shards


def _is_written(writer: DatasetWriter, shard: int) -> bool:
    """Whether the shard is whole and has its receipt. Refuse a foreign file of its name."""
    path, has_receipt = writer.folder.shard(shard), writer.folder.receipt(shard, "skipped").exists()
    if not path.exists():
        return writer.folder.has_no_samples(shard, len(writer.shards[shard]))
    schema = _schema_of(path)
    if not (columns.METADATA_KEY in (schema.metadata or {}) if schema else has_receipt):
        raise UsageError(f"{path} is not a file that fvtrain made; move it, or use a new --output")
    return schema is not None and writer.folder.read_receipt(shard, "skipped") is not None


def _changed_clips(writer: DatasetWriter, shard: int) -> list[str]:
    before = writer.folder.read_receipt(shard, "sources")
    if before is None:  # prompts have none, and releases up to 0.2 recorded none
        return []
    triples = zip(writer.shards[shard], before, writer.sources(shard), strict=False)
    return [str(writer.items[number].video) for number, old, new in triples if old != new]


def is_complete(writer: DatasetWriter) -> bool:
    """Whether every rank has written its shards."""
    shards = range(len(writer.shards))
    has_receipts = all(writer.folder.receipt(shard, "skipped").exists() for shard in shards)
    return has_receipts and all(_is_written(writer, shard) for shard in shards)
