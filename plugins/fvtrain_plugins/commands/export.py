"""Write a trained model for diffusers or ComfyUI, whole or as a LoRA, with its model card."""

from argparse import BooleanOptionalAction, Namespace
from pathlib import Path

from fvtrain import UsageError
from fvtrain.cli.arguments import at_most
from fvtrain_plugins.commands.arguments import source_parser

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}


def main(arguments: list[str]) -> None:
    options = _parse(arguments)

    from fvtrain_plugins.exporting.model import export_model

    output = options.output.expanduser().resolve()
    export_model(
        options.source,
        output,
        options.form,
        extract_rank=options.extract_lora,
        dtype=options.dtype,
        model_pt=options.model_pt,
        allow_lossy=options.allow_lossy,
        raw=options.raw,
        overrides=options.set,
    )
    print(f"exported to {output}")


def _parse(arguments: list[str]) -> Namespace:
    parser = source_parser("export", __doc__)
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    text = "a whole pipeline (the default), or one file for each expert"
    add("--format", choices=("diffusers", "comfy"), help=text)
    lora = parser.add_mutually_exclusive_group().add_argument
    lora("--adapter", action="store_true", help="keep a student's LoRA as an adapter, unmerged")
    text = "make a LoRA of that rank from a fully trained student, in the comfy format"
    lora("--extract-lora", type=at_most(2**16), metavar="RANK", help=text)
    text = "write the adapter alone, with no pipeline beside it, as the comfy format always does"
    add("--no-base", action="store_true", help=text)
    text = "fp32, bf16, fp16, or fp8 in the comfy format (default: as the weights are stored)"
    add("--dtype", type=_dtype, choices=DTYPES.values(), metavar="TYPE", help=text)
    text = "Self-Forcing's file in a pipeline (default: for a causal model with one expert)"
    add("--model-pt", action=BooleanOptionalAction, help=text)
    text = "write a ComfyUI file or a lone adapter even if it will make other videos there"
    add("--allow-lossy", action="store_true", help=text)
    options = parser.parse_args(arguments)
    if options.extract_lora and options.format == "diffusers":
        raise UsageError(
            "diffusers' LoRA cannot hold the changes of norms and biases, so --extract-lora needs "
            "--format comfy"
        )
    is_fp8 = options.dtype == "float8"
    if is_fp8 and (options.adapter or options.extract_lora or options.format == "diffusers"):
        raise UsageError("--dtype fp8 is for a whole model in the comfy format")
    options.format = options.format or ("comfy" if options.extract_lora or is_fp8 else "diffusers")
    if options.no_base and not (options.adapter or options.extract_lora):
        raise UsageError("--no-base goes with --adapter")
    if options.model_pt and (options.format == "comfy" or options.no_base):
        raise UsageError("--model-pt goes with a whole diffusers pipeline")
    if options.format == "comfy":
        options.form = "comfy_adapter" if options.adapter or options.extract_lora else "comfy"
    elif options.adapter:
        options.form = "adapter" if options.no_base else "pipeline_and_adapter"
    else:
        options.form = "pipeline"
    return options


def _dtype(text: str) -> str:
    return DTYPES.get(text, text)
