"""The checkpoint format: what a folder holds, and how it is checked and read."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from fvtrain.errors import UsageError
from fvtrain.formats.migrations import migrate_state
from fvtrain.parallel.ranks import Ranks
from fvtrain.system import leases
from fvtrain.system.outputs import claimed, write_file, writing
from fvtrain.tensors.tensor_files import write_tensors

FORMAT_VERSION = 2
WEIGHTS_VERSION = 1  # of a weight file's header
STATE, CHECKSUMS, RESUMABLE, FINAL = "state.json", "checksums.json", "resume", "checkpoint_final"
WEIGHT_FILES = "weight_files.json"
BASES = "bases"  # in a run folder: its copies of other runs' checkpoints
# Every reader verifies what it opens, but a job hashes a file only once.
_VERIFIED: set[tuple[object, ...]] = set()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoint:
    """A saved step, resumable or weights-only. Its weight files are whole, or still in shards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        leases.take(path / STATE)
        state = self._read(STATE)
        version = state.get("format_version")
        if not isinstance(version, int):
            raise self._damaged(f"{STATE} has no format_version")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format_version {version}, and this fvtrain reads up to "
                f"{FORMAT_VERSION}; upgrade fvtrain"
            )
        self.checksums: dict[str, str] = self._read(CHECKSUMS)
        self.verify([STATE])
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.checksums):
            raise self._damaged(f"{CHECKSUMS} names a file outside it")
        self.state = migrate_state(state, path)
        # The new path of each file that the run names, and that has been moved together with it.
        self.moved: dict[str, str] = {}
        for key in ("recipe", "bases"):
            if key in state:
                self.state[key] = tree_map_only(str, self._relocated, state[key])

    @staticmethod
    def all_in(folder: Path) -> list[Path]:
        """A run folder's resumable checkpoints, oldest first. Unfinished ones have other names."""
        step_of = {}
        for path in folder.glob("checkpoint_*"):
            if numbered := re.fullmatch(r"checkpoint_step_(\d+)", path.name):
                step_of[path] = int(numbered[1])
        steps = sorted(step_of, key=step_of.__getitem__)
        if (folder / FINAL).is_dir():
            steps.append(folder / FINAL)
        return steps

    @classmethod
    def at(cls, path: Path) -> "Checkpoint":
        """The checkpoint `path`, or the newest one in the run folder `path`."""
        if (path / STATE).exists():
            return cls(path)
        if saved := cls.all_in(path):
            return cls(saved[-1])
        raise UsageError(f"{path} is not a checkpoint or an export, and holds no checkpoint")

    @cached_property
    def in_shards(self) -> dict[str, Any]:
        """The weight files that have not been written whole, each with its header and keys."""
        if WEIGHT_FILES not in self.checksums:
            return {}
        self.verify([WEIGHT_FILES])
        entries = self._read(WEIGHT_FILES)
        return {name: entry for name, entry in entries.items() if name not in self.checksums}

    def holds(self, name: str) -> bool:
        return name in self.checksums or name in self.in_shards

    def has_files_of(self, name: str) -> bool:
        """Whether the checkpoint holds `name`, and its files have not been deleted since."""
        files = self.files_of([name]) if self.holds(name) else []
        return bool(files) and all((self.path / file).is_file() for file in files)

    def read_shards(self, name: str) -> dict[str, Tensor]:
        """The tensors of a weight file that is `in_shards`. They are read when they are used."""
        from fvtrain.formats.shards import Shards  # DCP's import takes a third as long as torch's

        self.verify([f"{RESUMABLE}/.metadata"])
        return Shards(self.path / RESUMABLE).tensors(self.in_shards[name]["keys"])

    def consolidate(self) -> list[str]:
        """Write each weight file that is still in shards as a whole file, and return the names."""
        names = list(self.in_shards)
        self.verify(names)
        with claimed(self.path) if names else nullcontext():
            for name in names:
                if Path(name).name != name:
                    raise self._damaged(f"{WEIGHT_FILES} names a file outside it: {name}")
                with writing(self.path / name) as draft:
                    write_tensors(draft, self.read_shards(name), self.in_shards[name]["header"])
                    self.checksums[name] = checksum(draft)
                listing = json.dumps(self.checksums, indent=1, sort_keys=True)
                write_file(self.path / CHECKSUMS, listing)
        del self.in_shards
        return names

    def files_of(self, names: Iterable[str]) -> list[str]:
        """`names`, with the shards in place of any weight file that is not whole."""
        files = set(names)
        if not files <= self.checksums.keys() and files & self.in_shards.keys():
            files -= self.in_shards.keys()
            files |= {name for name in self.checksums if name.startswith(f"{RESUMABLE}/")}
        return sorted(files)

    def verify(self, files: Iterable[str] | None = None, ranks: Ranks | None = None) -> None:
        """Check some files, or all, against their checksums. Given `ranks`, they share the work."""
        names = self.files_of(self.checksums if files is None else files)
        local_names = names[ranks.rank :: ranks.world] if ranks else names
        bad = [name for name in local_names if not self._is_intact(name)]
        if ranks:
            bad = [name for rank_names in ranks.gather(bad) for name in rank_names]
        if bad:
            raise self._damaged(f"{', '.join(bad)} is missing, truncated or altered (checksum)")
        _VERIFIED.update(map(self._identity, names))

    def _is_intact(self, name: str) -> bool:
        path = self.path / name
        if not path.is_file():
            return False
        return self._identity(name) in _VERIFIED or checksum(path) == self.checksums.get(name)

    def _identity(self, name: str) -> tuple[object, ...]:
        """A value that changes when the file is written to or replaced."""
        stat = (self.path / name).stat()
        times = stat.st_mtime_ns, stat.st_ctime_ns
        return stat.st_dev, stat.st_ino, stat.st_size, times, self.checksums.get(name)

    def _relocated(self, value: str) -> str:
        """`value`, or if it is a missing path, the file at its old place relative to the run."""
        # Not pathlib, which raises for a long prompt that happens to start with a slash.
        exists = os.path.exists
        if not value.startswith("/"):
            return value
        if copy := self._copy_to_use(value):
            return copy
        if exists(value):
            return value
        relative = os.path.relpath(value, self.state["directory"])
        moved = os.path.normpath(self.path.resolve().parent / relative)
        return self.moved.setdefault(value, moved) if exists(moved) else value

    def _copy_to_use(self, stored_path: str) -> str | None:
        """The run's copy of another run's file, if the original is gone or has been replaced."""
        original = Path(stored_path)
        place = self.state["held"].get(stored_path)
        if original.parent.parent.name == BASES:
            place = Path(*original.parts[-3:])
        if place is None or Path(place).name != original.name:
            return None
        # This checkpoint may itself be a copy, in the `bases` of a queued run.
        for folder in (*self.path.resolve().parents[:2], Path(self.state["directory"])):
            if (copy := folder / place).with_name(STATE).is_file():
                return None if _matches_copy(original, copy) else str(copy)
        return None

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(f"cannot read {name}: {error}") from None

    def _damaged(self, problem: str) -> "DamagedCheckpoint":
        return DamagedCheckpoint(f"{self.path} is damaged: {problem}")


class DamagedCheckpoint(UsageError):
    pass


def _matches_copy(original: Path, copy: Path) -> bool:
    """Whether a weight file still exists, from the same save as its copy. Either may be shards."""
    state, needed = original.with_name(STATE), original.name if copy.exists() else RESUMABLE
    exists = state.is_file() and original.with_name(needed).exists()
    return exists and state.read_bytes() == copy.with_name(STATE).read_bytes()
