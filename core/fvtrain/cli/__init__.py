"""The `fvtrain` command. Training and `resume` are built in; every other command is a plugin.

This module imports little at its top, so that signals are caught from the first moment.
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence

from fvtrain.cli.relaunch import Relaunched
from fvtrain.errors import RunError, UsageError
from fvtrain.system import leases, signals, streams


def main(argv: Sequence[str] | None = None) -> int:
    signals.block_stop_signals()
    try:
        return _run_reporting_errors(list(sys.argv[1:] if argv is None else argv), argv is None)
    finally:
        leases.release_all()
        if argv is None:  # the process only has to exit now, and that takes torch a second
            signals.ignore()
        signals.release()


def _run_reporting_errors(arguments: list[str], owns_process: bool) -> int:
    streams.ignore_errors(streams.READER_GONE)
    if owns_process:
        gc.set_threshold(50_000)  # at the default of 700, collections are a seventh of start-up
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default a waiting OpenMP thread spins for milliseconds, and starves the one it awaits.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        return _dispatch(arguments, owns_process)
    except (UsageError, RunError) as error:
        _report(str(error), error)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if error.errno not in streams.NO_ROOM and not leases.lost():
            raise
        _report(f"could not write {error.filename or 'a file'}: {error.strerror}", error)
        return 1
    except (signals.Stopped, Relaunched) as stop:
        return stop.status
    except KeyboardInterrupt:
        return 130


def _report(message: str, error: Exception) -> None:
    for file in leases.lost():  # whatever went wrong, this is the cause
        message = (
            f"{file.parent} was renamed or rotated away by its run while it was being read; "
            "repeat the command"
        )
    rank = f" (rank {os.environ['RANK']})" if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    lines = [f"fvtrain{rank}: error: {message}", *getattr(error, "__notes__", ())]
    print("\n".join(lines), file=sys.stderr)


def _dispatch(arguments: list[str], owns_process: bool) -> int:
    from fvtrain.cli import train_command
    from fvtrain.system.installed import entry_points

    commands = entry_points(group="fvtrain.commands")
    first = arguments[0] if arguments else ""
    if first in commands.names:
        with signals.interrupting():
            return int(commands[first].load()(arguments[1:]) or 0)
    streams.ignore_errors(streams.READER_GONE + streams.NO_ROOM)
    if owns_process:
        signals.disarm()
    if first == "resume":
        return train_command.resume(arguments, owns_process)
    return train_command.start(arguments, sorted([*commands.names, "resume"]), owns_process)
