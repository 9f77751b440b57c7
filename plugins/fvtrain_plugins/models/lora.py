"""The `lora` plugin: low-rank adapters (Hu et al., arXiv 2106.09685), through peft."""

import json
import re
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from fvtrain import Blueprint, Options, Role, Run, hookimpl, suggest
from fvtrain_plugins.models.denoiser import Denoiser, Expert, blueprint_of
from fvtrain_plugins.models.stored import is_whole, read_tensors, stored_path

Target = Literal["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
_OF_THE_MODEL = {"offload", "recompute_every", "keep_attention", "compile"}
_ADAPTER = re.compile(r"(\.lora_[AB])(\.\w+)?(\.weight)$")


def rename_adapter(name: str, adapter: str | None) -> str:
    """A stored parameter's name under another adapter, or under none, as diffusers stores it."""
    infix = f".{adapter}" if adapter else ""
    return _ADAPTER.sub(rf"\1{infix}\3", name.removeprefix("transformer."))


def split_adapter(stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The low-rank factors, and whatever learned in full beside them."""
    factors = {name: tensor for name, tensor in stored.items() if _ADAPTER.search(name)}
    return factors, {name: tensor for name, tensor in stored.items() if name not in factors}


class Lora:
    """Trains adapters in place of a role's weights. Roles can share one frozen base."""

    kind = "model"
    provides = ("lora",)

    class Options(Options):
        roles: list[str] = Field(["student"], min_length=1)
        """The denoisers that get an adapter."""
        rank: PositiveInt = 32
        """The adapters' rank."""
        alpha: PositiveFloat | None = None
        """An adapter is scaled by alpha / rank. Unset: the rank."""
        targets: list[Target] = Field(["to_q", "to_k", "to_v", "to_out.0"], min_length=1)
        """The layers of each block to adapt."""
        share_base: bool = False
        """Hold one frozen model for student, critic and teacher. They must start alike."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.alpha = options.alpha or options.rank

    def has_adapter(self, role: Role) -> bool:
        return bool({role.name, role.kind} & {*self.options.roles})

    def adapts(self, role: Role) -> bool:
        """Whether this plugin is the one that loads `role`."""
        return self.has_adapter(role) or self.options.share_base

    @hookimpl
    def check(self, run: Run) -> None:
        at = ("plugins", "lora")
        if "wan" not in run.plugins:
            raise run.recipe.error(at, "adapts Wan models only")
        if not run.training:
            return
        roles = [expert.role for denoiser in Denoiser.all_of(run) for expert in denoiser.experts]
        names = {
            name for r in roles if r.trainable or stored_path(run, r) for name in (r.name, r.kind)
        }
        for name in set(self.options.roles) - names:
            problem = f"'{name}' is no denoiser that learns. {suggest(name, names)}"
            raise run.recipe.error((*at, "roles"), problem)
        for role in roles if self.options.share_base else ():
            first = self._sharing(run, role)[0].role
            if role.trainable and not self.has_adapter(role):
                raise run.recipe.error((*at, "roles"), f"must hold '{role.kind}' to share a base")
            if _origin(run, role) != _origin(run, first):
                problem = f"'{role.name}' and '{first.name}' start from different weights"
                raise run.recipe.error((*at, "share_base"), problem)
            for key in role.options.model_fields_set & _OF_THE_MODEL:
                if getattr(role.options, key) != getattr(first.options, key):
                    problem = f"must equal that of '{first.name}', whose model it shares"
                    raise run.recipe.error(("roles", role.kind, key), problem)

    def load(self, run: Run, role: Role) -> None:
        experts = self._sharing(run, role)
        blueprint = blueprint_of(run, experts[0].role)
        blueprint.module.requires_grad_(False)
        blueprint.metadata["whole"] = "False"
        own = {e: self._add_adapter(run, e, blueprint) for e in experts if self.has_adapter(e.role)}
        if experts[0] in own:  # what other plugins added is new, so it learns in full
            own[experts[0]] += json.loads(blueprint.metadata["added"])
        for module in blueprint.module.modules():
            if hasattr(module, "lora_A"):
                module.set_adapter([])  # type: ignore[operator]  # each call names its own
        for expert, names in own.items():
            for name in names:
                blueprint.module.get_parameter(name).requires_grad_(expert.role.trainable)
        for expert in experts:
            run.load_role(expert.role, blueprint, own.get(expert, []))

    def peft_config(self) -> dict[str, Any]:
        targets = list(self.options.targets)
        return {"r": self.options.rank, "lora_alpha": self.alpha, "target_modules": targets}

    def stored(self, run: Run, role: Role, adapter: str | None = None) -> dict[str, Tensor]:
        """What a checkpoint or export holds of this role's adapter."""
        path = stored_path(run, role)
        if path is None or is_whole(path):
            return {}
        return {
            rename_adapter(name, adapter): tensor for name, tensor in read_tensors(path).items()
        }

    def merged(self, base: dict[str, Tensor], adapter: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = base | split_adapter(adapter)[1]
        for layer in (
            name.removesuffix(".lora_A.weight") for name in adapter if ".lora_A." in name
        ):
            change = adapter[f"{layer}.lora_B.weight"] @ adapter[f"{layer}.lora_A.weight"]
            weights[f"{layer}.weight"] = base[f"{layer}.weight"] + change * (
                self.alpha / self.options.rank
            )
        return weights

    def _sharing(self, run: Run, role: Role) -> list[Expert]:
        """The experts that use the same model as `role`, the student's first."""
        side = role.name.removeprefix(role.kind)
        found = [
            expert
            for denoiser in Denoiser.all_of(run)
            for expert in denoiser.experts
            if expert.role is role
            or (self.options.share_base and expert.role.name == denoiser.name + side)
        ]
        return sorted(found, key=lambda expert: expert.role.kind != "student")

    def _add_adapter(self, run: Run, expert: Expert, blueprint: Blueprint) -> list[str]:
        """Add `expert`'s adapter and its starting weights, and return its parameters' names."""
        from peft import LoraConfig, inject_adapter_in_model

        module, adapter = blueprint.module, expert.role.name
        assert blueprint.weights is not None
        expert.extras["adapter"] = adapter
        vars(module).pop("peft_config", None)  # or peft warns of a second adapter
        inject_adapter_in_model(
            LoraConfig(**self.peft_config()), module, adapter, low_cpu_mem_usage=True
        )
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
        moved = {name.replace(".base_layer.", "."): name for name in shapes}
        blueprint.weights = {moved.get(name, name): t for name, t in blueprint.weights.items()}
        names = [name for name in shapes if name.endswith(f".{adapter}.weight")]
        if stored := self.stored(run, expert.role, adapter):
            blueprint.weights |= stored
            blueprint.source += f" with {stored_path(run, expert.role)}"
            return names
        for name in names:
            blueprint.weights[name] = weight = torch.zeros(shapes[name])
            if ".lora_A." in name:
                with run.random.at("lora", name).seeded():
                    torch.nn.init.kaiming_uniform_(weight, a=5**0.5)
        return names


def _origin(run: Run, role: Role) -> Any:
    path = stored_path(run, role)
    return path if path and is_whole(path) else run.services["family"].origin(role)
