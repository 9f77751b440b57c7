"""Validate a recipe, its data and the shapes of its weights. It loads and writes nothing."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout

from fvtrain.cli.arguments import add_recipe, at_most
from fvtrain_plugins.commands.arguments import recipe_of


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain check", description=__doc__)
    add_recipe(parser)
    text = "the job's size (default: the smallest that the layout allows)"
    parser.add_argument("--ranks", type=at_most(2**16), metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    recipe = recipe_of(options)

    from fvtrain_plugins.checking import check_recipe

    with redirect_stdout(sys.stderr):
        facts = check_recipe(recipe, options.ranks)
    if options.json:
        print(json.dumps(facts))
        return
    print(f"{recipe.name} is valid")
    for name, value in facts.items():
        print(f"  {name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
