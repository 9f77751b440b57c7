"""Reads LoRA files, under the names that each trainer gives their tensors."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from fvtrain import Location, Role, UsageError
from fvtrain.errors import listed
from fvtrain_plugins.weights.files import read_file
from fvtrain_plugins.weights.lora_folders import adapter_file
from fvtrain_plugins.weights.lora_scales import KOHYA_PREFIX, MERGE_IT, PEFT_PREFIX, Scales
from fvtrain_plugins.weights.overlays import Factors, Overlay

PREFIXES = (PEFT_PREFIX, "transformer.", "pipe.dit.")
# A layer's name, then what the tensor is to that layer. peft may put an adapter's name between.
PART = re.compile(
    r"(?P<layer>.+)\.(?:"
    r"(?P<down>(?:lora_A|lora_down|lora\.down)(?:(?:\.\w+)?\.weight)?)|"
    r"(?P<up>(?:lora_B|lora_up|lora\.up)(?:(?:\.\w+)?\.weight)?)|"
    r"(?P<up_bias>lora_B(?:\.\w+)?\.bias)|(?P<alpha>alpha|lora_alpha)|(?P<rank>lora_rank)|"
    r"(?P<diff>diff)|(?P<diff_b>diff_b)|(?P<diff_m>diff_m))"
)
# Adapters that change a layer in another way than by scale · up · down, and their keys.
OTHER_KINDS = {
    "DoRA": re.compile(r"\.(dora_scale|lora_magnitude_vector|magnitude)\b"),
    "LoKr": re.compile(r"\.lokr_[wt]"),
    "LoHa": re.compile(r"\.hada_[wt]"),
    "OFT": re.compile(r"\.b?oft_(blocks|diag|R|r)\b"),
    "LoCon": re.compile(r"\.lora_mid\b"),
    "AdaLoRA": re.compile(r"\.lora_E\b"),
}


class OverlayFile(NamedTuple):
    """A file or folder to lay over a model, and how to read it."""

    location: Location
    preferred: Sequence[str]  # the entries of a .pt to look for, in order
    key: str | None = None  # the entry that the user has chosen
    strict: bool = True  # False drops the changes to layers that the model lacks


@runtime_checkable
class NamesAdapters(Protocol):
    """A family whose options may name a LoRA, which the loader merges into the family's weights."""

    def adapter_of(self, role: Role) -> tuple[OverlayFile, str] | None:
        """Return the role's LoRA, and the name of the model under it."""


@dataclass
class TensorNames:
    """Finds a model's tensor by any name that files have for it."""

    known: Collection[str]
    to_model: Callable[[str], str] = str
    to_original: Callable[[str], str] = str

    def find(self, name: str) -> str | None:
        for prefix in PREFIXES:
            if name not in self.known:
                name = name.removeprefix(prefix)
        if prefixed := KOHYA_PREFIX.match(name):
            return self._by_underscores.get(name[prefixed.end() :].replace(".", "_"))
        if name in self.known:
            return name
        model_name = self.to_model(name.replace(".base_layer.", "."))
        return model_name if model_name in self.known else None

    @cached_property
    def _by_underscores(self) -> dict[str, str]:
        """kohya turns dots into underscores, which `self_attn` also has, so this needs a table."""
        return {
            spelling.replace(".", "_"): name
            for name in self.known
            for spelling in (name, self.to_original(name))
        }


@dataclass
class _Parts:
    """What a file holds for one of the model's tensors, such as `down` and `up`."""

    layer: str  # as the file spells it
    tensors: dict[str, Tensor] = field(default_factory=dict)


def holds_adapter(keys: Collection[str]) -> bool:
    parts = (PART.fullmatch(key) for key in keys)
    is_lora = any(part and part.lastgroup not in ("alpha", "rank") for part in parts)
    return is_lora or any(kind.search(key) for kind in OTHER_KINDS.values() for key in keys)


def read_overlay(
    file: OverlayFile, role: str, names: TensorNames, alpha: float | None = None
) -> Overlay:
    """`alpha` is only for an adapter of fvtrain 0.1 that has been taken out of its checkpoint."""
    path = adapter_file(file.location.path, role)
    tensors = read_file(path, file.key, file.preferred)[0]
    by_target, unknown = _parts_by_target(tensors, names, path)
    _check_unknown(unknown, path, may_drop=bool(by_target) and not file.strict)
    overlay = Overlay(str(path), dropped=unknown)
    has_factors = any("down" in parts.tensors for parts in by_target.values())
    scales = Scales(path, tensors, alpha) if has_factors else None
    for target, parts in by_target.items():
        if "whole" in parts.tensors:
            overlay.replacements[target] = parts.tensors["whole"]
        if "diff" in parts.tensors:
            overlay.differences[target] = parts.tensors["diff"]
        if parts.tensors.keys() - {"whole", "diff"}:
            _add_factors(overlay, target, parts, scales, names)
    return overlay


