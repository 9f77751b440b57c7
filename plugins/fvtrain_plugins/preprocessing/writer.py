"""Encodes clips and captions into Parquet shards, and records all that they are made from."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import UsageError, write_file, writing
from fvtrain_plugins.api import Control, DataField
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.clip_folders import Item
from fvtrain_plugins.data.dataset_folder import (
    CROPPED,
    FORMAT_VERSION,
    MODELS,
    SHARD_ITEMS,
    SHARDS,
    SKIPPED,
    DatasetFolder,
)
from fvtrain_plugins.data.digests import file_sha256, json_sha256
from fvtrain_plugins.data.footage import READER_VERSION
from fvtrain_plugins.data.media_files import files_of
from fvtrain_plugins.data.parquet_store import opened
from fvtrain_plugins.data.parts import WHOLE
from fvtrain_plugins.preprocessing.encoding import Cutting, Encoder, Omissions, Row, skip_of
from fvtrain_plugins.protocols.family import Codec
from fvtrain_plugins.protocols.images import ImageInput

FEWEST_SHARDS = 256  # where there are that many clips, so that every rank of a large job has work
GROUP_BYTES = 4 * 2**20  # small row groups make a random read cheap


class VideoMaker(Protocol):
    """Gives a prompt its videos, where there are no clips."""

    def record(self) -> dict[str, Any]: ...

    def rows(self, item: Item, number: int, omissions: Omissions) -> Iterator[Row]: ...


@dataclass
class DatasetWriter:
    items: list[Item]
    codec: Codec
    shape: tuple[int, int, int]  # frames, height and width in pixels
    fps: float
    output: Path
    data_fields: Sequence[DataField] = ()  # the family's own
    images: ImageInput | None = None
    cutting: Cutting = field(default_factory=Cutting)
    maker: VideoMaker | None = None
    trigger: str | None = None  # which the items' captions hold already
    controls: Sequence[Control] = ()

    def __post_init__(self) -> None:
        # A stray file that appears among the clips is listed, and does not make it another job.
        self.strays = list(filter(_is_stray, self.items))
        self.items = [item for item in self.items if not _is_stray(item)]
        if not self.items:
            raise UsageError(f"nothing to encode; {self.strays[0].name}: {self.strays[0].problem}")
        self.has_clips = self.items[0].video is not None
        self.has_videos = self.has_clips or self.maker is not None
        self.masked = [item for item in self.items if item.mask]
        self.encoder = Encoder(
            self.codec,
            self.shape,
            self.fps,
            self.data_fields,
            self.images,
            self.cutting,
            bool(self.masked),
            self.controls,
        )
        self.folder = DatasetFolder(self.output)
        self.shard_items = SHARD_ITEMS  # `reuse` takes an earlier attempt's in its place
        if self.has_videos:
            self.shard_items = min(SHARD_ITEMS, max(1, len(self.items) // FEWEST_SHARDS))
        if self.data_fields and not self.has_videos:
            names = ", ".join(data_field.name for data_field in self.data_fields)
            raise UsageError(f"the model also needs {names}, which come from clips")
        self._clip_digest = cache(_digest_of_clip)  # many time ranges may share a film

    @cached_property
    def shards(self) -> list[range]:
        """The numbers of each shard's items."""
        items = range(len(self.items))
        return [items[first : first + self.shard_items] for first in items[:: self.shard_items]]

    @cached_property
    def record(self) -> dict[str, Any]:
        """The settings and the networks. Each file holds it, for training to check."""
        record: dict[str, Any] = {"format_version": FORMAT_VERSION}
        parts = ["text_encoder", "tokenizer"]
        if self.has_videos:
            record |= {"vae": self.codec.fingerprint(), "shape": [*self.shape], "fps": self.fps}
            record |= (self.maker or self.cutting).record()
            if self.has_clips:
                parts.append("vae")
            if self.encoder.image_count:
                record["images"] = self.encoder.image_count
                parts.append("image_encoder")
        if self.data_fields:
            record["fields"] = [data_field.name for data_field in self.data_fields]
        if self.controls:
            record["controls"] = {c.name: list(c.columns or ()) for c in self.controls}
        if self.masked:
            record["masks"] = "alpha" if self.masked[0].mask == self.masked[0].video else "files"
        if self.trigger:
            record["trigger"] = self.trigger
        record[MODELS] = record.get(MODELS, {}) | columns.fingerprints(self.codec, parts)
        return record

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return self.record | {
            "items": len(self.items),
            "items_sha256": _digest_of_items(self.items),
            "shard_items": self.shard_items,
        }

    def sources(self, shard: int) -> list[str | None]:
        """Return a digest of each item's content, or None if its file cannot be read."""
        return [self._source(self.items[number]) for number in self.shards[shard]]

    def _source(self, item: Item) -> str | None:
        clip, mask = (self._clip_digest(path) if path else None for path in (item.video, item.mask))
        beside = [*filter(None, [mask]), *map(self._clip_digest, item.controls)]
        return "+".join(map(str, [clip, *beside])) if beside else clip

    def write_shard(self, shard: int, advance: Callable[[], None]) -> None:
        # Before the encoding, so that a clip that is replaced meanwhile counts as changed.
        sources = self.sources(shard)
        items = _digest_of_items([self.items[number] for number in self.shards[shard]])
        inputs = json_sha256([items, sources])
        schema = self.encoder.schema() if self.has_videos else columns.TEXT_SCHEMA
        reader = {"reader_version": READER_VERSION} if self.has_clips else {}
        record = json.dumps(self.record | reader | {"inputs_sha256": inputs})
        omissions = Omissions([], [])
        _write_groups(
            self.folder.shard(shard),
            schema.with_metadata({columns.METADATA_KEY: record}),
            self._row_groups(shard, omissions, advance),
        )
        if self.has_clips:
            write_file(self.folder.receipt(shard, "sources"), json.dumps(sources))
        self.folder.receipt(shard, "cropped").unlink(missing_ok=True)
        if omissions.cropped:
            write_file(self.folder.receipt(shard, "cropped"), json.dumps(omissions.cropped))
        write_file(self.folder.receipt(shard, "skipped"), json.dumps(omissions.skipped))

    def finish(self) -> list[dict[str, str]]:
        """Mark the dataset as complete, and return what was skipped."""
        for suffix in ("part", "lock"):  # of a job that was killed
            for leftover in (self.output / SHARDS).glob(f".data_chunk_*.{suffix}"):
                leftover.unlink(missing_ok=True)
        skipped = self.omissions("skipped")
        for name, entries in ((CROPPED, self.omissions("cropped")), (SKIPPED, skipped)):
            write_file(self.output / name, "".join(json.dumps(line) + "\n" for line in entries))
        return skipped

    def omissions(self, kind: Literal["skipped", "cropped"]) -> list[dict[str, Any]]:
        receipts = (self.folder.read_receipt(shard, kind) for shard in range(len(self.shards)))
        entries = [entry for receipt in receipts for entry in receipt or ()]
        return entries + [skip_of(item, item.problem) for item in self.strays if kind == "skipped"]

    def samples(self) -> Counter[tuple[int, ...]]:
        """Count the samples by latent frames, height and width. Prompts have none of these."""
        names = ["num_frames", "height", "width"] if self.has_videos else []
        counts: Counter[tuple[int, ...]] = Counter()
        for path in filter(Path.exists, map(self.folder.shard, range(len(self.shards)))):
            with opened(path) as file:
                rows = file.read(["id", *names], use_threads=False).to_pylist()
            counts.update(tuple(row[name] for name in names) for row in rows)
        return counts

    def _row_groups(
        self, shard: int, omissions: Omissions, advance: Callable[[], None]
    ) -> Iterator[list[Row]]:
        rows, size = [], 0
        for number in self.shards[shard]:
            item = self.items[number]
            for row in (self.maker or self.encoder).rows(item, number, omissions):
                rows.append(row)
                size += sum(len(value) for value in row.values() if isinstance(value, bytes))
                if size >= GROUP_BYTES:
                    yield rows
                    rows, size = [], 0
            advance()
        if rows:
            yield rows


def _write_groups(path: Path, schema: Any, groups: Iterator[list[Row]]) -> None:
    """Write the row groups, or no file if there are none."""
    first = next(groups, None)
    if first is None:
        path.unlink(missing_ok=True)
        return
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with writing(path) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
        for rows in chain([first], groups):
            writer.write_table(pa.Table.from_pylist(rows, schema))


def _is_stray(item: Item) -> bool:
    """Whether it is a file that no caption goes with, and so could never be a sample."""
    has_caption = item.written or item.problem.startswith("its caption cannot be read")
    return bool(item.problem) and not has_caption


def _digest_of_items(items: Sequence[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        part = [] if item.part == WHOLE else [item.part]
        # Stored digests are of the caption as written, before it was tidied.
        digest.update(json.dumps([item.name, item.written or item.caption, *part]).encode())
    return digest.hexdigest()


def _digest_of_clip(clip: Path) -> str | None:
    digest = hashlib.sha256()
    try:
        for path in files_of(clip):
            digest.update(bytes.fromhex(file_sha256(path)))
    except (OSError, ValueError):  # the latter for a name with a null in it
        return None
    return digest.hexdigest()[:32]
