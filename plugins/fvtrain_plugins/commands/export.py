"""Write a trained model as a diffusers folder and, if it is causal, Self-Forcing's model.pt."""

import os
import shutil
from argparse import BooleanOptionalAction
from pathlib import Path

from fvtrain import RunError, UsageError
from fvtrain_plugins.commands.arguments import make_folder, source_parser


def main(arguments: list[str]) -> None:
    parser = source_parser("export", __doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--adapter", action="store_true", help="keep LoRA as an adapter beside its base, unmerged")
    add(
        "--model-pt",
        action=BooleanOptionalAction,
        help="default: for a causal model with one expert",
    )
    options = parser.parse_args(arguments)
    output = options.output.expanduser().resolve()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UsageError(f"{output} is not empty; choose another --output")

    from safetensors import SafetensorError

    from fvtrain_plugins.exporting import export
    from fvtrain_plugins.sampling.source import open_source

    run = open_source(options.source, raw=options.raw, overrides=options.set)
    draft = make_folder(output.with_name(f".{output.name}.{os.getpid()}.part"))
    try:
        export(run, draft, options.adapter, options.model_pt)
        draft.replace(output)
    except (OSError, SafetensorError) as error:
        raise RunError(f"could not write {output}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(f"exported to {output}")
