"""Writes an export: a diffusers pipeline folder that fvtrain can sample from too."""

import json
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

import diffusers
from diffusers.loaders import WanLoraLoaderMixin
from torch import Tensor

from fvtrain import Role, Run, UsageError
from fvtrain_plugins.models.denoiser import Denoiser, blueprint_of
from fvtrain_plugins.models.lora import split_adapter
from fvtrain_plugins.models.stored import stored_path
from fvtrain_plugins.sampling.plugin import sampler_of
from fvtrain_plugins.sampling.source import EXPORT_RECIPE, EXPORT_VERSION, model_tables
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.files import save_self_forcing, save_transformer
from fvtrain_plugins.wan.scheduler import scheduler_config

CODEC_PARTS = {
    "vae": ["diffusers", "AutoencoderKLWan"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
}


def export(run: Run, folder: Path, as_adapter: bool, model_pt: bool | None) -> None:
    sampler, lora = sampler_of(run), run.services.get("lora")
    roles = [expert.role for expert in sampler.student.experts]
    if "wan" not in run.plugins:
        raise UsageError("only Wan models can be exported")
    if as_adapter and not (lora and any(lora.stored(run, role) for role in roles)):
        raise UsageError("--adapter needs a student that was trained with LoRA")
    if model_pt and len(roles) > 1:
        raise UsageError("Self-Forcing's model.pt has no place for a second expert")

    tables, stored = deepcopy(model_tables(run)), {}
    for role, suffix in zip(roles, ("", "_2"), strict=False):
        weights = _weights(run, role, merge=not as_adapter)
        save_transformer(
            folder / f"transformer{suffix}", run.services["family"].config(run, role), weights
        )
        if as_adapter and lora and (adapter := split_adapter(lora.stored(run, role))[0]):
            stored[role.name] = f"pytorch_lora_weights{suffix}.safetensors"
            WanLoraLoaderMixin.save_lora_weights(
                folder,
                adapter,
                weight_name=stored[role.name],
                transformer_lora_adapter_metadata=lora.peft_config(),
            )
    if predictor := run.roles.get("predictor"):
        options = run.services["predictor"].options
        if source := stored_path(run, predictor) or (options.init and options.init.path):
            stored["predictor"] = shutil.copyfile(source, folder / "predictor.safetensors").name
    for name, table in tables.items():
        if exported := getattr(run.plugins[name].instance, "exported_options", None):
            table |= exported(run)
    if not as_adapter:
        tables.pop("lora", None)
    tables["wan"] |= {"model": ".", "roles": {}}
    tables["stored_weights"] = {"roles": stored}
    schedule = {"timesteps": sampler.timesteps, "shift": sampler.options.shift}
    _write_json(
        folder / EXPORT_RECIPE, {"format_version": EXPORT_VERSION, **schedule, "plugins": tables}
    )
    _write_pipeline(run, folder)
    if model_pt or (model_pt is None and sampler.causal and len(roles) == 1):
        save_self_forcing(folder / "model.pt", _self_forcing_models(run, roles[0]))


def _weights(run: Run, role: Role, merge: bool = True) -> dict[str, Tensor]:
    weights, lora = blueprint_of(run, role).weights, run.services.get("lora")
    assert weights is not None
    if lora and lora.has_adapter(role):
        stored = lora.stored(run, role)
        weights = lora.merged(weights, stored) if merge else weights | split_adapter(stored)[1]
    return {name: tensor.contiguous() for name, tensor in weights.items()}


def _self_forcing_models(run: Run, student: Role) -> dict[str, dict[str, Tensor]]:
    """The checkpoint's raw generator, its EMA and its critic, as far as it has them."""
    checkpoint = run.services.get("checkpoint")
    if checkpoint is None:
        return {"generator": _weights(run, student)}
    files = run.services["stored_weights"].options.roles
    entries = {"generator": "student", "generator_ema": "student_ema", "critic": "critic"}
    models = {}
    for key, stem in entries.items():
        if (name := f"{stem}.safetensors") in checkpoint.checksums:
            checkpoint.verify([name])
            role = (
                Denoiser(run, stem, trainable=False).experts[0].role if key == "critic" else student
            )
            files[role.name] = checkpoint.path / name
            models[key] = _weights(run, role)
    return models if "generator" in models else {"generator": _weights(run, student)} | models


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
            shutil.copytree(codec.folder.fetch(f"{part}/*") / part, folder / part)
            index[part] = (codec.folder.read_json("model_index.json") or {}).get(part, default)
    _write_json(folder / "model_index.json", index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
