"""Writes a stock WanPipeline or WanImageToVideoPipeline, and Self-Forcing's `model.pt`."""

from typing import Any

import diffusers
from torch import Tensor

from fvtrain import Role, Run, UsageError
from fvtrain_plugins.api import (
    EXPERTS,
    Export,
    copy_contents,
    family_of,
    images_of,
    sampler_of,
    write_json,
)
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.files import save_self_forcing, save_transformer
from fvtrain_plugins.wan.images import CLIP_PARTS, Concatenation
from fvtrain_plugins.wan.scheduler import scheduler_config
from fvtrain_plugins.weights.starts import EXPORT_RECIPE

CODEC_PARTS = {
    "vae": ["diffusers", "AutoencoderKLWan"],
    "text_encoder": ["transformers", "UMT5EncoderModel"],
    "tokenizer": ["transformers", "T5TokenizerFast"],
}
ABSENT = [None, None]  # how a pipeline's index names a part that it lacks


def write_pipeline(run: Run, export: Export, configs: dict[Role, dict[str, Any]]) -> None:
    has_two_experts = len(export.students) == 2
    if export.model_pt and has_two_experts:
        raise UsageError("Self-Forcing's model.pt has no place for a second expert")
    transformer = ["diffusers", "WanTransformer3DModel"]
    for role, name in zip(export.students, ("transformer", "transformer_2"), strict=False):
        save_transformer(export.folder / name, configs[role], export.students[role])
    index = {
        "_class_name": "WanPipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", _write_scheduler(run, export)],
        "transformer": transformer,
        "transformer_2": transformer if has_two_experts else ABSENT,
        "boundary_ratio": run.get(EXPERTS).ratio if has_two_experts else None,
    }
    index |= _copy_codec(run, export) | _for_images(run, export)
    write_json(export.folder / "model_index.json", index)

    is_causal = sampler_of(run).causal is not None
    if is_causal:
        stock = index["_class_name"]
        run.note(f"this model is causal, and {stock} is not: use fvtrain sample, or model.pt")
    if export.model_pt or (export.model_pt is None and is_causal and not has_two_experts):
        save_self_forcing(export.folder / "model.pt", _self_forcing_models(export))


def _write_scheduler(run: Run, export: Export) -> str:
    """Returns its class's name."""
    sampling = sampler_of(run)
    renoises = sampling.sampler.solver == "renoise"
    config, is_exact = scheduler_config(sampling.timesteps, sampling.options.shift, renoises)
    if sampling.sampler.schedule or not sampling.sampler.context_pass:
        run.note(f"diffusers knows no `schedule` or `context_pass`; {EXPORT_RECIPE} has them")
    if not is_exact:
        run.note(f"diffusers' scheduler cannot take these timesteps; {EXPORT_RECIPE} lists them")
    write_json(export.folder / "scheduler" / "scheduler_config.json", config)
    return str(config["_class_name"])


def _copy_codec(run: Run, export: Export) -> dict[str, Any]:
    """Returns its parts' entries in the index."""
    codec = family_of(run).codec
    if not isinstance(codec, WanCodec):
        return dict.fromkeys(CODEC_PARTS, ABSENT)
    source_index = codec.folder.read_json("model_index.json") or {}
    for part in CODEC_PARTS:
        copy_contents(codec.part(part), export.folder / part)
    return {part: source_index.get(part, default) for part, default in CODEC_PARTS.items()}


def _for_images(run: Run, export: Export) -> dict[str, Any]:
    """Copies any image encoder, and returns what an image-to-video model changes in the index."""
    images = images_of(run)
    if images is None:
        return {}
    entries: dict[str, Any] = {"expand_timesteps": images.replaces}
    if images.count:  # else it stays a WanPipeline, whose folder the other class loads too
        entries |= {"_class_name": "WanImageToVideoPipeline"} | dict.fromkeys(CLIP_PARTS, ABSENT)
    if isinstance(images, Concatenation) and images.clip:
        source_index = images.clip.folder.read_json("model_index.json") or {}
        for part, default in CLIP_PARTS.items():
            copy_contents(images.clip.folder.part(part), export.folder / part)
            entries[part] = source_index.get(part, default)
    return entries


def _self_forcing_models(export: Export) -> dict[str, dict[str, Tensor]]:
    """The raw generator, its EMA and its critic, as far as there are any."""
    names = {"generator": "student", "generator_ema": "student_ema", "critic": "critic"}
    models = {key: export.whole_model(name) for key, name in names.items()}
    return {key: model for key, model in models.items() if model is not None}
