"""The checkpoint format: what a folder holds, and how it is checked and read."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from fvtrain.errors import UsageError
from fvtrain.ranks import Ranks
from fvtrain.roles import Role
from fvtrain.run import Run

FORMAT_VERSION = 1
STATE, CHECKSUMS, RESUMABLE, FINAL = "state.json", "checksums.json", "resume", "checkpoint_final"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def counters(run: Run) -> dict[str, int]:
    updates = {f"{role.name}_step": role.updates for role in run.roles.values() if role.trainable}
    return updates | {"student_step": run.step}


def save_weights(run: Run, role: Role, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write whole tensors under `role`'s metadata. Call it on all ranks; only rank 0 keeps them."""
    whole = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach()
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.to(run.device).full_tensor()  # type: ignore[attr-defined]
        if run.is_main:
            whole[name] = tensor.cpu().contiguous()
    if run.is_main:
        header = {"format": "pt", "format_version": FORMAT_VERSION} | counters(run) | role.metadata
        save_file(whole, path, {key: str(value) for key, value in header.items()})


class Checkpoint:
    """A saved step, resumable or weights-only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = self._read(STATE)
        version = self.state.get("format_version")
        if not isinstance(version, int):
            raise self._damaged(f"{STATE} has no format_version")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format_version {version}, and this fvtrain reads up to "
                f"{FORMAT_VERSION}; upgrade fvtrain"
            )
        self.checksums: dict[str, str] = self._read(CHECKSUMS)
        self.verify([STATE])

    @staticmethod
    def all_in(folder: Path) -> list[Path]:
        """A run folder's resumable checkpoints, oldest first. Unfinished ones have other names."""
        names = (
            re.fullmatch(r"checkpoint_step_(\d+)", p.name) for p in folder.glob("checkpoint_*")
        )
        steps = [folder / name[0] for name in sorted(filter(None, names), key=lambda n: int(n[1]))]
        return steps + [folder / FINAL] * (folder / FINAL).is_dir()

    def verify(self, files: Iterable[str] | None = None, ranks: Ranks | None = None) -> None:
        """Check some files, or all, against their checksums. Given `ranks`, they share the work."""
        names = sorted(self.checksums if files is None else files)
        bad = [
            name
            for name in (names[ranks.rank :: ranks.world] if ranks else names)
            if not (self.path / name).is_file()
            or checksum(self.path / name) != self.checksums.get(name)
        ]
        if ranks:
            bad = [name for found in ranks.gather(bad) for name in found]
        if bad:
            raise self._damaged(f"{', '.join(bad)} is missing, truncated or altered (checksum)")

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(f"cannot read {name}: {error}") from None

    def _damaged(self, problem: str) -> "DamagedCheckpoint":
        return DamagedCheckpoint(f"{self.path} is damaged: {problem}")


class DamagedCheckpoint(UsageError):
    pass
