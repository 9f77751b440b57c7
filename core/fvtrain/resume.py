"""The state that a resume needs: collecting it, comparing recipes, and loading it back."""

import pickle
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from fvtrain.checkpoint import RESUMABLE, Checkpoint, DamagedCheckpoint
from fvtrain.errors import UsageError
from fvtrain.ranks import local
from fvtrain.recipe import walk
from fvtrain.run import Run

# Keys that change how a run is carried out, but not what it computes.
FREE_KEYS = (
    *("checkpoint.*", "parallel.*", "roles.*.offload", "roles.*.recompute_every"),
    *("roles.*.keep_attention", "roles.*.compile"),
    *("run.device", "run.gc_every", "run.log_every", "run.micro_batch", "run.skip_nonfinite"),
)
warnings.filterwarnings("ignore", "torch.distributed is disabled")


def collect_state(run: Run) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Every tensor by its key in the checkpoint, and each plugin's JSON values."""
    tensors: dict[str, Tensor] = {}
    for role in run.roles.values():
        for name, weight in role.weights.items():
            tensors[f"weights/{role.name}/{name}"] = weight.detach()
            for slot, value in role.optimizer.state.get(weight, {}).items():
                tensors[f"optimizer/{role.name}/{name}/{slot}"] = value
    values: dict[str, Any] = {}
    for plugin, state_dict in run.implementers("state_dict").items():
        values[plugin] = {}
        for name, value in (state_dict() or {}).items():
            if isinstance(value, Tensor):
                tensors[f"plugins/{plugin}/{name}"] = value.detach()
            else:
                values[plugin][name] = value
    return tensors, values


def newest_checkpoint(run: Run) -> Checkpoint:
    """The checkpoint to resume from. If it is damaged, the error names one that is not."""
    damage: list[DamagedCheckpoint] = []
    for path in reversed(Checkpoint.all_in(run.directory)):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(ranks=run.ranks)
        except DamagedCheckpoint as error:
            damage.append(error)
            continue
        if not damage:
            return checkpoint
        advice = f"{path.name} is intact: move the newer ones away to resume from it"
        raise UsageError("\n".join([*map(str, damage), advice]))
    raise UsageError("\n".join([*map(str, damage), "No older checkpoint is intact"]))


def changes(run: Run, saved: dict[str, Any]) -> list[str]:
    """How the recipe and data differ from the saved run's, where that would alter the result."""
    observers = {name for name, plugin in run.plugins.items() if plugin.kind == "observer"}
    observers |= {name for name, kind in saved["plugin_kinds"].items() if kind == "observer"}
    free = [*FREE_KEYS, *(f"plugins.{name}{rest}" for name in observers for rest in ("", ".*"))]
    schedules = [role.options for role in run.roles.values() if role.trainable]
    if all(options.schedule == "constant" or options.schedule_updates for options in schedules):
        free.append("run.steps")
    old, new = (
        {
            ".".join(key): "selected" if isinstance(value, dict) else value
            for key, value in walk(side)
        }
        for side in (
            saved["recipe"] | {"data": saved["facts"]},
            run.resolved_recipe() | {"data": run.facts},
        )
    )
    # A key that the saved recipe lacks, left at its default, comes from a later release.
    written = {".".join(key) for key in run.recipe.origins}
    return [
        f"  {key}: {old.get(key, 'absent')} -> {new.get(key, 'absent')}"
        for key in sorted(old.keys() | (new.keys() & written))
        if old.get(key) != new.get(key) and not any(fnmatchcase(key, glob) for glob in free)
    ]


def restore(run: Run, checkpoint: Checkpoint) -> None:
    saved, reader = checkpoint.state, _DataOnlyReader(checkpoint.path / RESUMABLE)
    stored = reader.read_metadata().state_dict_metadata
    live, live_values = collect_state(run)
    observers = {name for name, kind in saved["plugin_kinds"].items() if kind == "observer"}
    observers |= {name for name, plugin in run.plugins.items() if plugin.kind == "observer"}
    unmatched = [key for key in live.keys() ^ stored.keys() if key.startswith("weights/")]
    unmatched += [
        f"plugins/{n}" for n in (live_values.keys() ^ saved["plugins"].keys()) - observers
    ]
    if unmatched:
        listed = ", ".join(sorted(unmatched)[:5])
        raise UsageError(f"{checkpoint.path} and this run do not hold the same state: {listed}")

    tensors = {}
    for key, entry in stored.items():
        area, owner, name = key.split("/", 2)
        like = (
            run.roles[owner].parameters[name.rpartition("/")[0]]
            if area == "optimizer"
            else live.get(key)
        )
        if like is not None and like.shape == entry.size:
            tensors[key] = (
                like if key in live else torch.zeros_like(like, dtype=entry.properties.dtype)
            )
        else:
            device = run.device if like is None else local(like).device
            tensors[key] = torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)
    dcp.load(tensors, storage_reader=reader, no_dist=run.ranks.world == 1)

    states = {plugin: dict(values) for plugin, values in saved["plugins"].items()}
    for key, tensor in tensors.items():
        area, owner, name = key.split("/", 2)
        if area == "optimizer":
            parameter, _, slot = name.rpartition("/")
            run.roles[owner].optimizer.state[run.roles[owner].parameters[parameter]][slot] = tensor
        elif area == "plugins":
            states[owner][name] = tensor
    run.step, run.skipped_updates = saved["student_step"], saved["skipped_updates"]
    for role in (role for role in run.roles.values() if role.trainable):
        role.updates = saved["updates"][role.name]
        run.call("on_weights_replaced", role=role)
    for plugin, load_state_dict in run.implementers("load_state_dict").items():
        if plugin in states:
            load_state_dict(state=states[plugin])


class _DataOnlyReader(dcp.FileSystemReader):
    """DCP's index is a pickle. This reader admits only the plain records that DCP writes there."""

    class Unpickler(pickle.Unpickler):
        ALLOWED = (
            "torch.distributed.checkpoint.metadata:[A-Z]*Metadata",
            *(
                f"torch.distributed.checkpoint.metadata:{name}"
                for name in (
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            "torch.distributed.checkpoint.filesystem:_StorageInfo",
            *("torch:Size", "torch.serialization:_get_layout", "pathlib*:PosixPath"),
        )

        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
            listed = any(fnmatchcase(f"{module}:{name}", glob) for glob in self.ALLOWED)
            if "." in name or not (is_dtype or listed):
                raise UsageError(
                    f"the checkpoint's index refers to {module}.{name}, which is not data"
                )
            return super().find_class(module, name)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return self.Unpickler(file).load()
