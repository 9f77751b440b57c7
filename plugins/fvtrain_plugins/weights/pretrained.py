"""Loads a model of diffusers or transformers from a folder: whole, with no code from the Hub."""

from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from safetensors import SafetensorError

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain.tensors.mapped_files import prefetch
from fvtrain_plugins.weights.pipelines import read_json

Model_co = TypeVar("Model_co", covariant=True)
# transformers would swap in kernels from the Hub: on a GPU by default, and anywhere if the model's
# config names one for its attention.
NO_HUB_CODE = {"use_kernels": False, "trust_remote_code": False, "attn_implementation": None}


class Pretrained(Protocol[Model_co]):
    def from_pretrained(
        self, folder: Path, /, **options: object
    ) -> tuple[Model_co, dict[str, Any]]: ...


def load_pretrained(model_class: Pretrained[Model_co], folder: Path, **options: object) -> Model_co:
    """Refuse a missing tensor, which diffusers and transformers would initialise at random."""
    if (read_json(folder / "config.json") or {}).get("quantization_config"):
        # Several of those libraries' quantisers fetch their kernels from the Hub.
        raise UsageError(f"{folder} has a quantization_config; use its plain weights")
    bases = getattr(model_class, "__mro__", ())
    if any(base.__module__.startswith("transformers.") for base in bases):
        options = NO_HUB_CODE | options
    try:
        for path in folder.glob("*.safetensors"):
            if "." not in path.stem:  # a variant, such as model.fp16, is not read
                prefetch(path, 0, path.stat().st_size)
        model, report = model_class.from_pretrained(
            folder, output_loading_info=True, **{"local_files_only": True} | options
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"{folder} cannot be loaded: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{folder} lacks the weights {listed(missing)}")
    return model
