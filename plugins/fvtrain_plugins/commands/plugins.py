"""List the installed plugins, or show one's hooks and options."""

from argparse import ArgumentParser
from importlib.metadata import EntryPoint, entry_points

from fvtrain import UsageError
from fvtrain.errors import suggest
from fvtrain_plugins.describe import hooks_of, options_of, summary_of


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain plugins", description=__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    name = parser.parse_args(arguments).name
    installed = entry_points(group="fvtrain.plugins")
    if name and name not in installed.names:
        raise UsageError(f"no plugin '{name}' is installed. {suggest(name, installed.names)}")
    for entry in sorted(installed, key=lambda entry: entry.name):
        if name in (None, entry.name):
            print("\n".join(_describe(entry, in_full=bool(name))))


def _describe(entry: EntryPoint, in_full: bool) -> list[str]:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
    heading = f"{entry.name} ({package})"
    try:
        plugin = entry.load()
    except Exception as error:  # one broken package must not hide the others
        return [f"{heading}: cannot be imported: {type(error).__name__}: {error}"]
    options = list(options_of(getattr(plugin, "Options", None)))
    lines = [f"{heading}: {summary_of(plugin)}"]
    sections = {"hooks": hooks_of(plugin)}
    if in_full:
        sections |= {key: list(getattr(plugin, key, ())) for key in ("provides", "needs")}
    else:
        sections["options"] = [f"{option.key}={option.default}" for option in options]
    lines += [f"  {key}: {', '.join(values)}" for key, values in sections.items() if values]
    if in_full:
        for option in options:
            lines += [f"  {option.key} = {option.default}", f"      {option.text}"]
    return lines
