"""The `fvtrain` command. Training and `resume` are built in; every other command is a plugin.

This module imports little at its top, so that signals are caught from the first moment.
"""

from __future__ import annotations

import json
import os
import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any

from fvtrain import signals, streams
from fvtrain.errors import RunError, UsageError

MAX_LOCAL_RANKS = 256
START_KEY = "plugins.stored_weights"  # the plugin that carries out --from


def positive(text: str) -> int:
    return at_most(10**12)(text)


def at_most(limit: int) -> Callable[[str], int]:
    """The type of an argument that counts something."""

    def count(text: str) -> int:
        if not text.isdecimal() or not text.strip("0"):
            raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
        if len(text) > 20 or int(text) > limit:
            raise ArgumentTypeError(f"may be at most {limit:,}")
        return int(text)

    return count


def add_overrides(parser: ArgumentParser) -> None:
    """Both flags fill `set`, the overrides that `load_recipe` takes."""
    text = "override a recipe key, with a TOML value or a bare string"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)
    text = "take back a recipe key, so that its default applies"
    parser.add_argument(
        "--unset", dest="set", action="append", type="!{}".format, metavar="KEY", help=text
    )


def add_nproc(parser: ArgumentParser) -> None:
    text = "start N ranks on this machine"
    parser.add_argument("--nproc", type=at_most(MAX_LOCAL_RANKS), default=1, metavar="N", help=text)


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file, or a shipped recipe's name")
    text = "start each role from this run, checkpoint or export; of several, the last wins"
    parser.add_argument("--from", dest="starts", action=_From, default=[], metavar="RUN", help=text)
    text = "a TOML file to lay over the recipe, before any --set"
    parser.add_argument("--overlay", action="append", default=[], metavar="FILE", help=text)
    add_overrides(parser)


class _From(Action):
    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        options.starts = [*options.starts, value]
        runs = json.dumps(options.starts, ensure_ascii=False)
        options.set = [*options.set, f"{START_KEY}={{enabled = true, runs = {runs}}}"]


def main(argv: Sequence[str] | None = None) -> int:
    signals.hold()
    try:
        return _reporting_errors(list(sys.argv[1:] if argv is None else argv))
    finally:
        if argv is None:  # the process only has to exit now, and that takes torch a second
            signals.ignore()
        signals.release()


def _reporting_errors(arguments: list[str]) -> int:
    streams.forgive(streams.NOBODY_READS)
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default a thread spins for milliseconds, keeping the one it awaits off a busy core.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    try:
        return _dispatch(arguments)
    except (UsageError, RunError) as error:
        _report(str(error), error)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        if error.errno not in streams.NO_ROOM:
            raise
        _report(f"could not write {error.filename or 'a file'}: {error.strerror}", error)
        return 1
    except KeyboardInterrupt:
        return 130


def _report(message: str, error: Exception) -> None:
    rank = f" (rank {os.environ['RANK']})" if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    lines = [f"fvtrain{rank}: error: {message}", *getattr(error, "__notes__", ())]
    print("\n".join(lines), file=sys.stderr)


def _dispatch(arguments: list[str]) -> int:
    from importlib.metadata import entry_points

    from fvtrain import train_command

    commands = entry_points(group="fvtrain.commands")
    first = arguments[0] if arguments else ""
    if first in commands.names:
        signals.release()
        return int(commands[first].load()(arguments[1:]) or 0)
    streams.forgive(streams.NOBODY_READS + streams.NO_ROOM)
    if first == "resume":
        return train_command.resume(arguments)
    return train_command.start(arguments, sorted([*commands.names, "resume"]))
