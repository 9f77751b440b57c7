"""Validate a recipe, its data and the shapes of its weights. It loads and writes nothing."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout

import fvtrain
from fvtrain.cli.arguments import add_recipe, at_most
from fvtrain.errors import listed
from fvtrain_plugins.commands.arguments import outline_of


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain check", description=__doc__)
    add_recipe(parser)
    text = "the job's size (default: the smallest that the layout allows)"
    parser.add_argument("--ranks", type=at_most(2**16), metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    options = parser.parse_args(arguments)
    recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
    with redirect_stdout(sys.stderr):
        run = outline_of(recipe, options.ranks)
        _check(run)
    world = run.ranks.world
    found = run.facts | {"roles": list(run.roles), "plugins": list(run.plugins), "ranks": world}
    if options.json:
        print(json.dumps(found))
        return
    print(f"{recipe.name} is valid")
    for name, value in found.items():
        print(f"  {name}: {', '.join(map(str, value)) if isinstance(value, list) else value}")


def _check(run: fvtrain.Run) -> None:
    from fvtrain_plugins.api import Denoiser
    from fvtrain_plugins.downloads import missing_downloads
    from fvtrain_plugins.weights.loading import check_weights

    run.check()
    if missing := missing_downloads(run):
        absent = listed(dict.fromkeys(download.repository for download in missing))
        run.note(f"the weights are not checked until `fvtrain fetch` has got {absent}")
    else:
        check_weights(run, Denoiser.roles_of(run))
