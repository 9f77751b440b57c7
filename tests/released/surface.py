"""Lists all that a program, plugin, recipe or shell script can depend on."""

import ast
import hashlib
import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import fvtrain
import fvtrain_plugins
from fvtrain.cli import main
from fvtrain.settings import Settings
from fvtrain_plugins.describe import options_of


def arguments_of(function):
    """The arguments' names, with `*` before one that is keyword-only and `=` after an optional."""
    return " ".join(
        "*" * (each.kind == each.KEYWORD_ONLY) + name + "=" * (each.default is not each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def _defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign):
            names = (n for target in node.targets for n in ast.walk(target))
            yield from ((name.id, node) for name in names if isinstance(name, ast.Name))
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield node.target.id, node


def _public_names(owner, body, prefix=""):
    for name, node in _defined_in(body):
        if (name.startswith("_") and name != "__init__") or not hasattr(owner, name):
            continue
        value = getattr(owner, name)
        is_function = isinstance(node, ast.FunctionDef) and inspect.isroutine(value)
        yield prefix + name, arguments_of(value) if is_function and callable(value) else None
        if isinstance(node, ast.ClassDef):
            yield from _public_names(value, node.body, f"{prefix}{name}.")


def modules():
    found = {}
    for package in (fvtrain, fvtrain_plugins):
        for _, name, _ in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not name.endswith("__main__"):
                module = import_module(name)
                body = ast.parse(Path(module.__file__).read_bytes()).body
                found[name] = dict(_public_names(module, body))
    return found | {"fvtrain": dict.fromkeys(fvtrain.__all__)}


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
