"""Writes an export: a diffusers pipeline folder that fvtrain can sample from too."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

import diffusers
from torch import Tensor

from fvtrain import Location, Role, Run, UsageError
from fvtrain_plugins.models.denoiser import Denoiser
from fvtrain_plugins.models.lora import split_adapter
from fvtrain_plugins.sampling.plugin import sampler_of
from fvtrain_plugins.sampling.source import EXPORT_RECIPE, EXPORT_VERSION, model_tables
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.files import save_adapter, save_self_forcing, save_transformer
from fvtrain_plugins.wan.scheduler import scheduler_config
from fvtrain_plugins.weights.loading import Loaded, load_start

CODEC_PARTS = {
    "vae": ["diffusers", "AutoencoderKLWan"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
}


def export(run: Run, folder: Path, as_adapter: bool, model_pt: bool | None) -> None:
    sampler = sampler_of(run)
    roles = [expert.role for expert in sampler.student.experts]
    if "wan" not in run.plugins:
        raise UsageError("only Wan models can be exported")
    if model_pt and len(roles) > 1:
        raise UsageError("Self-Forcing's model.pt has no place for a second expert")
    students = [_checked(run, role) for role in roles]
    if as_adapter and not any(student.adapter for student in students):
        raise UsageError("--adapter needs a student that was trained with LoRA")

    stored = {}
    for student, suffix in zip(students, ("", "_2"), strict=False):
        if file := _write_student(student, folder, suffix, as_adapter):
            stored[student.role.name] = file
    predictor = run.services.get("predictor")
    if predictor and predictor.export(run, students[0], folder / "predictor.safetensors"):
        stored["predictor"] = "predictor.safetensors"
    _write_recipe(run, folder, stored, as_adapter)
    _write_pipeline(run, folder)
    if model_pt or (model_pt is None and sampler.causal and len(roles) == 1):
        save_self_forcing(folder / "model.pt", _self_forcing_models(run, students[0]))


def _checked(run: Run, role: Role) -> Loaded:
    loaded = load_start(run, role)
    loaded.check_base()
    return loaded


def _write_student(student: Loaded, folder: Path, suffix: str, as_adapter: bool) -> str | None:
    """Returns the name of its adapter's file, if it has one."""
    run, file = student.run, None
    weights = student.merged()
    if as_adapter and student.adapter:
        lora, file = run.services["lora"], f"pytorch_lora_weights{suffix}.safetensors"
        factors, in_full = split_adapter(lora.stored(run, student.role))
        save_adapter(folder / file, factors, lora.peft_config())
        weights = (student.blueprint.weights or {}) | in_full
    config = run.services["family"].config(run, student.role)
    save_transformer(folder / f"transformer{suffix}", config, weights)
    return file


def _write_recipe(run: Run, folder: Path, stored: dict[str, str], as_adapter: bool) -> None:
    sampler, tables = sampler_of(run), deepcopy(model_tables(run))
    for name, table in tables.items():
        if exported := getattr(run.plugins[name].instance, "exported_options", None):
            table |= exported(run)
    if not as_adapter:
        tables.pop("lora", None)
    tables["wan"] |= {"model": ".", "roles": {}}
    tables["stored_weights"] = {"roles": stored}
    content = {
        "format_version": EXPORT_VERSION,
        "timesteps": sampler.timesteps,
        "shift": sampler.options.shift,
        "precision": run.settings.precision.model_dump(exclude_defaults=True),
        "plugins": tables,
    }
    _write_json(folder / EXPORT_RECIPE, content)


def _self_forcing_models(run: Run, student: Loaded) -> dict[str, dict[str, Tensor]]:
    """The checkpoint's raw generator, its EMA and its critic, as far as it has them."""
    models, checkpoint = {"generator": student.merged()}, run.services.get("checkpoint")
    entries = {"generator": "student", "generator_ema": "student_ema", "critic": "critic"}
    if checkpoint is None:
        return models
    names = {key: f"{stem}.safetensors" for key, stem in entries.items()}
    held = {key: name for key, name in names.items() if checkpoint.holds(name)}
    checkpoint.verify(held.values())  # at once, as files that are in shards share all of them
    files = run.services["stored_weights"].options.roles
    for key, name in held.items():
        role = student.role
        if key == "critic":
            role = Denoiser(run, "critic", trainable=False).experts[0].role
        files[role.name] = Location(checkpoint.path / name)
        models[key] = _checked(run, role).merged()
    return models


def _write_pipeline(run: Run, folder: Path) -> None:
    sampler, codec = sampler_of(run), run.services["family"].codec
    options, experts = sampler.options, len(sampler.student.experts)
    scheduler, exact = scheduler_config(
        sampler.timesteps, options.shift, options.solver == "renoise"
    )
    if not exact:
        run.note(f"diffusers' scheduler cannot take these timesteps; {EXPORT_RECIPE} lists them")
    if sampler.causal:
        run.note("this model is causal, and WanPipeline is not: use fvtrain sample, or model.pt")
    _write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    transformer = ["diffusers", "WanTransformer3DModel"]
    index: dict[str, Any] = {
        "_class_name": "WanPipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", scheduler["_class_name"]],
        "transformer": transformer,
        "transformer_2": transformer if experts == 2 else [None, None],
        "boundary_ratio": run.services["experts"].options.boundary if experts == 2 else None,
    }
    for part, default in CODEC_PARTS.items():
        index[part] = [None, None]
        if isinstance(codec, WanCodec):
            _copy_contents(codec.part(part), folder / part)
            index[part] = (codec.folder.read_json("model_index.json") or {}).get(part, default)
    _write_json(folder / "model_index.json", index)


def _copy_contents(source: Path, target: Path) -> None:
    """Not `copytree`, which copies permissions too, and a cache's are often 0600."""
    target.mkdir()
    for path in source.iterdir():
        copy = _copy_contents if path.is_dir() else shutil.copyfile
        copy(path, target / path.name)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
