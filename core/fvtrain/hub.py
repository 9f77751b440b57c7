"""Files of Hugging Face Hub repositories. What the cache holds is used without asking the Hub."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

from fvtrain.errors import UsageError

SCHEME = "hf://"
_FILE = re.compile(r"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?/(.*[^/])")


@dataclass(frozen=True)
class Download:
    """The files of a repository that match any of `patterns`."""

    repository: str
    patterns: tuple[str, ...]
    revision: str = "main"
    kind: str = "model"

    def __str__(self) -> str:
        return f"{self.repository}: {self.patterns[0]}"

    def cached(self) -> Path | None:
        """The repository's folder in the cache, if the files are there."""
        folder = self._in_cache(allow_patterns=list(self.patterns))
        if folder is None:
            return None
        names = _matching(folder, self.patterns)
        # A cache with no list of the repository's files cannot say that some are missing. There,
        # a part's config proves nothing, as all configs are fetched first.
        if not self.patterns[0].endswith("config.json"):
            names = [name for name in names if not name.endswith("config.json")]
        return folder if names else None

    def sizes_in_cache(self) -> dict[str, tuple[int, bool]]:
        """As `sizes`, for the files that the cache holds."""
        folder = self._in_cache(ignore_patterns="*")
        if folder is None:
            return {}
        names = _matching(folder, self.patterns)
        return {name: ((folder / name).stat().st_size, True) for name in names}

    def sizes(self) -> dict[str, tuple[int, bool]]:
        """Ask the Hub for each file's size, and say whether the cache holds it."""
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            files = self._from_hub(dry_run=True)
        return {file.filename: (file.file_size or 0, file.is_cached) for file in files}

    def fetch(self) -> Path:
        """Download what the cache lacks, and return the repository's folder there."""
        return Path(self._from_hub())

    def _in_cache(self, **options: Any) -> Path | None:
        from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

        try:
            return Path(self._snapshot(self.revision, local_files_only=True, **options))
        except (LocalEntryNotFoundError, HFValidationError):
            return None

    def _from_hub(self, **options: Any) -> Any:
        # A newer commit would start an empty folder, and a waiting job would lose its files.
        known = self._in_cache(ignore_patterns="*")
        revision = known.name if known else self.revision
        try:
            return self._snapshot(revision, allow_patterns=list(self.patterns), **options)
        except Exception as error:  # the client raises its own, its HTTP library's and OSError
            raise UsageError(
                f"'{self.repository}' is no local folder, and could not be fetched from the Hub: "
                f"{error.__cause__ or error}\nRun `fvtrain fetch` with this recipe, on a machine "
                "that has a network and shares the Hub cache"
            ) from None

    def _snapshot(self, revision: str, **options: Any) -> Any:
        from huggingface_hub import snapshot_download

        return snapshot_download(self.repository, repo_type=self.kind, revision=revision, **options)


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
