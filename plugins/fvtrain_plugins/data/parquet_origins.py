"""What a run's Parquet files hold and were made from, and whether the run may use them."""

import hashlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.data.columns import fingerprints
from fvtrain_plugins.data.dataset_folder import MANIFEST, MODELS, SHARDS, DatasetFolder
from fvtrain_plugins.data.media_files import visible_files
from fvtrain_plugins.data.parquet_store import FooterCache, record_of
from fvtrain_plugins.protocols.family import Codec

SIZES = ["num_frames", "height", "width"]


def allow_flag(reason: str) -> str:
    return f"--set 'plugins.parquet.allow=[\"{reason}\"]'"


def refuse_incomplete(root: Path, files: Iterable[Path], follow_links: bool) -> None:
    """Refuse unfinished datasets. `root` may lie above one, lie in it, or link to it."""
    datasets = dict.fromkeys(filter(None, map(DatasetFolder.around, files)))
    if root.is_dir():  # one that has no shard yet is known only by its manifest
        manifests = visible_files(root, MANIFEST, follow_links)
        datasets |= {DatasetFolder(path.parent): None for path in manifests}
    for dataset in datasets:
        shards = dataset.root / SHARDS
        # Whoever names single files, or links to them, has chosen them.
        whole = shards.is_relative_to(root) or shards.resolve().is_relative_to(root.resolve())
        if problem := dataset.incompleteness(whole):
            raise UsageError(
                f"{problem}. Repeat the command that made it, or train on what is there with "
                + allow_flag("incomplete")
            )


class DatasetOrigins:
    """What the files' records say. Another program's files have none, only columns."""

    def __init__(self, files: Iterable[Path], footers: FooterCache) -> None:
        self.tensors: set[str] = set()  # that any file has
        self.has_buckets = False
        self.triggers: set[str] = set()
        # Each with the first file that has it.
        self.rates: dict[float, Path] = {}
        self.vaes: dict[str, Path] = {}
        self.networks: dict[tuple[str, str], Path] = {}  # by part and fingerprint
        digest = hashlib.sha256()
        for path in files:
            with footers.opened(path) as file:
                names, record = file.schema_arrow.names, record_of(file, path)
                has_sizes = "shape" in record and {*SIZES} <= {*names}
                sizes = file.read(SIZES, use_threads=False).to_pylist() if has_sizes else []
            digest.update(json.dumps(record).encode())
            self.tensors |= {n.removesuffix("_bytes") for n in names if n.endswith("_bytes")}
            is_mixed = any([row["height"], row["width"]] != record["shape"][1:] for row in sizes)
            self.has_buckets |= record.get("buckets", False) or is_mixed
            if "vae_latent_bytes" in names and any(row["num_frames"] > 1 for row in sizes):
                self.rates.setdefault(record["fps"], path)
            if "trigger" in record:
                self.triggers.add(record["trigger"])
            if "vae" in record:
                self.vaes.setdefault(record["vae"], path)
            for network in record.get(MODELS, {}).items():
                self.networks.setdefault(network, path)
        self.sha256 = digest.hexdigest()

    def rate(self) -> float | None:
        if len(self.rates) > 1:
            rates = " and ".join(f"{fps:g} ({path})" for fps, path in self.rates.items())
            raise UsageError(
                f"the videos have different frame rates, {rates}, so the model would learn motion "
                "at several speeds. Preprocess them with one --fps, or choose the rate at which "
                "its videos play with plugins.parquet.fps"
            )
        return next(iter(self.rates), None)

    def refuse_other_vae(self, codec: Codec) -> None:
        for recorded, path in self.vaes.items():
            if recorded != (ours := codec.fingerprint()):
                raise UsageError(f"{path} holds latents from another VAE ({recorded}, not {ours})")

    def refuse_other_encoders(self, codec: Codec, parts: Collection[str]) -> None:
        """Compare the `parts` that are on this machine. Training downloads none for this."""
        recorded = {part for part, _ in self.networks if part in parts}
        ours = fingerprints(codec, recorded, download=False)
        for (part, fingerprint), path in self.networks.items():
            if ours.get(part, fingerprint) != fingerprint:
                raise UsageError(
                    f"{path} was made with another {part} ({fingerprint}) than this model's "
                    f"({ours[part]}). Preprocess with this model, or pass "
                    + allow_flag("other_encoders")
                )
