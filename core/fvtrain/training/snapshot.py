"""Everything that one save writes, captured at one step."""

import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fvtrain.formats.checkpoint import FORMAT_VERSION, WEIGHTS_VERSION
from fvtrain.parallel.ranks import local
from fvtrain.roles.role import Role
from fvtrain.run import Run
from fvtrain.training.resume import collect_state


@dataclass
class Snapshot:
    tensors: dict[str, Tensor]  # by their keys in the checkpoint
    weight_files: dict[str, Any]  # by file name: its header, and each tensor's key
    learned: list[str]  # the keys of the weights that training has changed
    state: str

    @classmethod
    def of(cls, run: Run, resumable: bool) -> "Snapshot":
        """Capture the run's state. The tensors are shared with the run until `move_to_host`."""
        tensors, values = collect_state(run) if resumable else ({}, {})
        key_by_id = {id(tensor): key for key, tensor in tensors.items()}
        files, learned = {}, []
        for file, (role, weights) in run.weight_files.items():
            keys = {n: key_by_id.get(id(t), f"files/{file}/{n}") for n, t in weights.items()}
            tensors |= {keys[name]: tensor for name, tensor in weights.items()}
            files[file] = {"header": _weights_header(run, role), "keys": keys}
            learned += [keys[name] for name in weights if name in role.parameters]
        tensors = {key: tensor.detach() for key, tensor in tensors.items()}
        return cls(tensors, files, learned, json.dumps(_state(run, values), indent=1))

    def move_to_host(self, buffers: dict[str, Tensor]) -> None:
        """Copy this rank's shards, so that training can continue. Saves reuse `buffers`."""
        for key in buffers.keys() - self.tensors.keys():
            del buffers[key]
        for key, tensor in self.tensors.items():
            buffer = buffers.get(key)
            if buffer is not None and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype):
                local(buffer).copy_(local(tensor))
            else:
                buffers[key] = tensor.to("cpu", copy=True)
        self.tensors = dict(buffers)

    def non_finite(self) -> list[str]:
        return [key for key in self.learned if not local(self.tensors[key]).isfinite().all()]


def _counters(run: Run) -> dict[str, int]:
    updates = {f"{role.name}_step": role.updates for role in run.roles.values() if role.trainable}
    return updates | {"student_step": run.step}


def _weights_header(run: Run, role: Role) -> dict[str, str]:
    header = {"format": "pt", "format_version": WEIGHTS_VERSION} | _counters(run) | role.metadata
    return {key: str(value) for key, value in header.items()}


def _state(run: Run, plugin_values: dict[str, Any]) -> dict[str, Any]:
    return {
        **run.facts,
        "format_version": FORMAT_VERSION,
        **_counters(run),
        "final": run.step == run.settings.run.steps,
        "updates": {role.name: role.updates for role in run.roles.values() if role.trainable},
        "skipped_updates": run.skipped_updates,
        "plugins": plugin_values,
        "plugin_kinds": {name: plugin.kind for name, plugin in run.plugins.items()},
        "facts": run.facts,
        "bases": {role.name: role.base for role in run.roles.values() if role.base},
        "held": run.held,
        "stretches": run.stretches,
        "directory": str(run.directory),
        "commits": run.recipe.commits,
        "recipe_name": run.recipe.name,
        "provenance": run.recipe.provenance(),
        "recipe": run.resolved_recipe(),
    }
