"""Decides what of an earlier attempt a `Preprocessor` may keep, and refuses any other dataset.

The ranks share nothing but the folder. Rank 0 claims it and writes the manifest; each rank then
checks and writes only its own shards.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import RunError, UsageError, write_file
from fvtrain.errors import listed
from fvtrain.system.outputs import claimed, make_folder
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.dataset_folder import CROPPED, MANIFEST, SHARDS, SKIPPED, DatasetFolder
from fvtrain_plugins.data.parquet_store import opened
from fvtrain_plugins.preprocessing.writer import MODELS, Preprocessor

PATIENCE = 1800  # seconds that a rank waits for rank 0 to begin the dataset
TOLERANCE = 0.2  # between two devices' embeddings of a caption. Unrelated ones differ by 1.4
NOT_COMPARED = ("shard_items", "model", MODELS)  # up to 0.2, "model" held the model's path
IN_WORDS = {
    "items": "number of clips or prompts",
    "items_sha256": "list of clips, captions or time ranges",
    "keeps_picture": "--crop",
}


def earlier_release(output: Path) -> dict[str, Any]:
    """The manifest of a dataset that a release up to 0.2 began, to go on with its defaults."""
    manifest = DatasetFolder(output.expanduser()).manifest()
    return manifest if manifest and MODELS not in manifest and _has_data(output) else {}


@contextmanager
def own_shards(job: Preprocessor, rank: int, world: int, update: bool) -> Iterator[list[int]]:
    """Begin the job or go on with it. Yields the shards that this rank has yet to write."""
    if rank == 0:
        with claimed(job.output):
            has_data = _has_data(job.output)
            _begin(job)
            yield _outstanding(job, rank, world, update or not has_data)
    else:
        has_data = _has_data(job.output)
        _wait_for_beginning(job)
        yield _outstanding(job, rank, world, update or not has_data)


def _has_data(output: Path) -> bool:
    return any(output.expanduser().rglob("*.parquet"))


def _begin(job: Preprocessor) -> None:
    manifest = _adopted_manifest(job)
    if manifest is None:  # whatever was begun here before has made no sample
        manifest = job.manifest
        receipts = (job.output / SHARDS).glob("data_chunk_*.json")
        for stale in (job.output / SKIPPED, job.output / CROPPED, *receipts):
            stale.unlink(missing_ok=True)
    make_folder(job.output / SHARDS)
    write_file(job.output / MANIFEST, json.dumps(manifest, indent=1))


def _wait_for_beginning(job: Preprocessor) -> None:
    deadline = time.monotonic() + PATIENCE
    while _adopted_manifest(job) is None:
        if time.monotonic() > deadline:
            raise RunError(f"rank 0 has not begun {job.output}, which all ranks must share")
        time.sleep(0.5)


def _adopted_manifest(job: Preprocessor) -> dict[str, Any] | None:
    """The folder's, if it is this very job's. None if the job may begin there anew."""
    output = job.output
    # Look for data before the manifest: another rank writes them in the opposite order.
    has_data = _has_data(output)
    ours = (output / SKIPPED, output / CROPPED, *(output / SHARDS).glob("data_chunk_*.json"))
    taken = [path for path in (output / MANIFEST, *ours) if path.exists() or path.is_symlink()]
    stored = job.folder.manifest()
    if stored is None:
        if taken:
            problem = f"{taken[0]} is damaged, or is not from a dataset that fvtrain began"
            raise UsageError(f"{problem}; use a new --output")
        if has_data:
            raise UsageError(f"{output} already holds other Parquet files; use a new --output")
        return None
    changed = _differences(stored, job.manifest)
    if has_data and not changed and not _has_same_text_encoder(job, stored):
        changed = ["text_encoder"]
    if changed and has_data:
        names = ", another ".join(IN_WORDS.get(key, key) for key in changed)
        raise UsageError(f"{output} was begun with another {names}; use a new --output")
    if changed or (MODELS not in stored and not has_data):
        return None
    job.shard_items = stored["shard_items"]
    return stored


def _differences(stored: dict[str, Any], own: dict[str, Any]) -> list[str]:
    changed = [k for k in own | stored if k not in NOT_COMPARED and stored.get(k) != own.get(k)]
    models = stored.get(MODELS, {})
    changed += [name for name, value in own[MODELS].items() if models.get(name, value) != value]
    return list(dict.fromkeys(changed))


def _has_same_text_encoder(job: Preprocessor, stored: dict[str, Any]) -> bool:
    """Where there are no fingerprints to compare, a stored caption is encoded again."""
    if "text_encoder" in stored.get(MODELS, {}) and "text_encoder" in job.manifest[MODELS]:
        return True
    shards = (job.output / SHARDS).glob("data_chunk_*.parquet")
    path = next((path for path in sorted(shards) if _schema_of(path)), None)
    if path is None:
        return True
    names = columns.tensor_columns("text_embedding")
    with opened(path) as file:
        row = file.read_row_group(0, ["caption", *names]).slice(0, 1).to_pylist()[0]
    rows = (row, job.encoder.text(row["caption"]))
    before, now = (columns.unpack(*(each[name] for name in names)) for each in rows)
    return before.shape == now.shape and bool((now - before).norm() <= TOLERANCE * before.norm())


def _schema_of(path: Path) -> Any:
    """None if the file is absent or cut short."""
    try:
        return pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return None


def _outstanding(job: Preprocessor, rank: int, world: int, update: bool) -> list[int]:
    shards, changed = [], []
    for shard in range(rank, len(job.shards), world):
        if not _is_written(job, shard):
            shards.append(shard)
        elif clips := _changed_clips(job, shard):
            shards.append(shard)
            changed += clips
    if changed and not update:
        raise UsageError(
            f"clips have changed, come or gone since {job.output} was made: {listed(changed, 3)}. "
            "Use a new --output, or pass --update to encode their shards again. Runs on this "
            "dataset then resume only with --allow-changes"
        )
    if shards:
        (job.output / SKIPPED).unlink(missing_ok=True)
    for shard in shards:
        if _schema_of(job.folder.shard(shard)) is None:
            job.folder.shard(shard).unlink(missing_ok=True)
        job.folder.receipt(shard, "skipped").unlink(missing_ok=True)
    return shards


def _is_written(job: Preprocessor, shard: int) -> bool:
    """Whole, with its receipt. Another program's file under the shard's name is refused."""
    path, has_receipt = job.folder.shard(shard), job.folder.receipt(shard, "skipped").exists()
    if not path.exists():
        return job.folder.has_no_samples(shard, len(job.shards[shard]))
    schema = _schema_of(path)
    if not (columns.METADATA_KEY in (schema.metadata or {}) if schema else has_receipt):
        raise UsageError(f"{path} is not a file that fvtrain made; move it, or use a new --output")
    return schema is not None and job.folder.read_receipt(shard, "skipped") is not None


def _changed_clips(job: Preprocessor, shard: int) -> list[str]:
    before = job.folder.read_receipt(shard, "sources")
    if before is None:  # prompts have none, and releases up to 0.2 recorded none
        return []
    triples = zip(job.shards[shard], before, job.sources(shard), strict=False)
    return [str(job.items[number].video) for number, old, new in triples if old != new]


def is_complete(job: Preprocessor) -> bool:
    """Whether every rank has written its shards."""
    shards = range(len(job.shards))
    has_receipts = all(job.folder.receipt(shard, "skipped").exists() for shard in shards)
    return has_receipts and all(_is_written(job, shard) for shard in shards)
