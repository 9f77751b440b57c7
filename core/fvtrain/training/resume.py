"""The state that a resume needs: collecting it, finding it, and loading it back."""

import warnings
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata

from fvtrain.errors import UsageError
from fvtrain.formats.checkpoint import RESUMABLE, Checkpoint, DamagedCheckpoint
from fvtrain.formats.dcp_reader import DataOnlyReader
from fvtrain.parallel.ranks import Ranks, local, zeros_by_rows
from fvtrain.run import Run
from fvtrain.training.changes import observers_of

warnings.filterwarnings("ignore", "torch.distributed is disabled")


def collect_state(run: Run) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Every tensor by its key in the checkpoint, and each plugin's JSON values."""
    tensors: dict[str, Tensor] = {}
    for role in run.roles.values():
        for name, weight in role.weights.items():
            tensors[f"weights/{role.name}/{name}"] = weight
            for slot, value in role.optimizer.state.get(weight, {}).items():
                tensors[f"optimizer/{role.name}/{name}/{slot}"] = value
    values: dict[str, Any] = {}
    for plugin, state_dict in run.implementers("state_dict").items():
        values[plugin] = {}
        state = cast(dict[str, Any] | None, state_dict())
        for name, value in (state or {}).items():
            if isinstance(value, Tensor):
                tensors[f"plugins/{plugin}/{name}"] = value
            else:
                values[plugin][name] = value
    return tensors, values


def newest_checkpoint(folder: Path, ranks: Ranks | None = None) -> Checkpoint:
    """The checkpoint to resume from. If it is damaged, the error names one that is not."""
    damage: list[DamagedCheckpoint] = []
    for path in reversed(Checkpoint.all_in(folder)):
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(ranks=ranks)
        except DamagedCheckpoint as error:
            damage.append(error)
            continue
        if not damage:
            return checkpoint
        advice = f"{path.name} is intact: move the newer ones away to resume from it"
        raise UsageError("\n".join([*map(str, damage), advice]))
    raise UsageError("\n".join([*map(str, damage), "No older checkpoint is intact"]))


def restore(run: Run, checkpoint: Checkpoint) -> None:
    saved, reader = checkpoint.state, DataOnlyReader(checkpoint.path / RESUMABLE)
    stored = reader.read_metadata().state_dict_metadata
    live, live_values = collect_state(run)
    unmatched = [key for key in live.keys() ^ stored.keys() if key.startswith("weights/")]
    # A plugin may have gained `state_dict` for an option that this run does not use.
    stateful = {key.split("/")[1] for key in live if key.startswith("plugins/")}
    stateful |= {name for name, values in live_values.items() if values or name in saved["plugins"]}
    one_sided = stateful ^ saved["plugins"].keys()
    unmatched += [f"plugins/{name}" for name in one_sided - observers_of(run, saved)]
    if unmatched:
        names = ", ".join(sorted(unmatched)[:5])
        raise UsageError(f"{checkpoint.path} and this run do not hold the same state: {names}")
    learners = [role for role in run.roles.values() if role.trainable]
    for role in learners:
        earlier = saved["recipe"]["roles"][role.name]["optimizer"]
        if earlier != role.options.optimizer:
            raise UsageError(
                f"role '{role.name}' has the state of {earlier} in {checkpoint.path}, which "
                f"{role.options.optimizer} cannot take; start a new run --from this one"
            )
    for key in sorted(live.keys() & stored.keys()):
        before, now = list(stored[key].size), list(live[key].shape)
        # A plugin's tensor may change shape, unless it is sharded.
        if before != now and (key.startswith("weights/") or hasattr(live[key], "device_mesh")):
            raise UsageError(
                f"{key} has the shape {before} in {checkpoint.path}, and {now} in this run. "
                "To change a model's shape, start a new run --from this one"
            )

    tensors = {
        key: _destination(run, key, entry, live)
        for key, entry in stored.items()
        if not key.startswith("files/")  # these tensors serve only a weight file
    }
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
    for role in learners:
        role.updates = saved["updates"][role.name]
        run.call("on_weights_replaced", role=role)
    for plugin, load_state_dict in run.implementers("load_state_dict").items():
        if plugin in states:
            load_state_dict(state=states[plugin])


def _destination(
    run: Run, key: str, entry: TensorStorageMetadata, live: dict[str, Tensor]
) -> Tensor:
    """The tensor to load `key` into: the live one, or a new one that is sharded as it should be."""
    area, owner, name = key.split("/", 2)
    like = live.get(key)
    if area == "optimizer":
        like = run.roles[owner].parameters[name.rpartition("/")[0]]
    dtype = entry.properties.dtype
    if like is None:
        return torch.zeros(entry.size, dtype=dtype, device=run.device)
    if like.shape != entry.size:
        is_by_rows = like.ndim >= len(entry.size) == 2 and len(like) == entry.size[0]
        if area == "optimizer" and is_by_rows and entry.size.numel() < like.numel():
            return zeros_by_rows(like, entry.size[1], dtype)
        return torch.zeros(entry.size, dtype=dtype, device=local(like).device)
    if key in live:
        return like.detach()
    return torch.zeros_like(like, dtype=dtype)
