"""Turn FastVideo's YAML or launch script, or a Self-Forcing config, into a recipe.

The script is read, never run. Paths are copied as they are, and a recipe's start from its own
folder, so save it where the script was run from.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

from fvtrain_plugins.commands.arguments import write_new_file
from fvtrain_plugins.importing.convert import convert_file


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("fvtrain import", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help=".yaml or .yml, or a shell script")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")
    options = parser.parse_args(arguments)
    draft = convert_file(options.file.expanduser())
    write_new_file(options.output, draft.text())
    print("\n".join(draft.remarks()), file=sys.stderr)
