"""Turn FastVideo's YAML or launch script, or a Self-Forcing config, into a recipe.

The script is read, never run. Paths are copied as they are, and a recipe's start from its own
folder, so save it where the script was run from.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.commands.arguments import write_new_file
from fvtrain_plugins.data.prompt_files import read_text
from fvtrain_plugins.importing import fastvideo, modular, recognition, self_forcing
from fvtrain_plugins.importing.draft import Draft

MAX_BYTES = 1_000_000
OTHER_FILES = {".py": "a Python program", ".toml": "TOML, as a recipe is", ".json": "JSON"}


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain import", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help=".yaml or .yml, or a shell script")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_args(arguments)
    path = options.file.expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is no script or config: it has over {MAX_BYTES:,} bytes")
        source = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    draft = _translated(source, path)

    from fvtrain_plugins.importing.trial import refusal_of

    if refusal := refusal_of(draft.tables):
        draft.needs.append(refusal)
    write_new_file(options.output, draft.text())
    print("\n".join(draft.remarks()), file=sys.stderr)


def _translated(source: str, path: Path) -> Draft:
    name, suffix = str(path), path.suffix.lower()
    if suffix in OTHER_FILES:
        raise UsageError(f"{name} is {OTHER_FILES[suffix]}; import reads shell scripts and YAML")
    if suffix not in (".yaml", ".yml"):
        return fastvideo.translate(source, name)
    config = recognition.read_yaml(source, name)
    if recognition.is_modular(config):
        return modular.translate(config, name)
    return self_forcing.translate(source, name)
