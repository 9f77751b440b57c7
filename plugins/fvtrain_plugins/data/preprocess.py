"""Encodes clips and captions into Parquet shards. A finished shard is never written again."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import UsageError
from fvtrain_plugins.api import Codec, DataField, ImageInput
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.clips import Item
from fvtrain_plugins.data.encoding import Cutting, Encoder, Losses, Row

SHARD_ITEMS = 256  # at most
FEWEST_SHARDS = 256  # where there are that many clips, so that every rank of a large job has work
SKIPPED, CROPPED = "skipped.jsonl", "cropped.jsonl"
GROUP_BYTES = 4 * 2**20  # small row groups make a random read cheap


@contextmanager
def _whole_or_absent(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{os.environ.get('RANK', '0')}.part")
    yield draft
    if draft.exists():
        draft.replace(path)


def _write_text(path: Path, text: str) -> None:
    with _whole_or_absent(path) as draft:
        draft.write_text(text)


class VideoMaker(Protocol):
    """Gives a prompt its videos, where there are no clips."""

    def record(self) -> dict[str, Any]: ...

    def rows(self, item: Item, number: int, losses: Losses) -> Iterator[Row]: ...


@dataclass
class Preprocessor:
    items: list[Item]
    codec: Codec
    shape: tuple[int, int, int]  # frames, height and width in pixels
    fps: float
    output: Path
    data_fields: Sequence[DataField] = ()  # the family's own
    images: ImageInput | None = None
    cutting: Cutting = field(default_factory=Cutting)
    maker: VideoMaker | None = None

    def __post_init__(self) -> None:
        self.has_videos = self.items[0].video is not None or self.maker is not None
        self.encoder = Encoder(
            self.codec, self.shape, self.fps, self.data_fields, self.images, self.cutting
        )
        self.folder = self.output / "combined_parquet_dataset" / "worker_0"
        self.shard_items = SHARD_ITEMS
        self.record: dict[str, Any] = {"format_version": columns.FORMAT_VERSION}
        if self.has_videos:
            self.shard_items = min(SHARD_ITEMS, max(1, len(self.items) // FEWEST_SHARDS))
            self.record |= {
                "vae": self.codec.fingerprint(),
                "shape": [*self.shape],
                "fps": self.fps,
            }
            self.record |= (self.maker or self.cutting).record()
            if self.encoder.image_count:
                self.record["images"] = self.encoder.image_count
        if self.data_fields:
            names = [each.name for each in self.data_fields]
            if not self.has_videos:
                raise UsageError(f"the model also needs {', '.join(names)}, which come from clips")
            self.record["fields"] = names

    @property
    def shards(self) -> list[range]:
        """The items of each."""
        return [self._items_of(shard) for shard in range(self._shard_count)]

    @property
    def _shard_count(self) -> int:
        return -(-len(self.items) // self.shard_items)

    def _items_of(self, shard: int) -> range:
        return range(len(self.items))[shard * self.shard_items :][: self.shard_items]

    def claim(self, model: str) -> None:
        """Begin the output, or make sure that it is this very job's."""
        digest = hashlib.sha256()
        for item in self.items:
            # As written, which is what the first release recorded.
            digest.update(json.dumps([item.name, item.written or item.caption]).encode())
        manifest = self.record | {
            "model": model,
            "items": len(self.items),
            "items_sha256": digest.hexdigest(),
        }
        path = self.output / columns.MANIFEST
        # Look for data before the manifest: another rank writes them in the opposite order.
        has_data = any(self.output.rglob("*.parquet"))
        if has_data and not path.exists():
            raise UsageError(f"{self.output} already holds other Parquet files")
        old = json.loads(path.read_text()) if path.exists() else {}
        shard_items = old.pop("shard_items", SHARD_ITEMS)  # the first release did not record it
        changed = [key for key in manifest | old if old.get(key) != manifest.get(key)]
        if not changed:
            self.shard_items = shard_items
        elif has_data:
            raise UsageError(
                f"{self.output} was begun with another {', '.join(changed)}; use a new --output"
            )
        elif old:
            for stale in (*self.folder.glob("data_chunk_*.json"), self.output / SKIPPED):
                stale.unlink(missing_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        _write_text(path, json.dumps(manifest | {"shard_items": self.shard_items}, indent=1))

    def unfinished(self) -> list[int]:
        shards = range(self._shard_count)
        return [shard for shard in shards if not self._receipt(shard, "skipped").exists()]

    def write_shard(self, shard: int, advance: Callable[[], None]) -> None:
        schema = self.encoder.schema() if self.has_videos else columns.TEXT_SCHEMA
        schema = schema.with_metadata({columns.METADATA_KEY: json.dumps(self.record)})
        losses, is_empty = Losses([], []), True
        with _whole_or_absent(self.folder / f"data_chunk_{shard}.parquet") as draft:
            with pq.ParquetWriter(
                draft, schema, compression="zstd", use_dictionary=False
            ) as writer:
                for rows in self._row_groups(shard, losses, advance):
                    writer.write_table(pa.Table.from_pylist(rows, schema))
                    is_empty = False
            if is_empty:
                draft.unlink()
        if losses.cropped:
            _write_text(self._receipt(shard, "cropped"), json.dumps(losses.cropped))
        _write_text(self._receipt(shard, "skipped"), json.dumps(losses.skipped))

    def finish(self) -> list[dict[str, str]]:
        """Mark the dataset as complete, with the list of what was skipped."""
        skipped = self.losses("skipped")
        for name, entries in ((CROPPED, self.losses("cropped")), (SKIPPED, skipped)):
            _write_text(self.output / name, "".join(json.dumps(each) + "\n" for each in entries))
        return skipped

    def losses(self, kind: Literal["skipped", "cropped"]) -> list[dict[str, Any]]:
        receipts = (self._receipt(shard, kind) for shard in range(self._shard_count))
        return [
            entry for each in receipts if each.exists() for entry in json.loads(each.read_text())
        ]

    def samples(self) -> Counter[tuple[int, ...]]:
        """Their count by latent frames, height and width. Prompts have none of these."""
        names = ["num_frames", "height", "width"] if self.has_videos else []
        counts: Counter[tuple[int, ...]] = Counter()
        for path in self.folder.glob("data_chunk_*.parquet"):
            with pq.ParquetFile(path) as file:
                rows = file.read(["id", *names], use_threads=False).to_pylist()
            counts.update(tuple(row[name] for name in names) for row in rows)
        return counts

    def _receipt(self, shard: int, kind: str) -> Path:
        return self.folder / f"data_chunk_{shard}.{kind}.json"

    def _row_groups(
        self, shard: int, losses: Losses, advance: Callable[[], None]
    ) -> Iterator[list[Row]]:
        rows, size = [], 0
        for number in self._items_of(shard):
            for row in (self.maker or self.encoder).rows(self.items[number], number, losses):
                rows.append(row)
                size += sum(len(value) for value in row.values() if isinstance(value, bytes))
                if size >= GROUP_BYTES:
                    yield rows
                    rows, size = [], 0
            advance()
        if rows:
            yield rows
