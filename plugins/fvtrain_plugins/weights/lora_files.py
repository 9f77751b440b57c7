"""Reads LoRA files as fvtrain, diffusers, peft, ComfyUI and kohya's scripts write them."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import Checkpoint, Download, Location, UsageError, listed
from fvtrain_plugins.weights.files import header_of, read_file
from fvtrain_plugins.weights.overlays import Factors, Overlay

IN_FOLDERS = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")
PEFT_CONFIG = "adapter_config.json"
PREFIXES = ("base_model.model.", "transformer.")
KOHYA_PREFIX = re.compile(r"lora_(unet|transformer)_+")
# A layer's name, then what the tensor is to that layer. peft may put an adapter's name between.
PART = re.compile(
    r"(?P<layer>.+)\.(?:"
    r"(?P<down>lora_A|lora_down|lora\.down)(?:\.\w+)?\.weight|"
    r"(?P<up>lora_B|lora_up|lora\.up)(?:\.\w+)?\.weight|"
    r"(?P<up_bias>lora_B(?:\.\w+)?\.bias)|(?P<alpha>alpha)|(?P<diff>diff)|(?P<diff_b>diff_b))"
)
# A layer's scale, from its name and its rank.
Scale = Callable[[str, int], float]


@dataclass
class Names:
    """Finds a model's tensor by any name that files have for it."""

    known: Collection[str]
    to_own: Callable[[str], str] = str
    to_original: Callable[[str], str] = str

    def find(self, name: str) -> str | None:
        for prefix in PREFIXES:
            if name not in self.known:
                name = name.removeprefix(prefix)
        if prefixed := KOHYA_PREFIX.match(name):
            return self._by_underscores.get(name[prefixed.end() :].replace(".", "_"))
        if name in self.known:
            return name
        own = self.to_own(name.replace(".base_layer.", "."))
        return own if own in self.known else None

    @cached_property
    def _by_underscores(self) -> dict[str, str]:
        """Names such as `self_attn` have underscores of their own, so this takes a table."""
        return {
            spelling.replace(".", "_"): own
            for own in self.known
            for spelling in (own, self.to_original(own))
        }


def holds_adapter(names: Collection[str]) -> bool:
    parts = (PART.fullmatch(name) for name in names)
    return any(part and part.lastgroup != "alpha" for part in parts)


def download_of(file: Location) -> Download | None:
    """A file on the Hub, with the config that peft keeps beside an adapter."""
    download = file.download
    if download is None or Path(file).stem != "adapter_model":
        return download
    config = str(Path(download.patterns[0]).with_name(PEFT_CONFIG))
    return replace(download, patterns=(*download.patterns, config))


def adapter_file(path: Path) -> Path:
    """`path`, or the adapter in the folder `path`."""
    if not path.is_dir():
        return path
    for name in IN_FOLDERS:
        if (path / name).is_file():
            return path / name
    raise UsageError(f"{path} is a folder, and holds none of {', '.join(IN_FOLDERS)}")


def read_overlay(
    path: Path, names: Names, preferred: tuple[str, ...] = (), alpha: float | None = None
) -> Overlay:
    """`alpha` is only for an adapter of fvtrain 0.1 that has been taken out of its checkpoint."""
    path = adapter_file(path)
    tensors = read_file(path, preferred=preferred)[0]
    overlay = Overlay(str(path))
    parts = _parts_by_target(tensors, names, path)
    _refuse_peft_without_config(path, tensors)
    has_factors = any("down" in own for own in parts.values())
    scale = _scale_of(path, alpha) if has_factors else None
    for target, own in parts.items():
        if "whole" in own:
            overlay.replacements[target] = own["whole"]
        if "diff" in own:
            overlay.differences[target] = own["diff"]
        if own.keys() & {"down", "up", "alpha", "up_bias"}:
            _add_factors(overlay, target, own, scale, names)
    return overlay


def _parts_by_target(
    tensors: Mapping[str, Tensor], names: Names, path: Path
) -> dict[str, dict[str, Tensor]]:
    """For each of the model's tensors, what the file holds for it, such as `down` and `up`."""
    parts: dict[str, dict[str, Tensor]] = {}
    unknown = []
    for name, tensor in tensors.items():
        target, part = _meaning(name, names)
        if target is None:
            unknown.append(name)
            continue
        own = parts.setdefault(target, {})
        if part in own and own[part] is not tensor:
            raise UsageError(f"{path}: '{name}' is a second value for a part of {target}")
        own[part] = tensor
    if unknown:
        raise UsageError(f"{path}: the model has no place for {listed(unknown)}")
    return parts


