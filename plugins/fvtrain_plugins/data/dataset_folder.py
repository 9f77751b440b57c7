"""The folder that `preprocess` and `teacher-videos` write, and whether all of it is there."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fvtrain import UsageError
from fvtrain.errors import listed

MANIFEST = "preprocess.json"
SKIPPED, CROPPED = "skipped.jsonl", "cropped.jsonl"  # the first marks a dataset as finished
SHARDS = Path("combined_parquet_dataset", "worker_0")
SHARD_ITEMS = 256  # at most
BREAKS_OFF = "it breaks off"  # begins the reason for a skipped clip that gave some samples
FORMAT_VERSION = 1
MODELS = "models"  # in a record: the fingerprint of each network that made the data

# A list beside each shard. "skipped" is written last, and marks the shard as finished.
Receipt = Literal["skipped", "cropped", "sources"]


@dataclass(frozen=True)
class DatasetFolder:
    root: Path

    @classmethod
    def around(cls, file: Path) -> "DatasetFolder | None":
        """Return the dataset that `file` is a shard of, directly or through a link."""
        for path in (file, file.parent.resolve() / file.name, file.resolve()):
            if path.parent.parts[-2:] == SHARDS.parts and (path.parents[2] / MANIFEST).is_file():
                return cls(path.parents[2])
        return None

    def shard(self, number: int) -> Path:
        return self.root / SHARDS / f"data_chunk_{number}.parquet"

    def has_data(self) -> bool:
        return any(self.root.rglob("*.parquet"))

    def receipt(self, number: int, kind: Receipt) -> Path:
        return self.shard(number).with_suffix(f".{kind}.json")

    def lists(self) -> list[Path]:
        """Return the paths of the receipts, and of the lists that sum them up."""
        receipts = (self.root / SHARDS).glob("data_chunk_*.json")
        return [self.root / SKIPPED, self.root / CROPPED, *receipts]

    def read_receipt(self, number: int, kind: Receipt) -> list[Any] | None:
        """Return its entries, or None if it is absent or damaged."""
        try:
            entries = json.loads(self.receipt(number, kind).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return entries if isinstance(entries, list) else None

    def manifest(self) -> dict[str, Any] | None:
        """Return what the dataset is made from. None if that is absent, damaged or foreign."""
        try:
            manifest = json.loads((self.root / MANIFEST).read_bytes())
            version, counts = manifest["format_version"], [manifest["items"]]
            counts.append(manifest.setdefault("shard_items", SHARD_ITEMS))  # 0.1 did not record it
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if not all(isinstance(count, int) and count > 0 for count in (version, *counts)):
            return None
        if version > FORMAT_VERSION:
            raise UsageError(f"{self.root} has format_version {version}; upgrade fvtrain")
        return dict(manifest)

    def has_no_samples(self, number: int, items: int) -> bool:
        """Whether a finished shard rightly has no file, as all its `items` were skipped."""
        skipped = self.read_receipt(number, "skipped") or []
        return sum(not entry["reason"].startswith(BREAKS_OFF) for entry in skipped) == items

    def incompleteness(self, whole: bool) -> str | None:
        """Describe what is missing. Lost shards count only if the `whole` dataset is read."""
        manifest, is_finished = self.manifest(), (self.root / SKIPPED).is_file()
        if not is_finished and (manifest or any((self.root / SHARDS).glob("*.skipped.json"))):
            return f"{self.root} is not finished"
        if not (manifest and whole):
            return None
        items, step = manifest["items"], manifest["shard_items"]
        lost = [
            self.shard(number).name
            for number, first in enumerate(range(0, items, step))
            if not self.shard(number).exists()
            and not self.has_no_samples(number, min(step, items - first))
        ]
        return f"{self.root} lacks {listed(lost, 3)}" if lost else None


def refuse_unfinished(file: Path) -> None:
    """Refuse a Parquet file that is a shard of an unfinished dataset."""
    dataset = DatasetFolder.around(file)
    if dataset and (problem := dataset.incompleteness(whole=False)):
        raise UsageError(f"{problem}; repeat the command that made it")
