"""List the shipped recipes, or copy one out to edit, with its parents merged in."""

import re
from argparse import ArgumentParser
from pathlib import Path

import tomli_w

from fvtrain import UsageError, load_recipe
from fvtrain.config.recipe import shipped_recipes
from fvtrain.errors import suggest
from fvtrain_plugins.commands.arguments import write_new_file


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain recipes", description=__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_args(arguments)
    shipped = shipped_recipes()
    if options.name is None:
        if options.output:
            raise UsageError("--output needs the NAME of a recipe")
        names = [name for name in shipped if not name.startswith("base/")]
        for name in sorted(names, key=lambda name: ("/" in name, name)):
            print(f"{name:<30}{heading(shipped[name])}")
        return
    if options.name not in shipped:
        raise UsageError(f"no recipe '{options.name}' is shipped. {suggest(options.name, shipped)}")
    path = shipped[options.name]
    # Shipped recipes look for data beside `recipes/`; a copy looks beside itself.
    body = re.sub(r'"(\.\./)+', '"./', tomli_w.dumps(load_recipe(path).values))
    write_new_file(options.output, f"# {heading(path)}\n\n{body}")


def heading(path: Path) -> str:
    comment = path.read_text(encoding="utf-8").partition("\nextends")[0].partition("\n\n")[0]
    return " ".join(line.removeprefix("# ") for line in comment.splitlines())
