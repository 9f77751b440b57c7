"""What FastVideo assumes from a model's name, for each setting that a job leaves out."""

from pathlib import Path
from typing import NamedTuple

from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.wan.published import NEGATIVE_PROMPT as CHINESE

ENGLISH = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, "
    "images, static, overall gray, worst quality, low quality, JPEG compression residue, ugly, "
    "incomplete, extra fingers, poorly drawn hands, poorly drawn faces, deformed, disfigured, "
    "misshapen limbs, fused fingers, still picture, messy background, three legs, many people in "
    "the background, walking backwards"
)
THREE_STEPS, FOUR_STEPS = (1000, 757, 522), (1000, 750, 500, 250)
EIGHT_STEPS = (1000, 850, 700, 550, 350, 275, 200, 125)


class Preset(NamedTuple):
    architecture: str  # the published Wan model of the same shape
    shift: float
    guidance: float
    negative_prompt: str
    steps: tuple[int, ...] | None = None  # of a distilled student
    low_noise_guidance: float | None = None


_SMALL = Preset("2.1-T2V-1.3B", 3.0, 3.0, ENGLISH)
_LARGE = Preset("2.1-T2V-14B", 5.0, 5.0, ENGLISH)
_IMAGES = Preset("2.1-I2V-14B-480P", 3.0, 5.0, ENGLISH)
_FAST = Preset("2.1-T2V-1.3B", 8.0, 3.0, ENGLISH, THREE_STEPS)
_CAUSAL = Preset("2.1-T2V-1.3B", 5.0, 6.0, CHINESE, FOUR_STEPS)
_FIVE_B = Preset("2.2-TI2V-5B", 5.0, 5.0, CHINESE)
_EXPERTS = Preset("2.2-T2V-A14B", 12.0, 4.0, CHINESE, FOUR_STEPS, 3.0)
_CAUSAL_EXPERTS = _EXPERTS._replace(steps=EIGHT_STEPS)
# By the last part of a model's path, in any case.
BY_NAME = {
    f"{name}-Diffusers".lower(): preset
    for name, preset in {
        "Wan2.1-T2V-1.3B": _SMALL,
        "Wan2.1-T2V-14B": _LARGE,
        "Wan2.1-VSA-T2V-14B-720P": _LARGE,
        "Wan2.1-I2V-14B-480P": _IMAGES,
        "Wan2.1-I2V-14B-720P": _IMAGES._replace(shift=5.0),
        "Wan2.1-Fun-1.3B-InP": _IMAGES._replace(guidance=6.0, negative_prompt=CHINESE),
        "FastWan2.1-T2V-1.3B": _FAST,
        "FastWan2.1-T2V-14B-480P": _FAST._replace(architecture=_LARGE.architecture),
        "SFWan2.1-T2V-1.3B": _CAUSAL,
        "Wan2.2-TI2V-5B": _FIVE_B,
        "FastWan2.2-TI2V-5B": _FIVE_B._replace(steps=THREE_STEPS),
        "FastWan2.2-TI2V-5B-FullAttn": _FIVE_B._replace(steps=THREE_STEPS),
        "Wan2.2-T2V-A14B": _EXPERTS,
        "Wan2.2-I2V-A14B": Preset("2.2-I2V-A14B", 5.0, 3.5, CHINESE, None, 3.5),
        "SFWan2.2-T2V-A14B": _CAUSAL_EXPERTS,
        "SFWan2.2-I2V-A14B-Preview": _CAUSAL_EXPERTS,
    }.items()
}
# For any other name, by the class in its model_index.json, whatever the model's size.
BY_CLASS = {
    "WanPipeline": _SMALL,
    "WanImageToVideoPipeline": _IMAGES,
    "WanDMDPipeline": _FAST,
    "WanCausalDMDPipeline": _CAUSAL,
}


def preset_of(draft: Draft, model: str) -> Preset:
    if preset := preset_by_name(model):
        return preset
    index = _model_index(model)
    name = str(index.get("_class_name"))
    if name in BY_CLASS:
        draft.note(f"FastVideo does not know {model} by name, and gives it a {name}'s defaults")
        return BY_CLASS[name]
    name = "WanImageToVideoPipeline" if "-i2v" in model.lower() else "WanPipeline"
    draft.note(
        f"FastVideo's default shift, guidance and negative prompt for {model} depend on its "
        f"model_index.json, which import cannot read here; a {name}'s are assumed"
    )
    return BY_CLASS[name]


def architecture_of(model: str) -> str:
    """Return the published model with `model`'s architecture, as far as its name tells."""
    hinted = (
        preset
        for preset in BY_NAME.values()
        if preset.architecture.partition("-")[2].lower() in model.lower()
    )
    preset = preset_by_name(model) or next(hinted, _EXPERTS if "a14b" in model.lower() else _SMALL)
    return f"Wan-AI/Wan{preset.architecture}-Diffusers"


def is_causal(model: str) -> bool:
    name = model.rpartition("/")[2].lower()
    return name.startswith("sfwan") or "Causal" in str(_model_index(model).get("_class_name"))


def boundary_of(model: str) -> float | None:
    """Return the boundary between the model's two experts, or None if it has one transformer."""
    if index := _model_index(model):
        boundary = index.get("boundary_ratio")
        return boundary if isinstance(boundary, float) else None
    architecture = architecture_of(model)
    if "A14B" not in architecture:
        return None
    return 0.9 if "I2V" in architecture else 0.875


def preset_by_name(model: str) -> Preset | None:
    return BY_NAME.get(model.rpartition("/")[2].lower())


def local_folder(model: str) -> Path | None:
    try:
        folder = Path(model).expanduser()
        return folder if folder.is_dir() else None
    except (OSError, RuntimeError):  # too long a name, or the home of no known user
        return None


def _model_index(model: str) -> dict[str, object]:
    folder = local_folder(model)
    if folder is None:
        return {}
    from fvtrain_plugins.weights.pipelines import read_json

    return read_json(folder / "model_index.json") or {}
