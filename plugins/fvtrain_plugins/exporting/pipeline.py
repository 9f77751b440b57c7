"""Writes an export: the family's stock pipeline, in a folder that fvtrain can sample from too."""

import os
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fvtrain import Location, Run
from fvtrain.tensors.tensor_files import write_values
from fvtrain_plugins.exporting.card import Card
from fvtrain_plugins.exporting.paths import portable, strip_paths_in
from fvtrain_plugins.exporting.steps import is_distilled, write_listed_scheduler
from fvtrain_plugins.exporting.students import (
    ADAPTER_FILES,
    describe_source,
    finite_weights,
    load_checked,
    students_of,
    write_factors,
)
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.services import CHECKPOINT, sampler_of
from fvtrain_plugins.protocols.abilities import Exports, HasClients, StandsAlone
from fvtrain_plugins.protocols.exports import Export, as_type, on_export
from fvtrain_plugins.protocols.family import family_of, family_with, name_of_family
from fvtrain_plugins.sampling.source import model_tables
from fvtrain_plugins.weights.files import read_tensors
from fvtrain_plugins.weights.loading import LoadedModel
from fvtrain_plugins.weights.pipelines import write_json
from fvtrain_plugins.weights.starts import EXPORT_RECIPE, EXPORT_VERSION, start_of


def export(
    run: Run, folder: Path, as_adapter: bool, model_pt: bool | None, dtype: torch.dtype | None
) -> None:
    family = family_with(run, Exports, "export")
    students = students_of(run, as_adapter)
    card = Card(run, "diffusers model", students, dtype)
    job = Export(
        folder,
        {},
        as_adapter,
        model_pt,
        _WholeModels(students[0], dtype),
        dtype=dtype,
        say=card.say,
        is_distilled=is_distilled(run),
        scheduler=card.clients.scheduler,
    )
    for student, file in zip(students, ADAPTER_FILES, strict=False):
        if as_adapter and student.adapter:
            base = (student.blueprint.weights or {}) | write_factors(student, folder / file, dtype)
            job.students[student.role] = as_type(base, dtype, describe_source(student))
            job.files[student.role.name] = file
            card.add_file(file, student)
        else:
            job.students[student.role] = finite_weights(student, dtype)
    if as_adapter:
        run.note("the base is copied beside the adapter; --no-base leaves it out")
    changes = {name_of_family(run): family.export(run, job)}
    if isinstance(family, HasClients) and job.is_distilled and job.scheduler is None:
        write_listed_scheduler(run, folder)
        card.has_custom_code = True
    for name, options in on_export.by_plugin(run, job).items():
        changes[name] = changes.get(name, {}) | options
    if sampler_of(run).causal and isinstance(family, StandsAlone):
        card.lacks_pipeline = family.add_causal_pipeline(run, job)
    _write_recipe(run, job, changes, card)
    _check_other_weights(folder)
    strip_paths_in(folder)
    card.write(folder)


def _check_other_weights(folder: Path) -> None:
    """Refuse non-finite values in copied or plugin-written files. The students are checked."""
    with Path(os.devnull).open("wb") as nowhere:
        for path in sorted(folder.rglob("*.safetensors")):
            name = str(path.relative_to(folder))
            if not name.startswith("transformer"):
                for tensor in as_type(read_tensors(path), None, name).values():
                    write_values(nowhere, tensor)  # which reads a few rows at a time


class _WholeModels:
    """Reads a checkpoint's models only if the family asks for them."""

    NAMES = ("student", "student_ema", "critic")

    def __init__(self, student: LoadedModel, dtype: torch.dtype | None) -> None:
        self.student, self.run, self.dtype = student, student.run, dtype

    def __call__(self, name: str) -> dict[str, Tensor] | None:
        if name not in self._files:
            return finite_weights(self.student, self.dtype) if name == "student" else None
        role = self.student.role
        if name == "critic":
            role = Denoiser(self.run, name, trainable=False).experts[0].role
        start = replace(start_of(self.run, role), top=Location(self._files[name]))
        return finite_weights(load_checked(self.run, role, start), self.dtype)

    @cached_property
    def _files(self) -> dict[str, Path]:
        checkpoint, top = self.run.find(CHECKPOINT), self.student.start.top
        if checkpoint is None:
            return {}
        paths = {name: checkpoint.path / f"{name}.safetensors" for name in self.NAMES}
        if top is None or top.path.resolve() not in {path.resolve() for path in paths.values()}:
            del paths["student"], paths["student_ema"]  # the user has named other weights
        elif top.path.stem == "student":
            del paths["student_ema"]  # --raw, or there is none
        present = {name: path for name, path in paths.items() if checkpoint.holds(path.name)}
        checkpoint.verify(path.name for path in present.values())  # together: they may share shards
        return present


def _write_recipe(run: Run, job: Export, changes: dict[str, dict[str, Any]], card: Card) -> None:
    tables = {}
    for name, table in deepcopy(model_tables(run)).items():
        table |= changes.get(name, {})
        if table.get("enabled", True):
            tables[name] = table
    tables["stored_weights"] = {"roles": job.files}
    tables, card.left_out = portable(tables, job.folder)
    precision = run.settings.precision.model_dump(exclude_defaults=True)
    if precision.get("frozen") == "float8" and not job.keeps_adapters:
        del precision["frozen"]  # it would round away most of a merged adapter
    content = {
        "format_version": EXPORT_VERSION,
        "timesteps": sampler_of(run).timesteps,
        "shift": sampler_of(run).options.shift,
        "fps": getattr(family_of(run).codec, "fps", None),
        "precision": precision,
        "plugins": tables,
    }
    if commits := run.recipe.commits:
        content["commits"] = commits
    write_json(job.folder / EXPORT_RECIPE, content)
