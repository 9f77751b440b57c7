"""Runs a command in another process, and breaks it at one of its file operations."""

import errno
import gc
import io
import os
import resource
import signal
import sys
import threading
import traceback
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from huggingface_hub import constants

from processes import CONTEXT

KINDS = ("SIGKILL", "SIGTERM", "full disk")
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.truncate"}


class Fault(NamedTuple):
    kind: str
    operation: int  # how many file operations pass first
    delay: float  # seconds from then, so that it also strikes in mid-write and between files
    room: int  # on a full disk, the bytes that a file can still grow to

    @classmethod
    def draw(cls, chance, kind, operations):
        delay = chance.choice([0, chance.uniform(0, 0.02)])
        room = chance.choice([0, int(2 ** chance.uniform(4, 18))])
        return cls(kind, chance.randrange(operations), delay, room)


class Outcome(NamedTuple):
    status: int
    printed: str = ""
    operations: int = 0


def run_command(folder, arguments, hub, fault=None):
    """`hub` is the address of a Hub on loopback."""
    own_end, other_end = CONTEXT.Pipe(duplex=False)
    words = [str(argument) for argument in arguments]
    process = CONTEXT.Process(target=_run, args=(str(folder), words, hub, fault, other_end))
    process.start()
    other_end.close()
    try:
        assert own_end.poll(300), f"{words} hangs after {fault}"
        return own_end.recv()
    except EOFError:
        process.join()
        return Outcome(process.exitcode)
    finally:
        process.kill()
        process.join()


def _run(folder, words, hub, fault, pipe):
    from fvtrain.cli import main

    gc.freeze()
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # pytest's is a file, which would be full too
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = words[0] != "fetch", f"{folder}/cache"
    constants.ENDPOINT = hub
    constants.HUGGINGFACE_CO_URL_TEMPLATE = hub + "/{repo_id}/resolve/{revision}/{filename}"
    is_full, printed = threading.Event(), io.StringIO()
    operations = CONTEXT.RawValue("i")  # shared, so that those of a sweep's workers count too

    def strike():
        if fault.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault.room, fault.room))
            is_full.set()
        else:
            os.kill(os.getpid(), getattr(signal, fault.kind))

    def before(event, details):
        if event not in CHANGES and event != "open":
            return
        path = details[0]
        if isinstance(path, int) or not os.path.abspath(os.fsdecode(path)).startswith(folder):  # noqa: PTH100
            return
        operations.value += 1
        if fault and operations.value == fault.operation + 1:
            threading.Timer(fault.delay, strike).start() if fault.delay else strike()
        creates = event == "os.mkdir" or (event == "open" and details[2] & os.O_CREAT)
        if is_full.is_set() and not fault.room and creates and not os.path.lexists(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fsdecode(path))

    sys.addaudithook(before)
    with redirect_stdout(printed), redirect_stderr(printed):
        try:
            status = main(words)
        except BaseException:
            status = 1
            traceback.print_exc()
    pipe.send(Outcome(status, printed.getvalue(), operations.value))
