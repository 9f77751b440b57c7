"""Download all that a recipe needs into the Hub cache. After that, its job needs no network.

RECIPE may also be a run folder, for what that run needs to go on.
"""

from __future__ import annotations

from argparse import ArgumentParser
from dataclasses import replace
from fnmatch import fnmatchcase

import fvtrain
from fvtrain import Download, UsageError, add_recipe
from fvtrain_plugins.commands.arguments import outline_of, run_named


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain fetch", description=__doc__)
    add_recipe(parser)
    text = "list the downloads and their sizes, and get none of them"
    parser.add_argument("--dry-run", action="store_true", help=text)
    options = parser.parse_args(arguments)
    if folder := run_named(options):
        recipe = fvtrain.recipe_of_run(folder, options.set)
    else:
        recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
    recipe.remove(("parallel",))  # no download depends on the job's size, which is not known yet

    from huggingface_hub.constants import HF_HUB_CACHE

    from fvtrain_plugins.downloads import downloads_of

    run = outline_of(recipe)
    run.resuming = fvtrain.Checkpoint.at(folder) if folder else None
    needed = downloads_of(run)
    if not needed:
        print(f"{recipe.name} needs nothing from the Hub")
        return
    _fetch(needed, options.dry_run)
    if options.dry_run:
        return
    # Only now can a file show that it is an adapter, which needs a model under it.
    if more := [download for download in downloads_of(run) if download not in needed]:
        _fetch(more, dry_run=False)
    print(f"all that {recipe.name} needs is in {HF_HUB_CACHE}")


def _fetch(downloads: list[Download], dry_run: bool) -> None:
    from rich.filesize import decimal

    total = lacking = 0
    incomplete = []
    for whole, parts in _by_repository(downloads).items():
        files = _sizes(whole, parts)
        size = sum(size for size, _ in files.values())
        absent = [size for size, is_cached in files.values() if not is_cached]
        count = "1 file" if len(files) == 1 else f"{len(files)} files"
        print(f"{whole.repository}: {count}, {decimal(size)}", flush=True)
        total, lacking = total + size, lacking + sum(absent)
        if absent or not all(part.cached() for part in parts):
            incomplete.append(whole)
    print(f"{decimal(total)} in all, of which {decimal(lacking)} to download", flush=True)
    if not dry_run:
        for whole in incomplete:
            whole.fetch()


def _by_repository(downloads: list[Download]) -> dict[Download, list[Download]]:
    """One download for each repository, with those that it is made of."""
    groups: dict[Download, list[Download]] = {}
    for download in downloads:
        groups.setdefault(replace(download, patterns=()), []).append(download)
    return {
        replace(bare, patterns=tuple(p for part in parts for p in part.patterns)): parts
        for bare, parts in groups.items()
    }


def _sizes(whole: Download, parts: list[Download]) -> dict[str, tuple[int, bool]]:
    try:
        files = whole.sizes()
    except UsageError:
        if not all(part.cached() for part in parts):
            raise
        files = whole.sizes_in_cache()  # the Hub is out of reach, and is not needed
    for part in parts:
        if not any(fnmatchcase(name, pattern) for name in files for pattern in part.patterns):
            raise UsageError(f"{whole.repository} holds no {part.patterns[0]}")
    return files
