"""Every write goes through here, so that whenever a command dies, a file is whole or absent.

A command claims its folder, and replaces only what it can show that it made. Drafts have fixed
names, so repeating a command that was killed clears away what that left.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fvtrain.errors import RunError, UsageError
from fvtrain.system import signals
from fvtrain.system.streams import NO_ROOM

LOCK = ".lock"
WRITE_SECONDS, APPEND_SECONDS = 600, 5  # the longest waits for another writer of a file
_DRAFT, _WHOLE = ".fvtrain-draft", ".fvtrain-whole"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # such as Lustre without `flock`


def write_file(path: Path, content: str | bytes) -> None:
    """Replace `path` atomically with `content`. Text is written as UTF-8."""
    with writing(path) as draft:
        draft.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def append_file(path: Path, content: bytes) -> None:
    """Add all of `content` to the file, or none of it."""
    with ExitStack() as stack:
        with suppress(Timeout):  # the holder is suspended; the lock only matters across nodes
            stack.enter_context(_locked(_hidden_sibling(path, "lock"), APPEND_SECONDS))
        with _naming_in_errors(path), path.open("ab", buffering=0) as file:
            remaining = memoryview(content)
            try:
                while remaining:
                    remaining = remaining[file.write(remaining) :]
                os.fsync(file.fileno())
            except BaseException:
                if written := len(content) - len(remaining):
                    file.truncate(file.tell() - written)
                raise


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft, which replaces `path` if the block succeeds. Writers of a path take turns."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(_hidden_sibling(path, "lock"), WRITE_SECONDS))
        except Timeout:
            raise RunError(f"another command has been writing {path} for too long") from None
        yield stack.enter_context(_drafting(path))


@contextmanager
def writing_new(candidates: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """Write to the first candidate that is free. Yields that path, and its draft."""
    for path in candidates:
        if os.path.lexists(path):
            continue
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(_hidden_sibling(path, "lock"), 0))
            except Timeout:
                continue
            if not os.path.lexists(path):  # another job may have finished it meanwhile
                yield path, stack.enter_context(_drafting(path))
                return
    raise UsageError(f"{path} exists, and is never replaced; choose another name")


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Create `folder` if need be, and keep other commands from claiming it meanwhile."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(make_folder(folder) / LOCK, 0))
        except Timeout:
            raise UsageError(f"another fvtrain command is using {folder}") from None
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
        yield folder


@contextmanager
def writing_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft, whose contents fill the new or empty `folder` if the block succeeds.

    The draft lies inside, as `folder` may be a mount point, which cannot be renamed over.
    """
    existed, draft = folder.exists(), folder / _DRAFT
    if existed and not (folder / _WHOLE).exists():
        _refuse_filled(folder)
    try:
        with claimed(folder):
            _move_up(folder / _WHOLE)  # finish for a command that was killed at its very end
            _refuse_filled(folder)
            try:
                remove(draft)
                draft.mkdir()
                with _naming_in_errors(folder):
                    yield draft
                    for path in [*draft.rglob("*"), draft]:
                        flushed(path)
                with signals.deferring_stop_signals():
                    _move_up(draft.rename(folder / _WHOLE))
            finally:
                remove(draft)
    except BaseException:
        if not existed:
            with suppress(OSError):
                folder.rmdir()
        raise


def refuse_foreign(
    path: Path, is_ours: Callable[[Path], bool], what: str, flag: str = "--output"
) -> None:
    """Refuse to replace an existing `path` unless `is_ours`. `what` describes such a file."""
    if os.path.lexists(path) and not (path.is_file() and is_ours(path)):
        raise UsageError(f"{path} exists and is not {what}; move it, or choose another {flag}")


def make_folder(path: Path) -> Path:
    folder = path.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise UsageError(f"cannot create the folder {folder}: {error.strerror}") from None
    return folder


def remove(path: Path) -> None:
    """Delete a file, a link or a folder. A kill never leaves half a folder under its name."""
    trash = path.with_name(".removing")
    shutil.rmtree(trash, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(trash))
    else:
        path.unlink(missing_ok=True)


def flushed(path: Path) -> Path:
    """Flush `path` to the disk, and return it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return path


def _hidden_sibling(path: Path, suffix: str) -> Path:
    # The end of a long name tells it from its neighbours. A name has 255 bytes at most.
    name = os.fsencode(path.name)[-240:].decode(errors="ignore")
    return path.with_name(f".{name}.{suffix}")


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    draft = _hidden_sibling(path, "part")
    try:
        draft.unlink(missing_ok=True)
        with _naming_in_errors(path):
            yield draft
            flushed(draft).replace(path)
            flushed(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _naming_in_errors(path: Path) -> Iterator[None]:
    """Name `path` in a full-disk error: a failed `write` names no file, and `open` the draft."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            error.filename = str(path)
        raise


@contextmanager
def _locked(path: Path, seconds: float) -> Iterator[None]:
    # A soft lock would outlive a killed job, and then refuse its requeue on another node.
    lock = FileLock(path, timeout=seconds, fallback_to_soft=False)
    if not path.parent.is_dir():  # the library would create it
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path.parent))
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()  # while it is held: whoever waits for it then opens a new one
        lock.release()


def _refuse_filled(folder: Path) -> None:
    ignored = {LOCK, _DRAFT, ".removing", "lost+found"}  # a fresh volume has the last
    if not folder.is_dir() or {path.name for path in folder.iterdir()} - ignored:
        raise UsageError(f"{folder} is not empty; choose another --output")


def _move_up(whole: Path) -> None:
    if whole.is_dir():
        # Readers know a folder by its JSON index, so that comes last.
        for path in sorted(whole.iterdir(), key=lambda path: path.suffix == ".json"):
            path.rename(whole.parent / path.name)
        whole.rmdir()
        flushed(whole.parent)
