"""The `lora` plugin: low-rank adapters (Hu et al., arXiv 2106.09685), through peft."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from fvtrain import Blueprint, Options, Role, Run, hookimpl
from fvtrain.config.settings import MODEL_KEYS
from fvtrain.errors import suggest
from fvtrain_plugins.model.denoiser import Denoiser
from fvtrain_plugins.model.expert import Expert
from fvtrain_plugins.protocols.abilities import TakesLora
from fvtrain_plugins.protocols.exports import Export, on_export
from fvtrain_plugins.protocols.family import family_with, name_of_family
from fvtrain_plugins.protocols.planning import is_dry
from fvtrain_plugins.weights.loading import LoadedModel, load_denoiser_role, load_start
from fvtrain_plugins.weights.lora_layers import LORA
from fvtrain_plugins.weights.overlays import Overlay
from fvtrain_plugins.weights.starts import start_of


class Lora:
    """Trains adapters in place of a role's weights. Roles can share one frozen base."""

    kind = "model"
    provides = (LORA,)

    class Options(Options):
        roles: list[str] = Field(["student"], min_length=1)
        """The denoisers that get an adapter."""
        rank: Annotated[int, Field(gt=0, le=4096)] = 32
        """The adapters' rank."""
        alpha: Annotated[float, Field(gt=0, le=10**6)] | None = None
        """An adapter is scaled by alpha / rank. Unset: the rank."""
        targets: list[str] = Field(["to_q", "to_k", "to_v", "to_out.0"], min_length=1)
        """The layers of each block to adapt. Wan's also has `ffn.net.0.proj` and `ffn.net.2`."""
        share_base: bool = False
        """Hold one frozen model for student, critic and teacher. They must start alike."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.alpha: float = options.alpha or options.rank
        self.shares_base = options.share_base
        self._endings = tuple(f".{target}.weight" for target in options.targets)

    def has_adapter(self, role: Role) -> bool:
        return bool({role.name, role.kind} & {*self.options.roles})

    @hookimpl
    def check(self, run: Run) -> None:
        available = family_with(run, TakesLora, "plugins.lora").lora_targets
        if unknown := [target for target in self.options.targets if target not in available]:
            problem = f"the model's blocks have no '{unknown[0]}'. {suggest(unknown[0], available)}"
            raise run.recipe.error(run.key_of(self, "targets"), problem)
        if not run.training:
            return
        roles = Denoiser.roles_of(run)
        adaptable = [role for role in roles if role.trainable or start_of(run, role).layers]
        names = {name for role in adaptable for name in (role.name, role.kind)}
        if unknown := sorted(set(self.options.roles) - names):
            problem = f"'{unknown[0]}' is no denoiser that learns. {suggest(unknown[0], names)}"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        if self.options.share_base:
            for role in roles:
                self._check_sharing(run, role)

    def _check_sharing(self, run: Run, role: Role) -> None:
        first = self._experts_sharing(run, role)[0].role
        if role.trainable and not self.has_adapter(role):
            problem = f"must hold '{role.kind}' to share a base"
            raise run.recipe.error(run.key_of(self, "roles"), problem)
        if _origin(run, role) != _origin(run, first):
            problem = (
                f"'{role.name}' and '{first.name}' start from different weights. To distil a model "
                f"of your own, export it, and name that as plugins.{name_of_family(run)}.model"
            )
            raise run.recipe.error(run.key_of(self, "share_base"), problem)
        for key in sorted(role.options.model_fields_set & MODEL_KEYS):
            if getattr(role.options, key) != getattr(first.options, key):
                problem = f"must equal that of '{first.name}', whose model it shares"
                raise run.recipe.error(("roles", role.kind, key), problem)

    @on_export.impl
    def on_export(self, export: Export) -> dict[str, Any] | None:
        return None if export.keeps_adapters else {"enabled": False}

    def to_export(self, run: Run, role: Role) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        loaded = load_start(run, role)
        if loaded.adapter is None:
            return {}, {}
        return self._starting_factors(loaded, ""), loaded.adapter.replacements

    @load_denoiser_role.impl
    def load(self, run: Run, role: Role) -> bool | None:
        if role.is_loaded or not (self.has_adapter(role) or self.shares_base):
            return None
        experts = self._experts_sharing(run, role)
        first = load_start(run, experts[0].role)
        blueprint = first.blueprint
        blueprint.module.requires_grad_(False)
        blueprint.metadata |= {"whole": "False", "lora_alpha": str(self.alpha)}
        first.prepare()
        learning: dict[Expert, list[str]] = {}  # the names of each expert's parameters
        for expert in experts:
            loaded = first if expert is experts[0] else self._load_sharer(first, expert.role)
            if self.has_adapter(expert.role):
                learning[expert] = self._add_adapter(expert, blueprint, loaded)
        if experts[0] in learning:  # what other plugins added is new, so it learns in full
            added = json.loads(blueprint.metadata["added"])
            shared = first.controls if len(experts) > 1 else ()  # the teacher runs them too
            learning[experts[0]] += [name for name in added if name not in shared]
        for module in blueprint.module.modules():
            if hasattr(module, "lora_A"):
                module.set_adapter([])  # type: ignore[operator]  # each call names its own
                blueprint.never_fp8 += map(module.get_submodule, ("lora_A", "lora_B"))
        for expert, names in learning.items():
            for name in names:
                blueprint.module.get_parameter(name).requires_grad_(expert.role.trainable)
        for expert in experts:
            run.load_role(expert.role, blueprint, learning.get(expert, []))
        return True

    def peft_config(self) -> dict[str, Any]:
        targets = list(self.options.targets)
        return {"r": self.options.rank, "lora_alpha": self.alpha, "target_modules": targets}

    def can_train_further(self, overlay: Overlay, added: Collection[str]) -> bool:
        """Whether an adapter of these options can hold all of `overlay`. If not, it is merged."""
        return (
            bool(overlay.factors)
            and not overlay.differences
            and overlay.replacements.keys() <= {*added}
            and all(name.endswith(self._endings) for name in overlay.factors)
            and all(len(factors.down) <= self.options.rank for factors in overlay.factors.values())
        )

    def _load_sharer(self, first: LoadedModel, role: Role) -> LoadedModel:
        """Return the start of a role that shares the model of `first`."""
        if start_of(first.run, role).layers:
            loaded = load_start(first.run, role)
            if not is_dry(first.run):
                loaded.check_files()
        else:
            loaded = replace(first, role=role, overlays=[], adapter=None)
            loaded.check_controls()
        if _merged_files(loaded) != _merged_files(first):
            problem = (
                f"'{role.name}' and '{first.role.name}' start from different weights: an adapter "
                "of a higher rank, or on other layers, has to be merged into the base"
            )
            raise first.run.recipe.error(first.run.key_of(self, "share_base"), problem)
        loaded.note_overlays()
        role.base = first.role.base
        return loaded

    def _starting_factors(self, loaded: LoadedModel, infix: str) -> dict[str, Tensor]:
        """Initialise an adapter that changes nothing, and put any stored one in its first rows.

        `infix` is peft's adapter name with a dot before it, or empty for diffusers' names.
        """
        role, stored, rank = loaded.role, loaded.adapter, self.options.rank
        factors = {}
        for name, weight in loaded.bottom.items():
            if not name.endswith(self._endings):
                continue
            layer = name.removesuffix(".weight")
            down, up = torch.zeros(rank, weight.shape[1]), torch.zeros(len(weight), rank)
            with loaded.run.random.at("lora", f"{layer}.lora_A.{role.name}.weight").seeded():
                torch.nn.init.kaiming_uniform_(down, a=5**0.5)
            if stored and (old := stored.factors.get(name)):
                down[: len(old.down)] = old.down
                up[:, : len(old.down)] = old.up.float() * (old.scale / (self.alpha / rank))
            factors[f"{layer}.lora_A{infix}.weight"] = down
            factors[f"{layer}.lora_B{infix}.weight"] = up
        return factors

    def _experts_sharing(self, run: Run, role: Role) -> list[Expert]:
        """Return the experts that use the same model as `role`, the student's first."""
        side = role.name.removeprefix(role.kind)
        experts = [
            expert
            for denoiser in Denoiser.all_of(run)
            for expert in denoiser.experts
            if expert.role is role
            or (self.options.share_base and expert.role.name == denoiser.name + side)
        ]
        return sorted(experts, key=lambda expert: expert.role.kind != "student")

    def _add_adapter(self, expert: Expert, blueprint: Blueprint, loaded: LoadedModel) -> list[str]:
        """Add `expert`'s adapter and its starting weights, and return its parameters' names."""
        from peft import LoraConfig, inject_adapter_in_model

        module, adapter = blueprint.module, expert.role.name
        weights = blueprint.weights or module.state_dict()
        expert.extras["adapter"] = adapter
        vars(module).pop("peft_config", None)  # or peft warns of a second adapter
        # peft's own low_cpu_mem_usage cannot copy the fake tensors of `plan` on torch 2.11.
        with torch.device("meta"):
            inject_adapter_in_model(LoraConfig(**self.peft_config()), module, adapter)
        names = [name for name, _ in module.named_parameters()]
        wrapped_names = {name.replace(".base_layer.", "."): name for name in names}
        blueprint.weights = {wrapped_names.get(name, name): t for name, t in weights.items()}
        blueprint.weights |= loaded.adapter.replacements if loaded.adapter else {}
        blueprint.weights |= self._starting_factors(loaded, f".{adapter}")
        return [name for name in names if name.endswith(f".{adapter}.weight")]


def _merged_files(loaded: LoadedModel) -> list[str]:
    return [file for file, _ in loaded.merged_overlays]


def _origin(run: Run, role: Role) -> object:
    return start_of(run, role).whole or family_with(run, TakesLora, "plugins.lora").origin(role)
