"""Turn a FastVideo launch script or a Self-Forcing YAML config into a recipe.

The script is read, never run. Paths are copied as they are, and a recipe's start from its own
folder, so save it where the script was run from.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.commands.arguments import write_new_file
from fvtrain_plugins.data.prompt_files import read_text
from fvtrain_plugins.importing import fastvideo, self_forcing

MAX_BYTES = 1_000_000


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
    trainer = self_forcing if path.suffix.lower() in (".yaml", ".yml") else fastvideo
    draft = trainer.translate(source, str(path))
    write_new_file(options.output, draft.text())
    print("\n".join(draft.remarks()), file=sys.stderr)
