"""Writes an export: the family's stock pipeline, in a folder that fvtrain can sample from too."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import Location, Run
from fvtrain_plugins.api import (
    CHECKPOINT,
    LORA,
    Denoiser,
    Export,
    Exports,
    Loaded,
    as_type,
    earlier,
    family_of,
    name_of_family,
    on_export,
    sampler_of,
    unsupported,
    write_adapter,
    write_json,
)
from fvtrain_plugins.exporting.card import Card
from fvtrain_plugins.exporting.students import ADAPTER_FILES, checked, students_of
from fvtrain_plugins.sampling.source import model_tables
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, EXPORT_VERSION, start_of


def export(
    run: Run,
    folder: Path,
    as_adapter: bool,
    model_pt: bool | None,
    dtype: torch.dtype | None = None,
) -> None:
    family = family_of(run)
    if not isinstance(family, Exports):
        raise unsupported(run, Exports, "export")
    students, card = students_of(run, as_adapter), Card(run, "diffusers model", dtype)
    whole_models = _WholeModels(students[0], dtype)
    job = Export(folder, {}, as_adapter, model_pt, whole_models, dtype=dtype, say=card.say)
    for student, file in zip(students, ADAPTER_FILES, strict=False):
        if as_adapter and student.adapter:
            _add_with_adapter(job, student, file)
            card.add_file(file, student)
        else:
            job.students[student.role] = as_type(student.merged(), dtype)
    if as_adapter:
        run.note("the base is copied beside the adapter; --no-base leaves it out")
    changes = {name_of_family(run): family.export(run, job)}
    for answers in (earlier.on_export(run), on_export.by_plugin(run, job)):
        for name, options in answers.items():
            changes[name] = changes.get(name, {}) | options
    _write_recipe(run, job, changes)
    card.write(folder)


def _add_with_adapter(job: Export, student: Loaded, file: str) -> None:
    lora = student.run.get(LORA)
    factors, in_full = lora.to_export(student.run, student.role)
    write_adapter(job.folder / file, as_type(factors, job.dtype), lora.peft_config())
    job.files[student.role.name] = file
    job.students[student.role] = as_type((student.blueprint.weights or {}) | in_full, job.dtype)


class _WholeModels:
    """Reads a checkpoint's models only if the family asks for them."""

    NAMES = ("student", "student_ema", "critic")

    def __init__(self, student: Loaded, dtype: torch.dtype | None) -> None:
        self.student, self.run, self.dtype = student, student.run, dtype

    def __call__(self, name: str) -> dict[str, Tensor] | None:
        if name not in self._files:
            return as_type(self.student.merged(), self.dtype) if name == "student" else None
        role = self.student.role
        if name == "critic":
            role = Denoiser(self.run, name, trainable=False).experts[0].role
        start = replace(start_of(self.run, role), top=Location(self._files[name]))
        return as_type(checked(self.run, role, start).merged(), self.dtype)

    @cached_property
    def _files(self) -> dict[str, Path]:
        checkpoint, top = self.run.find(CHECKPOINT), self.student.start.top
        if checkpoint is None:
            return {}
        paths = {name: checkpoint.path / f"{name}.safetensors" for name in self.NAMES}
        if top is None or top.path.resolve() not in {path.resolve() for path in paths.values()}:
            del paths["student"], paths["student_ema"]  # the user has named other weights
        held = {name: path for name, path in paths.items() if checkpoint.holds(path.name)}
        checkpoint.verify(path.name for path in held.values())  # at once, as they may share shards
        return held


def _write_recipe(run: Run, job: Export, changes: dict[str, dict[str, Any]]) -> None:
    tables = {}
    for name, table in deepcopy(model_tables(run)).items():
        table |= changes.get(name, {})
        if table.get("enabled", True):
            tables[name] = table
    tables["stored_weights"] = {"roles": job.files}
    content = {
        "format_version": EXPORT_VERSION,
        "timesteps": sampler_of(run).timesteps,
        "shift": sampler_of(run).options.shift,
        "precision": run.settings.precision.model_dump(exclude_defaults=True),
        "plugins": tables,
    }
    write_json(job.folder / EXPORT_RECIPE, content)
