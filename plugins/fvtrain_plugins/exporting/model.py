"""Exports a run, a checkpoint, an export or a recipe, in any of the forms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import torch
from safetensors import SafetensorError

from fvtrain import RunError, UsageError
from fvtrain.errors import suggest
from fvtrain.system.outputs import writing_folder
from fvtrain_plugins.exporting import pipeline
from fvtrain_plugins.exporting.single_files import SingleFiles
from fvtrain_plugins.sampling.source import open_for_command
from fvtrain_plugins.weights.mapping import one_tensor_at_a_time

Form = Literal["pipeline", "pipeline_and_adapter", "adapter", "comfy", "comfy_adapter"]


def export_model(
    source: str,
    output: Path,
    form: Form = "pipeline",
    *,
    extract_rank: int | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "float8"] | None = None,
    model_pt: bool | None = None,
    allow_lossy: bool = False,
    raw: bool = False,
    overrides: Sequence[str] = (),
) -> None:
    """Fill the new or empty folder `output`. The options are those of `fvtrain export`."""
    if form not in get_args(Form):
        raise UsageError(f"'{form}' is no form of export. {suggest(form, get_args(Form))}")
    if extract_rank is not None and (form != "comfy_adapter" or extract_rank < 1):
        raise UsageError("extract_rank must be positive, and goes with the form 'comfy_adapter'")
    if model_pt and not form.startswith("pipeline"):
        raise UsageError(f"model_pt goes with a pipeline, and not with the form '{form}'")
    if is_fp8 := dtype == "float8":
        if form != "comfy":
            raise UsageError(f"float8 goes with the form 'comfy', and not with '{form}'")
        dtype = "bfloat16"
    output = output.expanduser().resolve()
    with writing_folder(output) as draft:
        run = open_for_command("export", source, raw, overrides)
        stem = output.name.removesuffix(".safetensors")
        tensor_type = getattr(torch, dtype) if dtype else None
        files = SingleFiles(run, draft, stem, tensor_type, allow_lossy, is_fp8)
        try:
            with one_tensor_at_a_time():
                if extract_rank:
                    files.write_extracted_adapter(extract_rank)
                elif form == "comfy_adapter":
                    files.write_comfy_adapter()
                elif form == "comfy":
                    files.write_comfy_model()
                elif form == "adapter":
                    files.write_diffusers_adapter()
                else:
                    as_adapter = form == "pipeline_and_adapter"
                    pipeline.export(run, draft, as_adapter, model_pt, tensor_type)
        except (OSError, SafetensorError) as error:
            raise RunError(f"could not write {output}: {error}") from error
