"""The settings that save memory, from the kernel and the plugins."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fvtrain import Recipe, Role, Run
from fvtrain_plugins.api import DMD, LORA, Denoiser, Price, TakesLora, family_of, memory_remedies
from fvtrain_plugins.planning.stand_ins import plannable_family

MOST_SEQUENCE_RANKS = 8  # a node's


class Savings(NamedTuple):
    """Groups of overrides that belong together, by rising cost."""

    exact: list[list[str]]  # these change results no more than another order of sums does
    on_host: list[list[str]]  # as exact, but they save host memory
    rounding: list[list[str]]


def savings_of(recipe: Recipe, outline: Run, data_run: Run) -> Savings:
    by_price: dict[Price, list[str]] = defaultdict(list, _kernel_savings(outline))
    by_price[Price.OVERLAPPED_COPIES] = _overlapped_copies(recipe, outline)
    offers = memory_remedies.by_plugin(data_run) | memory_remedies.by_plugin(outline)
    tables = {name: entry.table for name, entry in (data_run.plugins | outline.plugins).items()}
    for plugin, remedies in offers.items():
        for remedy in remedies:
            for key, value in remedy.options.items():
                if tables[plugin].get(key) != value:
                    by_price[remedy.price].append(f"plugins.{plugin}.{key}={_for_set(value)}")
    rounding = [*_roundings(outline), by_price.pop(Price.CHANGED_RESULTS, [])]
    exact = []
    for price in Price:
        exact.append(by_price[price])
        if price is Price.SPLIT_SEQUENCES:
            exact += [_one_replica(outline, sequence) for sequence in _wider_splits(outline)]
    saving = outline.settings.checkpoint
    blocking_saves = ["checkpoint.background=false"] if saving.enabled and saving.background else []
    on_host = [blocking_saves, by_price[Price.RECOMPUTED_ATTENTION]]
    return Savings(*([*filter(None, groups)] for groups in (exact, on_host, rounding)))


def last_resorts(run: Run) -> list[str]:
    """Describe the changes to the job itself that remain if no setting saves enough."""
    options = ["GPUs with more memory", "a smaller video"]
    # Offloading has left no state on the GPUs, so more of them help only to split a video further.
    widest = max([run.ranks.sequence, *_wider_splits(run)])
    if wider := [sequence for sequence in _splits(run) if sequence > widest]:
        options.append(f"a multiple of {wider[-1]} GPUs, to split each video over them")
    lora = run.find(LORA)
    trained = [role for role in Denoiser.roles_of(run) if role.trainable]
    without_lora = dict.fromkeys(r.kind for r in trained if not (lora and lora.has_adapter(r)))
    if without_lora and isinstance(family_of(run), TakesLora):
        options.append(f"LoRA for the {' and the '.join(without_lora)}")
    return options


def _kernel_savings(run: Run) -> dict[Price, list[str]]:
    trained = [role for role in run.roles.values() if role.trainable]
    not_recomputed = [role for role in trained if role.options.recompute_stride != 1]
    keeping_attention = [role for role in trained if role.options.keep_attention]
    on_device = [role for role in run.roles.values() if not role.options.offload]
    savings = {
        Price.RECOMPUTED_BLOCKS: _role_overrides(not_recomputed, "recompute_every=1"),
        Price.RECOMPUTED_ATTENTION: _role_overrides(keeping_attention, "keep_attention=false"),
        Price.HOST_TRAFFIC: _role_overrides(on_device, "offload=true"),
    }
    gathered = [role for role in run.roles.values() if role.options.keep_gathered]
    savings[Price.MORE_GATHERS] = _role_overrides(gathered, "keep_gathered=false")
    if run.micro_batch > 1:
        savings[Price.SMALLER_BATCHES] = ["run.micro_batch=1"]
    if run.ranks.replicate > 1:
        savings[Price.WIDER_GATHERS] = _one_replica(run, run.ranks.sequence)
    return savings


def _overlapped_copies(recipe: Recipe, run: Run) -> list[str]:
    """On several GPUs, each would keep a whole model on the host, so there sharding is better."""
    compiled = {
        kind for kind, table in recipe.values.get("roles", {}).items() if table.get("compile")
    }
    roles = [role for role in Denoiser.roles_of(run) if not compiled & {role.kind, role.name}]
    frozen = [role for role in roles if _has_frozen_blocks(run, role) and run.ranks.world == 1]
    resident = [role for role in frozen if not role.options.stream]
    trained = [role for role in roles if role.trainable and not role.options.offload_activations]
    return [
        *_role_overrides(resident, "stream=true"),
        *_role_overrides(trained, "offload_activations=true"),
    ]


def _roundings(run: Run) -> list[list[str]]:
    groups = []
    is_any_frozen = any(_has_frozen_blocks(run, role) for role in Denoiser.roles_of(run))
    lora = run.find(LORA)
    # DMD would take the teacher's own rounding for a difference from the critic.
    has_lone_teacher = run.find(DMD) and not (lora and lora.shares_base)
    if is_any_frozen and not has_lone_teacher and run.settings.precision.frozen != "float8":
        groups.append(["precision.frozen=float8"])
    with_adam = [r for r in run.roles.values() if r.trainable and r.options.optimizer == "adamw"]
    if with_adam:
        selected = ["plugins.adamw8bit.enabled=true"]
        groups.append(selected + _role_overrides(with_adam, "optimizer=adamw8bit"))
    return groups


def _has_frozen_blocks(run: Run, role: Role) -> bool:
    lora = run.find(LORA)
    return not role.trainable or bool(lora and lora.has_adapter(role))


def _role_overrides(roles: Iterable[Role], setting: str) -> list[str]:
    return [f"roles.{kind}.{setting}" for kind in dict.fromkeys(role.kind for role in roles)]


def _splits(run: Run) -> list[int]:
    """Return the numbers of ranks over which every model can split a sample's tokens."""
    models = [plannable_family(run).describe(run, role) for role in Denoiser.roles_of(run)]
    if not all(model.sequence_parallel for model in models):
        return []
    heads = math.gcd(*(model.heads for model in models))
    return [sequence for sequence in range(2, MOST_SEQUENCE_RANKS + 1) if heads % sequence == 0]


def _wider_splits(run: Run) -> list[int]:
    ranks = run.ranks
    return [split for split in _splits(run) if split > ranks.sequence and ranks.world % split == 0]


def _one_replica(run: Run, sequence: int) -> list[str]:
    """Return the overrides that spread one copy of the weights over all ranks."""
    layout = {"replicate": 1, "shard": run.ranks.world // sequence, "sequence": sequence}
    changes = [f"parallel.{key}={value}" for key, value in layout.items()]
    if not run.settings.run.micro_batch:  # or it would grow, as the data ranks become fewer
        changes.append(f"run.micro_batch={run.micro_batch}")
    return changes


def _for_set(value: object) -> str:
    """Write `value` as `--set` takes it."""
    if isinstance(value, str) and value.isalpha():
        return value
    return json.dumps(value)
