"""Lists the names and files that a recipe, a shell script or a stored run can depend on."""

import hashlib
import io
import re
from contextlib import redirect_stdout, suppress
from importlib.metadata import distribution
from pathlib import Path

import fvtrain
import fvtrain_plugins
from fvtrain.cli import main
from fvtrain.settings import Settings
from fvtrain_plugins.describe import options_of


def flags_of(command):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*command.split(), "--help"])
    return re.findall(r"(?<![\w-])--[a-z][\w-]*", printed.getvalue().partition("options:")[2])


def names():
    """Entry points, recipes, keys and flags, as one sorted list."""
    entries = distribution("fvtrain").entry_points
    found = {f"{entry.group} {entry.name}" for entry in entries}
    found |= {f"recipe {name}" for name in fvtrain.shipped_recipes()}
    for table in ("run", "checkpoint", "parallel", "precision"):
        options = options_of(Settings.model_fields[table].annotation)
        found |= {f"key {table}.{option.key}" for option in options}
    found |= {f"key {o.key}" for o in options_of(Settings) if o.key.startswith("roles.")}
    for entry in entries.select(group="fvtrain.plugins"):
        options = options_of(getattr(entry.load(), "Options", None))
        found |= {f"key plugins.{entry.name}.{option.key}" for option in options}
    for command in ("", *entries.select(group="fvtrain.commands").names):
        found |= {f"flag {command or 'RECIPE'} {flag}" for flag in flags_of(command)}
    return sorted(found)


def shipped_files():
    nano = Path(fvtrain_plugins.__file__).parent / "nano"
    paths = [nano / "captions.txt", *sorted((nano / "weights").rglob("*.*"))]
    return {
        path.relative_to(nano).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
    }
