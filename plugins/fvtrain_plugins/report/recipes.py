"""A run's stored recipe by dotted key, and which of its keys can change the result."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fvtrain.config.recipe import walk
from fvtrain.config.settings import FREE_KEYS

SEED = "run.seed"
SCORER = "scores"  # an observer, but its keys decide how a run is scored


def leaves(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe of a `train_config.json`, with originals in place of the run's copies."""
    originals = {f"/{place}": path for path, place in config.get("held", {}).items()}

    def original(value: Any) -> Any:
        if isinstance(value, list):
            return [original(item) for item in value]
        copies = (place for place in originals if isinstance(value, str) and value.endswith(place))
        return originals.get(next(copies, ""), value)

    recipe = {}
    for key, value in walk(config["recipe"]):
        if not isinstance(value, dict):
            recipe[".".join(key)] = original(value)
        elif not value:
            recipe[".".join(key)] = "selected"
    for name, table in config["recipe"].get("plugins", {}).items():
        if "plugin_sha256" in table:  # which tells files apart, wherever they lie
            recipe[f"plugins.{name}.plugin_file"] = Path(table["plugin_file"]).name
    return recipe


def observers(config: Mapping[str, Any], folder: Path) -> set[str]:
    """Return the plugins that change no weight. Older runs name them only in a checkpoint."""
    if "plugin_kinds" not in config:
        with suppress(OSError, ValueError):
            config = json.loads((folder / "latest/state.json").read_bytes())
    return {name for name, kind in config.get("plugin_kinds", {}).items() if kind == "observer"}


def deciding_keys(keys: Iterable[str], observer_names: set[str]) -> list[str]:
    """Leave out the seed, and the keys that cannot change a result."""
    free = [SEED, *FREE_KEYS, f"plugins.{SCORER}.cache"]
    for name in observer_names - {SCORER}:
        free += [f"plugins.{name}", f"plugins.{name}.*"]
    return [key for key in keys if not any(fnmatchcase(key, glob) for glob in free)]
