"""How a recipe names a file or a model."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic_core import core_schema

from fvtrain.config.hub import SCHEME, Download, hub_file
from fvtrain.errors import UsageError


class Location(str):
    """A path, a `package:path` within an installed package, a Hub id, or an `hf://` file."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    @property
    def download(self) -> Download | None:
        """What `fvtrain fetch` must get, if this is a file on the Hub."""
        return hub_file(self)[0] if self.startswith(SCHEME) else None

    @property
    def path(self) -> Path:
        if self.startswith(SCHEME):
            download, name = hub_file(self)
            if folder := download.cached():
                return folder / name
            raise UsageError(
                f"{self} is not downloaded; run `fvtrain fetch` with this recipe or run folder"
            )
        package, colon, inside = self.partition(":")
        if colon and package.isidentifier():
            spec = find_spec(package)
            if spec and spec.submodule_search_locations:
                return Path(spec.submodule_search_locations[0], inside)
        return Path(self).expanduser()

    def exists(self) -> bool:
        """Whether the file or folder is on this machine now."""
        if download := self.download:
            return download.cached() is not None
        return self.path.exists()

    def anchored(self, folder: Path) -> "Location":
        """The absolute path. A package path, an `hf://` file and a Hub id stay as they are."""
        if re.match(r"\w{2,}:", self):
            return self
        full = (folder / self.path).resolve()
        is_name = re.fullmatch(r"\w[\w-]*/[\w.-]+", self) and not full.parent.exists()
        return self if is_name else Location(full)
