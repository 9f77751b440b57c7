"""Files of Hugging Face Hub repositories. What the cache holds is used without asking the Hub.

A run reads each repository at one commit: the one that the cache had when the run first read it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any, Self

from fvtrain.errors import RunError, UsageError
from fvtrain.system.streams import NO_ROOM

SCHEME = "hf://"
_FILE = re.compile(r"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?/(.*[^/])")
_LOG_IN = "run `hf auth login` or set HF_TOKEN, with a token that may read it"


class Commits(dict[str, str]):
    """A run's commit of each repository, by `Download.source`. Reading a repository adds it."""

    def __deepcopy__(self, _: object) -> Self:
        return self  # the copies of a recipe, as for a dry run, read the same files

    def choose(self, download: "Download") -> str | None:
        """The commit for a repository that is read for the first time."""
        return download.commit_in_cache()

    def pin(self) -> None:
        """Read at these commits from now on. They are global, as a `Location` knows no run."""
        global _pinned
        _pinned = self

    def adopt(self, stored: dict[str, str]) -> bool:
        """Take a stored run's commits. True if a repository was already read at another commit."""
        differs = any(self.get(source, commit) != commit for source, commit in stored.items())
        self.update(stored)
        return differs


_pinned = Commits()


@dataclass(frozen=True)
class Download:
    """The files of a repository that match any of `patterns`."""

    repository: str
    patterns: tuple[str, ...]
    revision: str = "main"
    kind: str = "model"

    def __str__(self) -> str:
        return f"{self.repository}: {self.patterns[0]}"

    @property
    def source(self) -> str:
        """The repository and its revision, as they stand in an `hf://` location."""
        prefix = "datasets/" if self.kind == "dataset" else ""
        return prefix + self.repository + ("" if self.revision == "main" else f"@{self.revision}")

    def cached(self) -> Path | None:
        """The repository's folder in the cache, if the files are there."""
        folder = self._in_cache(self._commit(), allow_patterns=list(self.patterns))
        if folder is None:
            return None
        names = _matching(folder, self.patterns)
        # Without the repository's file list, the cache cannot tell that files are missing. A
        # component's config.json is no proof of its weights, as all configs are fetched first.
        if not self.patterns[0].endswith("config.json"):
            names = [name for name in names if not name.endswith("config.json")]
        return folder if names else None

    def sizes_in_cache(self) -> dict[str, tuple[int, bool]]:
        """Like `sizes`, but only for the cached files, and without asking the Hub."""
        folder = self._in_cache(self._commit(), ignore_patterns="*")
        if folder is None:
            return {}
        names = _matching(folder, self.patterns)
        return {name: ((folder / name).stat().st_size, True) for name in names}

    def sizes(self) -> dict[str, tuple[int, bool]]:
        """Ask the Hub for each file's size, and say whether the cache holds it."""
        files = self._listing(self._commit(), list(self.patterns))
        return {file.filename: (file.file_size or 0, file.is_cached) for file in files}

    def fetch(self) -> Path:
        """Download what the cache lacks, and return the repository's folder there."""
        folder = Path(self._from_hub(self._commit(), list(self.patterns)))
        _pinned.setdefault(self.source, folder.name)
        return folder

    def commit_in_cache(self) -> str | None:
        """The commit that a new run takes."""
        folder = self._in_cache(self.revision, ignore_patterns="*")
        return folder.name if folder else None

    def commit_on_hub(self) -> str:
        from huggingface_hub import HfApi

        with self._explaining_errors():
            info = HfApi().repo_info(self.repository, repo_type=self.kind, revision=self.revision)
        return str(info.sha)

    def make_current(self) -> None:
        """After `fetch` of the Hub's newest commit: let new runs take it.

        This comes last, so that after an interrupted download they still take the earlier commit.
        """
        commit, patterns = self._commit(), list(self.patterns)
        earlier = self._in_cache(self.revision, ignore_patterns="*")
        if earlier and (cached := list(map(escape, _matching(earlier, ("*",))))):
            # Other recipes need the files that were cached. Unchanged ones are only linked.
            files = self._listing(commit, cached)
            unchanged = [escape(file.filename) for file in files if file.is_cached]
            self._from_hub(commit, patterns + unchanged)
        if Path(self._from_hub(self.revision, patterns)).name != commit:
            raise UsageError(f"{self.repository} changed during the download; fetch it again")
        if self.commit_in_cache() != commit:  # the library only logs a failure to record it
            raise RunError(
                f"the Hub's cache could not record the new commit of {self.repository}: "
                "it is read-only, or has no space left"
            )

    def _commit(self) -> str:
        """The pinned commit, or the revision if the cache has nothing of the repository."""
        if self.source not in _pinned and (commit := _pinned.choose(self)):
            _pinned[self.source] = commit
        return _pinned.get(self.source, self.revision)

    def _in_cache(self, revision: str, **options: Any) -> Path | None:
        from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

        try:
            return Path(self._snapshot(revision, local_files_only=True, **options))
        except (LocalEntryNotFoundError, HFValidationError):
            return None

    def _listing(self, revision: str, patterns: list[str]) -> Any:
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            return self._from_hub(revision, patterns, dry_run=True)

    def _from_hub(self, revision: str, patterns: list[str], **options: Any) -> Any:
        with self._explaining_errors():
            return self._snapshot(revision, allow_patterns=patterns, **options)

    def _snapshot(self, revision: str, **options: Any) -> Any:
        from huggingface_hub import snapshot_download

        return snapshot_download(self.repository, repo_type=self.kind, revision=revision, **options)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client raises its own, its HTTP library's and OSError
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise
            raise UsageError(self._problem(error)) from None

    def _problem(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        while error.__cause__ and not isinstance(error, errors.HfHubHTTPError):
            error = error.__cause__
        name = self.repository
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{self.source.partition('@')[0]}"
            return f"'{name}' is gated: ask for access at {page}. Then {_LOG_IN}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"'{name}' has no revision {_pinned.get(self.source, self.revision)} on the Hub"
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"'{name}' is no local folder, and the Hub shows no such {self.kind}. "
                f"Check the name; if it is private, {_LOG_IN}"
            )
        if status in (401, 403):
            return f"the Hub denies access to '{name}', which is private or gated: {_LOG_IN}"
        return (
            f"'{name}' is no local folder, and could not be fetched from the Hub: {error}\n"
            "Run `fvtrain fetch` with this recipe or run folder, on a machine that has a network "
            "and shares the Hub cache"
        )


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def hub_file(location: str) -> tuple[Download, str]:
    """The download of `hf://[datasets/]OWNER/NAME[@REVISION]/PATH`, and the path within it."""
    parts = _FILE.fullmatch(location)
    if parts is None or ".." in parts[4].split("/"):
        raise UsageError(f"'{location}' must read hf://OWNER/NAME/PATH, and name one file")
    dataset, repository, revision, name = parts.groups()
    kind = "dataset" if dataset else "model"
    return Download(repository, (escape(name),), revision or "main", kind), name
