"""Writes checkpoints so that, whenever the job dies, each is either whole or absent.

Each rank writes its own shards. Whole weight files are then made from those, a tensor at a time,
so that no rank gathers a model and no GPU takes part.
"""

import json
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter

from fvtrain.errors import RunError, listed
from fvtrain.formats import rotation
from fvtrain.formats.checkpoint import (
    CHECKSUMS,
    RESUMABLE,
    STATE,
    WEIGHT_FILES,
    Checkpoint,
    checksum,
)
from fvtrain.formats.shards import Shards
from fvtrain.parallel.ranks import local
from fvtrain.run import Run
from fvtrain.system import leases
from fvtrain.system.outputs import flushed
from fvtrain.tensors.tensor_files import write_tensors
from fvtrain.training.snapshot import Snapshot


class Saver:
    def __init__(self, run: Run) -> None:
        self.run, self.options = run, run.settings.checkpoint
        self.staging = run.directory / ".saving"
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._buffers: dict[str, dict[str, Tensor]] = {"checkpoint": {}, "weights": {}}
        self._kept_steps = set(run.kept_steps)  # as of the newest save

    def save(self, *, resumable: bool, whole: bool = False, last: bool = False) -> None:
        """`whole` adds whole weight files. The `last` save has no training to overlap with."""
        run = self.run
        _ = run.ranks.saving_group  # made here, by all ranks at once, and not in the background
        self.wait()
        kind = "checkpoint" if resumable else "weights"
        target = run.directory / f"{kind}_step_{run.step:05d}"
        with run.region("save"):
            with self._reporting_failure(target):
                self.staging = run.ranks.on_main(self._make_staging_folder)
                snapshot = self._snapshot(resumable)
            leases.release_all()
            self._kept_steps = set(run.kept_steps)
            work = (snapshot, target, resumable, whole or not resumable)
            if self.options.background and not last:
                snapshot.move_to_host(self._buffers[kind])
                self._pending = self._background.submit(self._write, *work)
            else:
                self._write(*work)

    def wait(self, block: bool = True) -> None:
        """Let a background save end, and raise its error if it failed."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Wait, and end the thread, which could otherwise keep the run's models in memory."""
        self._background.shutdown()
        self.wait()

    def tidy(self) -> None:
        """Clear staging folders, point `latest` and rotate: after a save, or a kill during one."""
        folder = self.run.directory
        for unfinished in folder.glob(".saving*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        if Checkpoint.all_in(folder):
            rotation.point_latest(folder)
            rotation.rotate(folder, self.options.keep, self._kept_steps)

    def _make_staging_folder(self) -> Path:
        # The name is new each time: on NFS, a node's cache may map an old name to the last save.
        staging = self.run.directory / f".saving-{uuid.uuid4().hex[:8]}"
        staging.mkdir()
        return staging

    def _snapshot(self, resumable: bool) -> Snapshot:
        run = self.run
        run.weight_files = {}
        for role in run.roles.values():
            if role.trainable:
                run.save_as(f"{role.name}.safetensors", role, role.weights)
        if problems := [problem for problem in run.ranks.gather(self._call_on_save()) if problem]:
            raise _SaveRefused(problems[0])
        return Snapshot.of(run, resumable)

    def _call_on_save(self) -> str | None:
        """Return a message if a plugin has tried to open one of the checkpoint's weight files."""
        try:
            self.run.call("on_save", directory=self.staging)
        except FileNotFoundError as error:
            for name in self.run.weight_files:
                if name in str(error):
                    where = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
                    return (
                        f"{name} was opened before it is written{where}. In on_save, take the "
                        "tensors from role.weights, and add a weight file with run.save_as"
                    )
            raise
        return None

    def _write(self, snapshot: Snapshot, target: Path, resumable: bool, whole: bool) -> None:
        ranks, group = self.run.ranks, self.run.ranks.saving_group
        with self._reporting_failure(target):
            self._refuse_non_finite(snapshot)
            if resumable or ranks.world > 1:
                self._write_shards(snapshot)
            if whole:
                ranks.on_all(lambda: self._write_whole(snapshot), group)
            files = ranks.on_main(lambda: self._write_records(snapshot, resumable), group)
            by_rank = ranks.on_all(lambda: self._checksums(files), group)
            checksums = {name: digest for part in by_rank for name, digest in part.items()}
            ranks.on_main(lambda: self._commit(target, checksums), group)

    def _refuse_non_finite(self, snapshot: Snapshot) -> None:
        by_rank = self.run.ranks.on_all(snapshot.non_finite, self.run.ranks.saving_group)
        if broken := sorted({key for keys in by_rank for key in keys}):
            raise _SaveRefused(f"the weights are not finite ({listed(broken, 3)})")

    def _checksums(self, files: list[str]) -> dict[str, str]:
        """Flush and hash this rank's share of the files."""
        share = files[self.run.ranks.rank :: self.run.ranks.world]
        return {name: checksum(flushed(self.staging / name)) for name in share}

    def _write_shards(self, snapshot: Snapshot) -> None:
        group = self.run.ranks.saving_group
        # Copying ahead would make every rank's thread open a CUDA context on GPU 0.
        writer = FileSystemWriter(self.staging / RESUMABLE, per_thread_copy_ahead=0)
        dcp.save(
            {"tensors": snapshot.tensors},
            storage_writer=writer,
            planner=_Unwrapping(),
            process_group=group,
            no_dist=group is None,
        )

    def _write_whole(self, snapshot: Snapshot) -> None:
        ranks = self.run.ranks
        for name, entry in list(snapshot.weight_files.items())[ranks.rank :: ranks.world]:
            if ranks.world > 1:
                tensors = Shards(self.staging / RESUMABLE).tensors(entry["keys"])
            else:
                tensors = {n: local(snapshot.tensors[key]) for n, key in entry["keys"].items()}
            write_tensors(self.staging / name, tensors, entry["header"])

    def _write_records(self, snapshot: Snapshot, resumable: bool) -> list[str]:
        """Write the records, and list the checkpoint's files."""
        (self.staging / STATE).write_text(snapshot.state)
        if resumable:
            (self.staging / WEIGHT_FILES).write_text(json.dumps(snapshot.weight_files))
        else:
            shutil.rmtree(self.staging / RESUMABLE, ignore_errors=True)
        files = (path for path in self.staging.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.staging).as_posix() for path in files)

    def _commit(self, target: Path, checksums: dict[str, str]) -> None:
        (self.staging / CHECKSUMS).write_text(json.dumps(checksums, indent=1, sort_keys=True))
        flushed(self.staging / CHECKSUMS)
        rotation.move_aside(target)
        flushed(self.staging).rename(target)
        flushed(target.parent)
        self.tidy()

    @contextmanager
    def _reporting_failure(self, target: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, _SaveRefused, CheckpointException) as error:
            shutil.rmtree(self.staging, ignore_errors=True)
            raise RunError(
                f"could not save {target}: {_cause(error)}. Earlier checkpoints are intact"
            ) from error


class _Unwrapping(dcp.DefaultSavePlanner):
    """Saves the one entry's tensors under their own keys.

    `dcp.save` logs two events for each entry that it is given, which is a fifth of a small save.
    """

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict["tensors"], storage_meta, is_coordinator)


def _cause(error: BaseException) -> BaseException:
    """The OSError, such as a full disk, that PyTorch has wrapped in `error`; else `error`."""
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error


class _SaveRefused(Exception):
    """The disk is fine, but the checkpoint would be wrong or incomplete."""
