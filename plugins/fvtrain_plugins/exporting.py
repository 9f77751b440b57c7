"""Writes an export: the family's stock pipeline, in a folder that fvtrain can sample from too."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import Location, Role, Run, UsageError
from fvtrain_plugins.api import (
    CHECKPOINT,
    LORA,
    Denoiser,
    Export,
    Exports,
    Loaded,
    earlier,
    family_of,
    load_start,
    name_of_family,
    on_export,
    sampler_of,
    unsupported,
    write_adapter,
    write_json,
)
from fvtrain_plugins.sampling.source import model_tables
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, EXPORT_VERSION, Start, start_of


def export(run: Run, folder: Path, as_adapter: bool, model_pt: bool | None) -> None:
    family = family_of(run)
    if not isinstance(family, Exports):
        raise unsupported(run, Exports, "export")
    students = [_checked(run, expert.role) for expert in sampler_of(run).student.experts]
    if as_adapter and not any(student.adapter for student in students):
        raise UsageError("--adapter needs a student that was trained with LoRA")

    job = Export(folder, {}, as_adapter, model_pt, _WholeModels(students[0]))
    for student, suffix in zip(students, ("", "_2"), strict=False):
        if as_adapter and student.adapter:
            _add_with_adapter(job, student, f"pytorch_lora_weights{suffix}.safetensors")
        else:
            job.students[student.role] = student.merged()
    changes = {name_of_family(run): family.export(run, job)}
    for answers in (earlier.on_export(run), on_export.by_plugin(run, job)):
        for name, options in answers.items():
            changes[name] = changes.get(name, {}) | options
    _write_recipe(run, job, changes)


def _checked(run: Run, role: Role, start: Start | None = None) -> Loaded:
    loaded = load_start(run, role, start)
    loaded.check_base()
    return loaded


def _add_with_adapter(job: Export, student: Loaded, file: str) -> None:
    lora = student.run.get(LORA)
    factors, in_full = lora.to_export(student.run, student.role)
    write_adapter(job.folder / file, factors, lora.peft_config())
    job.files[student.role.name] = file
    job.students[student.role] = (student.blueprint.weights or {}) | in_full


class _WholeModels:
    """Reads a checkpoint's models only if the family asks for them."""

    NAMES = ("student", "student_ema", "critic")

    def __init__(self, student: Loaded) -> None:
        self.student, self.run = student, student.run

    def __call__(self, name: str) -> dict[str, Tensor] | None:
        if name not in self._files:
            return self.student.merged() if name == "student" else None
        role = self.student.role
        if name == "critic":
            role = Denoiser(self.run, name, trainable=False).experts[0].role
        start = replace(start_of(self.run, role), top=Location(self._files[name]))
        return _checked(self.run, role, start).merged()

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
