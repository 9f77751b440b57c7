"""Finds a LoRA's alpha wherever its trainer keeps it, and refuses other kinds of adapter."""

import json
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.weights.files import header_of
from fvtrain_plugins.weights.migrations import alpha_of_version_1
from fvtrain_plugins.weights.rules import RULES

PEFT_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."
KOHYA_PREFIX = re.compile(r"lora_(unet|transformer)_+")
MERGE_IT = "merge it into its base with the program that trained it, and name the result"
# With these, peft subtracts the initial adapter from the base, or applies it by another formula.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "kasa_config", "arrow_config")


class Scales:
    """The scales of layers that have no alpha tensor. With no alpha anywhere, the scale is 1."""

    def __init__(self, path: Path, keys: Collection[str], assumed_alpha: float | None) -> None:
        self.path = path
        try:
            self.config = _config(path, keys, assumed_alpha)
        except (ValueError, TypeError, AttributeError) as error:
            raise self._damaged(error) from None
        if RULES.get().foreign_configs:
            self._refuse_variants()

    def of(self, spellings: Sequence[str], rank: int) -> float:
        """Return a layer's scale. `spellings` are its names in the model and in the file."""
        if "lora_alpha" not in self.config:
            return 1.0
        spellings = spellings if RULES.get().foreign_configs else spellings[:1]
        try:
            matching = (
                alpha
                for pattern, alpha in (self.config.get("alpha_pattern") or {}).items()
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in spellings)
            )
            alpha = float(next(matching, self.config["lora_alpha"]))
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise self._damaged(error) from None
        return alpha / (math.pow(rank, 0.5) if self.config.get("use_rslora") else rank)

    def _refuse_variants(self) -> None:
        init = str(self.config.get("init_lora_weights")).lower()
        if init.startswith(_CHANGES_THE_BASE):
            raise UsageError(
                f"{self.path} was trained with init_lora_weights = {init}, on a base that peft "
                f"changed for it; {MERGE_IT}"
            )
        for key in _VARIANTS:
            if self.config.get(key):
                raise UsageError(f"{self.path} has {key}, so it is no plain LoRA; {MERGE_IT}")

    def _damaged(self, error: Exception) -> UsageError:
        return UsageError(f"{self.path}: its adapter config is damaged: {error}")


def _config(path: Path, keys: Collection[str], assumed_alpha: float | None) -> dict[str, Any]:
    """Return the adapter's config with peft's keys, whichever program wrote it."""
    header = header_of(path)
    if "lora_adapter_metadata" in header:  # diffusers
        config = json.loads(header["lora_adapter_metadata"])
        return {key.removeprefix("transformer."): value for key, value in config.items()}
    if beside := _config_beside(path, keys):
        return dict(json.loads(beside.read_bytes()))
    if "lora_alpha" in header:  # fvtrain
        return {"lora_alpha": header["lora_alpha"]}
    if "student_step" in header:
        return {"lora_alpha": alpha_of_version_1(path, assumed_alpha)}
    if not RULES.get().foreign_configs:
        return {}
    if "lora_config" in header:  # finetrainers
        return dict(json.loads(header["lora_config"]))
    # Converters to other names multiply alpha / rank into the factors, and may keep the header.
    if header.get("ss_network_alpha", "None") != "None" and any(map(KOHYA_PREFIX.match, keys)):
        return {"lora_alpha": header["ss_network_alpha"]}
    return {}


def _config_beside(path: Path, keys: Collection[str]) -> Path | None:
    beside, is_peft = path.with_name(PEFT_CONFIG), any(key.startswith(PEFT_PREFIX) for key in keys)
    if not beside.is_file():
        # A link into the Hub's cache leads to a file with no suffix, and with nothing beside it.
        if is_peft and (path.stem == "adapter_model" or not path.suffix):
            raise UsageError(
                f"{path} is peft's, and its alpha is in an {PEFT_CONFIG}, which is not beside it; "
                "name the folder that holds both"
            )
        return None
    if path.stem == "adapter_model":
        return beside
    is_renamed = is_peft or path.stem == "pytorch_lora_weights"
    is_for_other = any(path.parent.glob("adapter_model.*"))
    return beside if is_renamed and not is_for_other and RULES.get().foreign_configs else None
