"""Writes checkpoints so that, whenever the job dies, each is either whole or absent."""

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError

from fvtrain import checkpoint
from fvtrain.checkpoint import CHECKSUMS, RESUMABLE, STATE, Checkpoint
from fvtrain.errors import RunError
from fvtrain.resume import collect_state
from fvtrain.run import Run


class Saver:
    def __init__(self, run: Run) -> None:
        self.run, self.options = run, run.settings.checkpoint
        self.staging = run.directory / ".saving"
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, *, resumable: bool) -> None:
        run, group = self.run, self.run.ranks.saving_group
        self.wait()
        target = run.directory / f"{'checkpoint' if resumable else 'weights'}_step_{run.step:05d}"
        with run.region("save"), self._reporting(target):
            run.ranks.on_main(self._begin)
            for role in (role for role in run.roles.values() if role.trainable):
                path = self.staging / f"{role.name}.safetensors"
                checkpoint.save_weights(run, role, role.weights, path)
            run.call("on_save", directory=self.staging)
            tensors, values = collect_state(run) if resumable else ({}, {})
            state = json.dumps(self._state(values), indent=1)
            kept = {f"checkpoint_step_{step:05d}" for step in run.kept_steps}
            write = dcp.async_save if self.options.background else dcp.save
            written: Any = resumable and write(
                tensors,
                checkpoint_id=self.staging / RESUMABLE,
                process_group=group,
                no_dist=group is None,
            )
            if self.options.background:
                self._pending = self._background.submit(self._commit, target, state, kept, written)
            else:
                self._commit(target, state, kept, None)

    def wait(self, block: bool = True) -> None:
        """Let a background save end, and raise its error if it failed."""
        if self._pending and (block or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def rename_newest(self, name: str) -> None:
        """Mark the newest checkpoint as final, or unmark it when a finished run is extended."""
        if self.run.is_main:
            Checkpoint.all_in(self.run.directory)[-1].rename(self.run.directory / name)
            self.point_latest()

    def point_latest(self) -> None:
        link = self.run.directory / ".latest"
        link.unlink(missing_ok=True)
        link.symlink_to(Checkpoint.all_in(self.run.directory)[-1].name)
        link.replace(self.run.directory / "latest")

    def _begin(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def _state(self, plugin_values: dict[str, Any]) -> dict[str, Any]:
        run = self.run
        return {
            **run.facts,
            "format_version": checkpoint.FORMAT_VERSION,
            **checkpoint.counters(run),
            "final": run.step == run.settings.run.steps,
            "updates": {role.name: role.updates for role in run.roles.values() if role.trainable},
            "skipped_updates": run.skipped_updates,
            "plugins": plugin_values,
            "plugin_kinds": {name: plugin.kind for name, plugin in run.plugins.items()},
            "facts": run.facts,
            "recipe": run.resolved_recipe(),
        }

    def _commit(self, target: Path, state: str, kept: set[str], writing: Any) -> None:
        ranks, staging = self.run.ranks, self.staging
        with self._reporting(target):
            if writing:
                writing.result()
            if ranks.is_main:
                (staging / STATE).write_text(state)
            ranks.gather(None, ranks.saving_group)
            files = sorted(path for path in staging.rglob("*") if path.is_file())
            own = {
                path.relative_to(staging).as_posix(): checkpoint.checksum(_flushed(path))
                for path in files[ranks.rank :: ranks.world]
            }
            parts = ranks.gather(own, ranks.saving_group)
            if not ranks.is_main:
                return
            checksums = {name: digest for part in parts for name, digest in part.items()}
            (staging / CHECKSUMS).write_text(json.dumps(checksums, indent=1, sort_keys=True))
            _flushed(staging / CHECKSUMS)
            if target.exists():
                self._remove(target)
            _flushed(staging).rename(target)
            _flushed(target.parent)
            if saved := Checkpoint.all_in(target.parent):
                self.point_latest()
            for old in [path for path in saved if path.name not in kept][
                : -max(1, self.options.keep)
            ]:
                self._remove(old)

    def _remove(self, path: Path) -> None:
        # A kill in mid-delete must not leave half a checkpoint under a valid name.
        trash = path.with_name(".removing")
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))

    @contextmanager
    def _reporting(self, target: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, dcp.CheckpointException) as error:
            shutil.rmtree(self.staging, ignore_errors=True)
            cause: BaseException = error
            if isinstance(error, dcp.CheckpointException):
                cause = next(iter(error.failures.values()))[0]
                cause = cause.__context__ or cause
            raise RunError(
                f"could not save {target}: {cause}. Earlier checkpoints are intact"
            ) from error


def _flushed(path: Path) -> Path:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return path