def _refuse_peft_without_config(path: Path, names: Collection[str]) -> None:
    """A link into the Hub's cache leads to a file with no suffix, and with nothing beside it."""
    is_as_peft_left_it = path.stem == "adapter_model" or not path.suffix
    is_peft = any(name.startswith(PREFIXES[0]) for name in names)
    if is_peft and is_as_peft_left_it and not path.with_name(PEFT_CONFIG).is_file():
        raise UsageError(
            f"{path} is peft's, and its alpha is in an {PEFT_CONFIG}, which is not beside it; "
            "name the folder that holds both"
        )


def _meaning(name: str, names: Names) -> tuple[str | None, str]:
    """The model's tensor that `name` is about, and what it is to that."""
    if target := names.find(name):
        return target, "whole"
    match = PART.fullmatch(name)
    if match is None:
        return None, "whole"
    layer, part = match["layer"], str(match.lastgroup)
    if part == "diff_b":
        return names.find(f"{layer}.bias"), "diff"
    target = names.find(f"{layer}.weight")
    if target is None and part == "diff":  # of a parameter that is no layer's weight
        target = names.find(layer)
    return target, part


def _add_factors(
    overlay: Overlay, target: str, own: Mapping[str, Tensor], scale: Scale | None, names: Names
) -> None:
    layer = target.removesuffix(".weight")
    if scale is None or not own.keys() >= {"down", "up"}:
        raise UsageError(f"{overlay.source}: {layer} lacks one of its two low-rank factors")
    if min(own["down"].ndim, own["up"].ndim) < 2 or not len(own["down"]):
        raise UsageError(f"{overlay.source}: the factors of {layer} are not matrices")
    if "alpha" in own and own["alpha"].numel() != 1:
        raise UsageError(f"{overlay.source}: the alpha of {layer} is not one number")
    rank = len(own["down"])
    strength = own["alpha"].item() / rank if "alpha" in own else scale(layer, rank)
    overlay.factors[target] = Factors(own["down"].flatten(1), own["up"].flatten(1), strength)
    if "up_bias" in own:
        if (bias := names.find(f"{layer}.bias")) is None:
            raise UsageError(f"{overlay.source}: the model has no place for a bias of {layer}")
        overlay.differences[bias] = own["up_bias"].float() * strength


def _scale_of(path: Path, assumed_alpha: float | None) -> Scale:
    """For layers that have no `alpha` tensor. With no alpha anywhere, the scale is 1."""
    config = _peft_config(path, assumed_alpha)
    if "lora_alpha" not in config:
        return lambda layer, rank: 1.0

    def scale(layer: str, rank: int) -> float:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
        alpha = float(next(matching, config["lora_alpha"]))
        divisor: float = rank**0.5 if config.get("use_rslora") else rank
        return alpha / divisor

    return scale


def _peft_config(path: Path, assumed_alpha: float | None) -> dict[str, Any]:
    header, beside = header_of(path), path.with_name(PEFT_CONFIG)
    try:
        if "lora_adapter_metadata" in header:
            config = json.loads(header["lora_adapter_metadata"])
            return {key.removeprefix("transformer."): value for key, value in config.items()}
        if path.stem == "adapter_model" and beside.is_file():
            return dict(json.loads(beside.read_bytes()))
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"{path}: its adapter config is damaged: {error}") from None
    if "lora_alpha" in header:
        return {"lora_alpha": header["lora_alpha"]}
    if "student_step" not in header:
        return {}
    # fvtrain 0.1 kept an adapter's alpha only in its checkpoint's recipe.
    if (path.parent / "state.json").is_file():
        table = Checkpoint(path.parent).state["recipe"]["plugins"]["lora"]
        return {"lora_alpha": table["alpha"] or table["rank"]}
    if assumed_alpha is None:
        raise UsageError(
            f"{path} does not record its alpha; name it within its checkpoint, or set "
            "plugins.lora.alpha to the alpha that it was trained with"
        )
    return {"lora_alpha": assumed_alpha}
