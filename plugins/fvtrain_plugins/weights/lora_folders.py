"""Finds an adapter's files on the Hub or in a folder, which may hold one for each expert."""

import re
from dataclasses import replace
from pathlib import Path

from fvtrain import Download, Location, UsageError
from fvtrain.errors import listed
from fvtrain_plugins.weights.files import header_of
from fvtrain_plugins.weights.lora_scales import PEFT_CONFIG
from fvtrain_plugins.weights.rules import RULES

STOCK_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")
SECOND_STOCK_FILE = "pytorch_lora_weights_2.safetensors"  # the low-noise expert's
_SIDE_IN_NAME = re.compile(r"(high|low)[-_ ]?noise", re.IGNORECASE)


def adapter_file(path: Path, role: str) -> Path:
    """Return `path` if it is a file, or else the adapter for `role` in that folder."""
    if not path.is_dir():
        return path
    stock = _stock_file(path)
    if stock and not RULES.get().expert_adapters:
        return stock
    by_side = _files_by_side(path, stock)
    if not by_side:
        if stock:
            return stock
        raise UsageError(f"{path} is a folder, and holds none of {', '.join(STOCK_FILES)}")
    side = role.rpartition("_")[2]
    if len(candidates := by_side.get(side, [])) == 1:
        return candidates[0]
    names = listed(str(file.relative_to(path)) for files in by_side.values() for file in files)
    raise UsageError(
        f"{path} holds adapters for single experts ({names}), and "
        f"{len(candidates) or 'none'} of them for role '{role}'. Name one file for each role that "
        "is to have one, such as student_low"
    )


def download_of(file: Location) -> Download | None:
    """Return a Hub file's download, with the config that peft keeps beside an adapter."""
    download = file.download
    if download is None or Path(file).stem != "adapter_model":
        return download
    config = str(Path(download.patterns[0]).with_name(PEFT_CONFIG))
    return replace(download, patterns=(*download.patterns, config))


def _stock_file(folder: Path) -> Path | None:
    return next((folder / name for name in STOCK_FILES if (folder / name).is_file()), None)


def _files_by_side(folder: Path, stock: Path | None) -> dict[str, list[Path]]:
    """Group the adapter files by the expert that they are for: "high" or "low"."""
    if (second := folder / SECOND_STOCK_FILE).is_file():
        return {"high": [stock] if stock else [], "low": [second]}
    if stock:  # fvtrain's export says so, if only one expert has learned
        side = header_of(stock).get("expert")
        return {side: [stock]} if side else {}
    by_side: dict[str, list[Path]] = {}
    for entry in sorted(folder.glob("[!.]*")):
        file = _stock_file(entry) if entry.is_dir() else entry
        match = _SIDE_IN_NAME.search(entry.name)
        if match and file and (entry.is_dir() or file.suffix == ".safetensors"):
            by_side.setdefault(match[1].lower(), []).append(file)
    return by_side
