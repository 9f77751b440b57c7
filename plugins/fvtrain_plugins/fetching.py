"""`fvtrain fetch`: downloads what a recipe or a run needs into the Hub cache."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants
from rich.filesize import decimal

from fvtrain import Checkpoint, Download, Recipe, Run, UsageError
from fvtrain.config.hub import Commits
from fvtrain.training.stored_recipe import recipe_of_run
from fvtrain_plugins.checking import downloads_of, unchecked_run


class NewestCommits(Commits):
    """Takes each repository's commit from the Hub, where a run would take it from the cache."""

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
        """Whether `download` is read at the Hub's newest commit, while the cache is behind."""
        newest = self.on_hub.get(download.source)
        return newest == self.get(download.source) and newest != download.commit_in_cache()

    def make_current(self, downloads: list[Download]) -> None:
        """Make new runs take the fetched commits, and name the unreachable repositories."""
        for repository in _by_repository(downloads):
            if repository.source in self.on_hub and self.is_update(repository):
                repository.make_current()
        for source, failure in self.failures.items():
            print(f"{source} is as it was last fetched, and may be out of date: {failure}")


def fetch_for_recipe(recipe: Recipe, *, dry_run: bool = False) -> None:
    """Fetch each repository's newest commit. A dry run only lists the downloads."""
    recipe = deepcopy(recipe)
    recipe.commits = NewestCommits()
    recipe.remove(("parallel",))  # no download depends on the job's size, which is not known yet
    _fetch_all(unchecked_run(recipe), dry_run)


def fetch_for_run(folder: Path, overrides: Sequence[str] = (), *, dry_run: bool = False) -> None:
    """Fetch the commits that the run in `folder` began with."""
    recipe = recipe_of_run(folder, overrides)
    recipe.remove(("parallel",))
    run = unchecked_run(recipe)
    run.resume_from(Checkpoint.at(folder))
    _fetch_all(run, dry_run)


def _fetch_all(run: Run, dry_run: bool) -> None:
    name, commits, needed = run.recipe.name, run.recipe.commits, downloads_of(run)
    if not needed:
        print(f"{name} needs nothing from the Hub")
        return
    _fetch(needed, commits, dry_run)
    if dry_run:
        return
    # Only a downloaded file can show that it is an adapter, which needs its base model too.
    if bases := [download for download in downloads_of(run) if download not in needed]:
        _fetch(bases, commits, dry_run=False)
    if isinstance(commits, NewestCommits):
        commits.make_current(needed + bases)
    print(f"all that {name} needs is in {constants.HF_HUB_CACHE}")


def _fetch(downloads: list[Download], commits: Commits, dry_run: bool) -> None:
    total_bytes = missing_bytes = 0
    incomplete = []
    for merged, parts in _by_repository(downloads).items():
        files = _file_sizes(merged, parts)
        version = _version_text(merged, commits)
        for part in parts:
            if not any(fnmatchcase(name, pattern) for name in files for pattern in part.patterns):
                raise UsageError(f"{merged.repository} holds no {part.patterns[0]}{version}")
        size = sum(size for size, _ in files.values())
        missing = [size for size, is_cached in files.values() if not is_cached]
        count = "1 file" if len(files) == 1 else f"{len(files)} files"
        print(f"{merged.repository}: {count}, {decimal(size)}{version}", flush=True)
        total_bytes, missing_bytes = total_bytes + size, missing_bytes + sum(missing)
        if missing or not all(part.cached() for part in parts):
            incomplete.append(merged)
    print(
        f"{decimal(total_bytes)} in all, of which {decimal(missing_bytes)} to download", flush=True
    )
    if not dry_run:
        for merged in incomplete:
            merged.fetch()


def _version_text(download: Download, commits: Commits) -> str:
    commit, cached = commits.get(download.source), download.commit_in_cache()
    if commit is None:
        return ""
    if not isinstance(commits, NewestCommits):
        return f" (commit {commit:.7}, which the run reads)"
    if cached and commits.is_update(download):
        return f" (commit {commit:.7}, newer than the cache's {cached:.7})"
    return f" (commit {commit:.7})"


def _by_repository(downloads: list[Download]) -> dict[Download, list[Download]]:
    """Merge each repository's downloads into one, which maps to its parts."""
    groups: dict[Download, list[Download]] = {}
    for download in downloads:
        groups.setdefault(replace(download, patterns=()), []).append(download)
    return {
        replace(repository, patterns=tuple(p for part in parts for p in part.patterns)): parts
        for repository, parts in groups.items()
    }


def _file_sizes(merged: Download, parts: list[Download]) -> dict[str, tuple[int, bool]]:
    """Return each file's size, and whether it is cached."""
    try:
        return merged.sizes()
    except UsageError:
        if not all(part.cached() for part in parts):
            raise
        return merged.sizes_in_cache()  # the Hub is out of reach, and is not needed
