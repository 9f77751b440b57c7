"""Removes local paths from an export, which is made to be published."""

import re
import shutil
from pathlib import Path
from typing import Any

from fvtrain import write_tensors, writing
from fvtrain_plugins.weights.files import read_metadata, read_tensors
from fvtrain_plugins.weights.pipelines import read_json, write_json

_IN_HUB_CACHE = re.compile(r"/.*/models--([^/]+?)--([^/]+)/snapshots/[^/]+")
# The folders of an absolute path. They may hold spaces, and " with " joins a model's files.
_FOLDERS = re.compile(r"""(?<![^\s"'=(\[])~?/(?=\S)(?:(?:(?! with (?:/|\w+:))[^"\n])*/)?""")
# diffusers and transformers note where they read a model from, and never read that back.
_ORIGIN = re.compile(r".*(name_or_path|_file|cache_dir)")


def without_folders(text: str) -> str:
    return _FOLDERS.sub("", text)


def public_name(location: str) -> str:
    """Return a model's Hub id, if it has one, or else its name without folders."""
    if cached := _IN_HUB_CACHE.fullmatch(location):
        return f"{cached[1]}/{cached[2]}"
    return without_folders(location)


def portable(tables: dict[str, Any], folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Copy the files that plugins' tables name into `folder`, and make the paths relative.

    Code and whole folders are not published unasked. Their bare names are returned too, by key.
    """
    left_out: dict[str, str] = {}

    def relocated(value: Any, key: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {name: relocated(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [relocated(item, (*key, str(index))) for index, item in enumerate(value)]
        is_path = isinstance(value, str) and value.startswith(("/", "~/"))
        if not is_path or key[-1].endswith("prompt"):
            return value
        path = Path(value).expanduser()
        if path.is_relative_to(folder):
            return str(path.relative_to(folder))
        if not path.is_file():
            left_out[".".join(key)] = path.name
            return path.name
        copy = folder.joinpath(*key, path.name)
        copy.parent.mkdir(parents=True)
        shutil.copyfile(path, copy)
        return str(copy.relative_to(folder))

    return relocated(tables, ("plugins",)), left_out


def strip_paths_in(folder: Path) -> None:
    """Remove local paths from all configs and weight headers in `folder`."""
    for path in [
        *folder.glob("*/*config.json"),
        *folder.glob("config.json"),
        *folder.glob("model_index.json"),
    ]:
        config = read_json(path)
        if (public := _without_origins(config)) != config:
            write_json(path, public)
    for path in list(folder.rglob("*.safetensors")):
        header = read_metadata(path)
        if (public := {key: without_folders(text) for key, text in header.items()}) != header:
            with writing(path) as draft:
                write_tensors(draft, read_tensors(path), public)


def _without_origins(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        key: _without_origins(value)
        for key, value in config.items()
        if not (isinstance(value, str) and "/" in value and _ORIGIN.fullmatch(key))
    }
