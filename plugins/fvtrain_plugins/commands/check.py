"""Validate a recipe and its data, without loading weights or writing anything."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout

import fvtrain
from fvtrain.cli import add_recipe, positive
from fvtrain.settings import Settings


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain check", description=__doc__)
    add_recipe(parser)
    text = "the job's size (default: the smallest that the layout allows)"
    parser.add_argument("--ranks", type=positive, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
    layout = recipe.validate(Settings, recipe.values).parallel
    world = options.ranks or layout.replicate * (layout.shard or 1) * layout.sequence
    recipe.override("run.device=cpu")  # a login node has no GPU
    with redirect_stdout(sys.stderr):
        run = fvtrain.Run(recipe, world=world)
    found = run.facts | {"roles": list(run.roles), "plugins": list(run.plugins), "ranks": world}
    if options.json:
        print(json.dumps(found))
        return
    print(f"{recipe.name} is valid")
    for name, value in found.items():
        print(f"  {name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")
