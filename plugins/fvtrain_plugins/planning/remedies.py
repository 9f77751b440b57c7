"""The changes that save memory and leave results alone: the kernel's own, and each plugin's."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable

from fvtrain import Role, Run
from fvtrain_plugins.api import LORA, Denoiser, Price, TakesLora, family_of, memory_remedies
from fvtrain_plugins.planning.sketch import sketching_family

MOST_SEQUENCE_RANKS = 8  # a node's


def ladder(outline: Run, with_data: Run) -> list[list[str]]:
    """Overrides that belong together, by rising cost in time."""
    by_price: dict[Price, list[str]] = defaultdict(list, _kernel_remedies(outline))
    offers = memory_remedies.by_plugin(with_data) | memory_remedies.by_plugin(outline)
    tables = {name: each.table for name, each in (with_data.plugins | outline.plugins).items()}
    for plugin, remedies in offers.items():
        for remedy in remedies:
            for key, value in remedy.options.items():
                if tables[plugin].get(key) != value:
                    by_price[remedy.price].append(f"plugins.{plugin}.{key}={_as_typed(value)}")
    rungs = []
    for price in Price:
        rungs.append(by_price[price])
        if price is Price.SPLIT_SEQUENCES:
            rungs += [_layout(outline, sequence) for sequence in _wider_splits(outline)]
    return [rung for rung in rungs if rung]


def other_ways(run: Run) -> list[str]:
    """In words, what is left where the whole ladder is too little. These change the job."""
    ways = ["GPUs with more memory", "a smaller video"]
    # The ladder ends with all state on the host, so more GPUs help only to split a video further.
    widest = max([run.ranks.sequence, *_wider_splits(run)])
    if wider := [sequence for sequence in _splits(run) if sequence > widest]:
        ways.append(f"a multiple of {wider[-1]} GPUs, to split each video over them")
    lora = run.find(LORA)
    learning = [role for role in Denoiser.roles_of(run) if role.trainable]
    in_full = dict.fromkeys(r.kind for r in learning if not (lora and lora.has_adapter(r)))
    if in_full and isinstance(family_of(run), TakesLora):
        ways.append(f"LoRA for the {' and the '.join(in_full)}")
    return ways


def _kernel_remedies(run: Run) -> dict[Price, list[str]]:
    learning = [role for role in run.roles.values() if role.trainable]
    unrecomputed = [role for role in learning if role.options.recompute_every != 1]
    keeping = [role for role in learning if role.options.keep_attention]
    on_device = [role for role in run.roles.values() if not role.options.offload]
    remedies = {
        Price.RECOMPUTED_BLOCKS: _for_each(unrecomputed, "recompute_every=1"),
        Price.RECOMPUTED_ATTENTION: _for_each(keeping, "keep_attention=false"),
        Price.HOST_TRAFFIC: _for_each(on_device, "offload=true"),
    }
    gathered = [role for role in run.roles.values() if role.options.keep_gathered]
    remedies[Price.MORE_GATHERS] = _for_each(gathered, "keep_gathered=false")
    if run.micro_batch > 1:
        remedies[Price.SMALLER_BATCHES] = ["run.micro_batch=1"]
    if run.ranks.replicate > 1:
        remedies[Price.WIDER_GATHERS] = _layout(run, run.ranks.sequence)
    return remedies


def _for_each(roles: Iterable[Role], setting: str) -> list[str]:
    return [f"roles.{kind}.{setting}" for kind in dict.fromkeys(role.kind for role in roles)]


def _splits(run: Run) -> list[int]:
    """The numbers of ranks over which the models can split a sample's tokens."""
    models = [sketching_family(run).describe(run, role) for role in Denoiser.roles_of(run)]
    if not all(model.sequence_parallel for model in models):
        return []
    heads = math.gcd(*(model.heads for model in models))
    return [sequence for sequence in range(2, MOST_SEQUENCE_RANKS + 1) if heads % sequence == 0]


def _wider_splits(run: Run) -> list[int]:
    ranks = run.ranks
    return [split for split in _splits(run) if split > ranks.sequence and ranks.world % split == 0]


def _layout(run: Run, sequence: int) -> list[str]:
    """One copy of the weights over all ranks."""
    layout = {"replicate": 1, "shard": run.ranks.world // sequence, "sequence": sequence}
    changes = [f"parallel.{key}={value}" for key, value in layout.items()]
    if not run.settings.run.micro_batch:  # or it would grow, as the data ranks become fewer
        changes.append(f"run.micro_batch={run.micro_batch}")
    return changes


def _as_typed(value: object) -> str:
    """As `--set` takes it."""
    if isinstance(value, str) and value.isalpha():
        return value
    return json.dumps(value)
