"""Download all that a recipe needs into the Hub cache. After that, its job needs no network.

A recipe gets each repository's newest commit. RECIPE may also be a run folder, which gets the
commits that the run began with.
"""

from argparse import ArgumentParser
from pathlib import Path

from fvtrain.cli.arguments import add_recipe
from fvtrain_plugins.commands.arguments import recipe_of, run_folder_of


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain fetch", description=__doc__)
    add_recipe(parser)
    text = "list the downloads and their sizes, and get none of them"
    parser.add_argument("--dry-run", action="store_true", help=text)
    options = parser.parse_args(arguments)
    source = run_folder_of(options) or recipe_of(options)

    from fvtrain_plugins.fetching import fetch_for_recipe, fetch_for_run

    if isinstance(source, Path):
        fetch_for_run(source, options.set, dry_run=options.dry_run)
    else:
        fetch_for_recipe(source, dry_run=options.dry_run)
