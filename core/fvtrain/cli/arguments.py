"""The flags that training and other commands share."""

from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from fvtrain.system.installed import entry_points

MAX_LOCAL_RANKS = 256


def at_most(limit: int) -> Callable[[str], int]:
    """An argparse type for a whole number from 1 to `limit`."""

    def count(text: str) -> int:
        if not text.isdecimal() or not text.strip("0"):
            raise ArgumentTypeError(f"'{text}' is not a whole number above 0")
        if len(text) > 20 or int(text) > limit:
            raise ArgumentTypeError(f"may be at most {limit:,}")
        return int(text)

    return count


positive = at_most(10**12)


def add_overrides(parser: ArgumentParser) -> None:
    """Add `--set` and `--unset`. Both append to `set`, the overrides that `load_recipe` takes."""
    text = "override a recipe key, with a TOML value or a bare string"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)
    text = "take back a recipe key, so that its default applies"
    parser.add_argument(
        "--unset", dest="set", action="append", type="!{}".format, metavar="KEY", help=text
    )


def add_nproc(parser: ArgumentParser) -> None:
    text = "start N ranks on this machine"
    parser.add_argument("--nproc", type=at_most(MAX_LOCAL_RANKS), default=1, metavar="N", help=text)


def add_recipe(parser: ArgumentParser, optional: bool = False) -> None:
    text = "a TOML file, or a shipped recipe's name"
    parser.add_argument("recipe", nargs="?" if optional else None, metavar="RECIPE", help=text)
    text = "start each role from this run, checkpoint or export; of several, the last wins"
    parser.add_argument("--from", dest="starts", action=_From, default=[], metavar="RUN", help=text)
    text = "a TOML file to lay over the recipe, before any --set"
    parser.add_argument("--overlay", action="append", default=[], metavar="FILE", help=text)
    add_overrides(parser)


class _From(Action):
    """Adds the override that carries out `--from`, in its place among the `--set` flags."""

    def __call__(self, parser: Any, options: Namespace, value: Any, flag: Any = None) -> None:
        options.starts = [*options.starts, value]
        override_for = entry_points(group="fvtrain.flags")["from"].load()
        options.set = [*options.set, override_for(options.starts)]