def _parts_by_target(
    tensors: Mapping[str, Tensor], names: TensorNames, path: Path
) -> tuple[dict[str, _Parts], list[str]]:
    """Group a file's tensors by the model's tensor that they change, and list the other keys."""
    by_target: dict[str, _Parts] = {}
    unknown = []
    for key, tensor in tensors.items():
        target, layer, part = _parse_key(key, names)
        if target is None:
            unknown.append(key)
            continue
        parts = by_target.setdefault(target, _Parts(layer))
        if parts.tensors.setdefault(part, tensor) is not tensor:
            raise UsageError(f"{path}: '{key}' is a second value for a part of {target}")
        if part == "down":
            parts.layer = layer
    return by_target, unknown


def _check_unknown(keys: list[str], path: Path, may_drop: bool) -> None:
    for kind, pattern in OTHER_KINDS.items():
        if matching := [key for key in keys if pattern.search(key)]:
            raise UsageError(
                f"{path} is an adapter of the kind {kind}, and fvtrain reads only plain LoRAs: "
                f"the model has no place for {listed(matching, 3)}. Please {MERGE_IT}"
            )
    if not keys:
        return
    problem = f"{path}: the model has no place for {listed(keys)}"
    if not _are_self_contained(keys):
        raise UsageError(problem)
    if not may_drop:
        raise UsageError(
            f"{problem}. If it is for this model all the same, name it as the role's `weights`, "
            "with `strict = false`"
        )


def _are_self_contained(keys: list[str]) -> bool:
    """Whether the keys are complete changes to other layers, and so are safe to drop."""
    by_layer: dict[str, set[str | None]] = {}
    for key in keys:
        if (match := PART.fullmatch(key)) is None:
            return False
        by_layer.setdefault(match["layer"], set()).add(match.lastgroup)
    return all(("down" in parts) == ("up" in parts) for parts in by_layer.values())


def _parse_key(key: str, names: TensorNames) -> tuple[str | None, str, str]:
    """Return the model's tensor that `key` changes, the file's name of the layer, and the part."""
    target, match = names.find(key), PART.fullmatch(key)
    if target or match is None:
        return target, key, "whole"
    layer, part = match["layer"], str(match.lastgroup)
    if parameter := {"diff_b": "bias", "diff_m": "modulation"}.get(part):
        return names.find(f"{layer}.{parameter}"), layer, "diff"
    target = names.find(f"{layer}.weight")
    if target is None and part == "diff":  # of a parameter that is no layer's weight
        target = names.find(layer)
    return target, layer, part


def _add_factors(
    overlay: Overlay, target: str, parts: _Parts, scales: Scales | None, names: TensorNames
) -> None:
    layer, tensors, source = target.removesuffix(".weight"), parts.tensors, overlay.source
    if scales is None or not tensors.keys() >= {"down", "up"}:
        raise UsageError(f"{source}: {layer} lacks one of its two low-rank factors")
    down, up = tensors["down"], tensors["up"]
    if min(down.ndim, up.ndim) < 2 or not len(down):
        raise UsageError(f"{source}: the factors of {layer} are not matrices")
    for part in ("alpha", "rank"):
        if part in tensors and tensors[part].numel() != 1:
            raise UsageError(f"{source}: the {part} of {layer} is not one number")
    rank = len(down)
    if "rank" in tensors and (stated := tensors["rank"].item()) != rank:
        raise UsageError(f"{source}: {layer} has factors of rank {rank}, but says {stated}")
    if "alpha" in tensors:
        scale = tensors["alpha"].item() / rank
    else:
        scale = scales.of((layer, parts.layer), rank)
    overlay.factors[target] = Factors(down.flatten(1), up.flatten(1), scale)
    if "up_bias" in tensors:
        if (bias := names.find(f"{layer}.bias")) is None:
            raise UsageError(f"{source}: the model has no place for a bias of {layer}")
        overlay.differences[bias] = tensors["up_bias"].float() * scale
