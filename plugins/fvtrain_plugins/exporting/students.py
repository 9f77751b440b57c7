"""The weights that an export is made from."""

import json

import torch
from torch import Tensor

from fvtrain import Role, Run, UsageError
from fvtrain_plugins.api import load_start, sampler_of
from fvtrain_plugins.protocols.exports import as_type
from fvtrain_plugins.weights.loading import LoadedModel
from fvtrain_plugins.weights.starts import Start

# By expert, under the names that diffusers looks for.
ADAPTER_FILES = ("pytorch_lora_weights.safetensors", "pytorch_lora_weights_2.safetensors")


def students_of(run: Run, adapters: bool) -> list[LoadedModel]:
    """Each of the student's experts, the high-noise one first."""
    students = [checked(run, expert.role) for expert in sampler_of(run).student.experts]
    if adapters and not any(student.adapter for student in students):
        raise UsageError(
            "--adapter needs a student that was trained with LoRA; --extract-lora makes one from "
            "a student that learned in full"
        )
    return students


def checked(run: Run, role: Role, start: Start | None = None) -> LoadedModel:
    loaded = load_start(run, role, start)
    loaded.check_base()
    return loaded


def added_tensors(student: LoadedModel) -> set[str]:
    """Those that a plugin has added to the family's model."""
    return set(json.loads(student.blueprint.metadata["added"]))


def added_layers(students: list[LoadedModel]) -> str:
    """The names of those tensors' layers, in words."""
    names = {name for student in students for name in added_tensors(student)}
    return ", ".join(sorted({name.rsplit(".", 1)[0].rpartition(".")[2] for name in names}))


def finite(student: LoadedModel, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """Its merged weights, which refuse to be read if they are not finite."""
    return as_type(student.merged(), dtype, source_of(student))


def expert_of(student: LoadedModel) -> str:
    """Which of two it is, "high" or "low". Empty for the only one."""
    return student.role.name.removeprefix(student.role.kind).lstrip("_")


def source_of(student: LoadedModel) -> str:
    return student.blueprint.source or student.role.name
