"""Download all that a recipe needs into the Hub cache. After that, its job needs no network.

A recipe gets each repository's newest commit. RECIPE may also be a run folder, which gets the
commits that the run began with.
"""

from __future__ import annotations

from argparse import ArgumentParser
from dataclasses import replace
from fnmatch import fnmatchcase

import fvtrain
from fvtrain import Download, UsageError
from fvtrain.cli.arguments import add_recipe
from fvtrain.config.hub import Commits
from fvtrain_plugins.commands.arguments import outline_of, run_named


class NewestCommits(Commits):
    """Asks the Hub, where a run would ask the cache."""

    def __init__(self) -> None:
        super().__init__()
        self.on_hub: dict[str, str] = {}
        self.failures: dict[str, UsageError] = {}

    def choose(self, download: Download) -> str | None:
        if download.source not in self.failures:
            try:
                return self.on_hub.setdefault(download.source, download.commit_on_hub())
            except UsageError as error:
                self.failures[download.source] = error
        return super().choose(download)

    def is_update(self, download: Download) -> bool:
        """Whether it is read at the Hub's newest commit, which new runs do not take yet."""
        newest = self.on_hub.get(download.source)
        return newest == self.get(download.source) and newest != download.commit_in_cache()


def main(arguments: list[str]) -> None:
    from fvtrain.training.stored_recipe import recipe_of_run

    parser = ArgumentParser("fvtrain fetch", description=__doc__)
    add_recipe(parser)
    text = "list the downloads and their sizes, and get none of them"
    parser.add_argument("--dry-run", action="store_true", help=text)
    options = parser.parse_args(arguments)
    newest = NewestCommits()
    if folder := run_named(options):
        recipe = recipe_of_run(folder, options.set)
    else:
        recipe = fvtrain.load_recipe(options.recipe, options.set, options.overlay)
        recipe.commits = newest
    recipe.remove(("parallel",))  # no download depends on the job's size, which is not known yet

    from huggingface_hub.constants import HF_HUB_CACHE

    from fvtrain_plugins.downloads import downloads_of

    run = outline_of(recipe)
    run.resuming = fvtrain.Checkpoint.at(folder) if folder else None
    needed = downloads_of(run)
    if not needed:
        print(f"{recipe.name} needs nothing from the Hub")
        return
    _fetch(needed, recipe.commits, options.dry_run)
    if options.dry_run:
        return
    # Only now can a file show that it is an adapter, which needs a model under it.
    if more := [download for download in downloads_of(run) if download not in needed]:
        _fetch(more, recipe.commits, dry_run=False)
    for whole in _by_repository(needed + more):
        if whole.source in newest.on_hub and newest.is_update(whole):
            whole.make_current()
    for source, failure in newest.failures.items():
        print(f"{source} is as it was last fetched, and may be out of date: {failure}")
    print(f"all that {recipe.name} needs is in {HF_HUB_CACHE}")


def _fetch(downloads: list[Download], commits: Commits, dry_run: bool) -> None:
    from rich.filesize import decimal

    total = lacking = 0
    incomplete = []
    for whole, parts in _by_repository(downloads).items():
        files = _sizes(whole, parts)
        version = _version(whole, commits)
        for part in parts:
            if not any(fnmatchcase(name, pattern) for name in files for pattern in part.patterns):
                raise UsageError(f"{whole.repository} holds no {part.patterns[0]}{version}")
        size = sum(size for size, _ in files.values())
        absent = [size for size, is_cached in files.values() if not is_cached]
        count = "1 file" if len(files) == 1 else f"{len(files)} files"
        print(f"{whole.repository}: {count}, {decimal(size)}{version}", flush=True)
        total, lacking = total + size, lacking + sum(absent)
        if absent or not all(part.cached() for part in parts):
            incomplete.append(whole)
    print(f"{decimal(total)} in all, of which {decimal(lacking)} to download", flush=True)
    if not dry_run:
        for whole in incomplete:
            whole.fetch()


def _version(download: Download, commits: Commits) -> str:
    commit, earlier = commits.get(download.source), download.commit_in_cache()
    if commit is None:
        return ""
    if not isinstance(commits, NewestCommits):
        return f" (commit {commit:.7}, which the run reads)"
    if earlier and commits.is_update(download):
        return f" (commit {commit:.7}, newer than the cache's {earlier:.7})"
    return f" (commit {commit:.7})"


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
        return whole.sizes()
    except UsageError:
        if not all(part.cached() for part in parts):
            raise
        return whole.sizes_in_cache()  # the Hub is out of reach, and is not needed
