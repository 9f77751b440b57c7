"""List the shipped recipes by purpose, or copy one out to edit, with its parents merged in."""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError
from fvtrain.config.recipe import shipped_recipes
from fvtrain.errors import suggest
from fvtrain_plugins.catalog import heading, listing, standalone_copy
from fvtrain_plugins.commands.arguments import write_new_file


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain recipes", description=__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_args(arguments)
    if options.name is None:
        if options.output:
            raise UsageError("--output needs the NAME of a recipe")
        print(listing())
        return
    shipped = shipped_recipes()
    if options.name not in shipped:
        raise UsageError(f"no recipe '{options.name}' is shipped. {suggest(options.name, shipped)}")
    path = shipped[options.name]
    write_new_file(options.output, f"# {heading(path)}\n\n{standalone_copy(path)}")
