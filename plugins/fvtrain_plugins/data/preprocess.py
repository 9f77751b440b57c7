"""Encodes clips and captions into Parquet shards. A finished shard is never written again."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fvtrain import UsageError
from fvtrain_plugins.api import Codec, DataField
from fvtrain_plugins.data import columns
from fvtrain_plugins.data.clips import Item, UnusableClip, read_clip
from fvtrain_plugins.data.prompts import without_padding

SHARD_ITEMS = 256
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


@dataclass
class Preprocessor:
    items: list[Item]
    codec: Codec
    shape: tuple[int, int, int]  # frames, height and width in pixels
    fps: float
    output: Path
    data_fields: Sequence[DataField] = ()  # the family's own

    def __post_init__(self) -> None:
        self.has_videos = self.items[0].video is not None
        self.shards = [
            range(first, min(first + SHARD_ITEMS, len(self.items)))
            for first in range(0, len(self.items), SHARD_ITEMS)
        ]
        self.folder = self.output / "combined_parquet_dataset" / "worker_0"
        self.record: dict[str, Any] = {"format_version": columns.FORMAT_VERSION}
        if self.has_videos:
            self.record |= {
                "vae": self.codec.fingerprint(),
                "shape": [*self.shape],
                "fps": self.fps,
            }
        if self.data_fields:
            names = [field.name for field in self.data_fields]
            if not self.has_videos:
                raise UsageError(f"the model also needs {', '.join(names)}, which come from clips")
            self.record["fields"] = names

    def claim(self, model: str) -> None:
        """Begin the output, or make sure that it is this very job's."""
        digest = hashlib.sha256()
        for item in self.items:
            digest.update(json.dumps([item.name, item.caption]).encode())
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
        old = json.loads(path.read_text()) if path.exists() else manifest
        if changed := [key for key in manifest if old.get(key) != manifest[key]]:
            if has_data:
                raise UsageError(
                    f"{self.output} was begun with another {', '.join(changed)}; use a new --output"
                )
            for stale in (*self.folder.glob("*.skipped.json"), self.output / "skipped.jsonl"):
                stale.unlink(missing_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        _write_text(path, json.dumps(manifest, indent=1))

    def unfinished(self) -> list[int]:
        return [shard for shard in range(len(self.shards)) if not self._receipt(shard).exists()]

    def write_shard(self, shard: int, advance: Callable[[], None]) -> None:
        schema = columns.VIDEO_SCHEMA if self.has_videos else columns.TEXT_SCHEMA
        for field in self.data_fields:
            schema = pa.schema([*schema, *columns.tensor_fields(field.name)])
        schema = schema.with_metadata({columns.METADATA_KEY: json.dumps(self.record)})
        skipped: list[dict[str, str]] = []
        with _whole_or_absent(self.folder / f"data_chunk_{shard}.parquet") as draft:
            with pq.ParquetWriter(
                draft, schema, compression="zstd", use_dictionary=False
            ) as writer:
                for rows in self._row_groups(shard, skipped, advance):
                    writer.write_table(pa.Table.from_pylist(rows, schema))
            if len(skipped) == len(self.shards[shard]):
                draft.unlink()
        _write_text(self._receipt(shard), json.dumps(skipped))

    def finish(self) -> list[dict[str, str]]:
        """Mark the dataset as complete, with the list of what was skipped."""
        receipts = (self._receipt(shard).read_text() for shard in range(len(self.shards)))
        skipped = [entry for receipt in receipts for entry in json.loads(receipt)]
        _write_text(
            self.output / "skipped.jsonl", "".join(json.dumps(entry) + "\n" for entry in skipped)
        )
        return skipped

    def _receipt(self, shard: int) -> Path:
        return self.folder / f"data_chunk_{shard}.skipped.json"

    def _row_groups(
        self, shard: int, skipped: list[dict[str, str]], advance: Callable[[], None]
    ) -> Iterator[list[dict[str, Any]]]:
        rows, size = [], 0
        for number in self.shards[shard]:
            try:
                rows.append(self._row(number))
                size += sum(len(value) for value in rows[-1].values() if isinstance(value, bytes))
            except UnusableClip as reason:
                skipped.append({"file": str(self.items[number].video), "reason": str(reason)})
            advance()
            if size >= GROUP_BYTES:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _row(self, number: int) -> dict[str, Any]:
        item, (frames, height, width) = self.items[number], self.shape
        if not item.caption:
            raise UnusableClip("it has no caption")
        row: dict[str, Any] = {"id": str(number), "caption": item.caption}
        if item.video:
            pixels = read_clip(item.video, self.shape, self.fps)
            latents = self.codec.encode(pixels[None])[0]
            row |= columns.pack("vae_latent", latents)
            for field in self.data_fields:
                value = field.encode(pixels)
                if value.shape != tuple(field.shape):
                    shapes = f"{list(value.shape)}, but declares {list(field.shape)}"
                    raise UsageError(f"the family makes '{field.name}' in the shape {shapes}")
                row |= columns.pack(field.name, value)
            row |= {"file_name": item.name, "media_type": "video", "width": width, "height": height}
            row |= {
                "num_frames": latents.shape[1],
                "duration_sec": frames / self.fps,
                "fps": self.fps,
            }
        text = self.codec.encode_text([item.caption])[0]
        return row | columns.pack("text_embedding", without_padding(text))
