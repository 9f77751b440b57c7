"""What FastVideo's launch scripts and its YAML have in common."""

import math
import re
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import Draft, count, integer, text

SCHEDULES = {
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine_restarts",
    **{name: name for name in ("constant", "linear", "cosine", "polynomial")},
}


def put_every(draft: Draft, name: str, key: str, interval: int) -> None:
    """FastVideo counts critic updates as steps, and fvtrain counts student updates."""
    if (steps := draft.take(name, integer, None)) is not None:
        draft.put(key, math.ceil(steps / interval))


def put_model(draft: Draft, model: str) -> None:
    draft.put("plugins.wan.model", model)
    if "A14B" in model:
        draft.put("plugins.moe_boundary.boundary", 0.9 if "I2V" in model else 0.875)


def preset_shift(model: str) -> float:
    if "A14B" in model:
        return 5.0 if "I2V" in model else 12.0
    if "FastWan" in model:
        return 8.0
    if "1.3B" in model or "I2V-14B-480P" in model:
        return 3.0
    return 5.0


def put_layout(
    draft: Draft, table: str, launched: int | None, micro: int, accumulation: int
) -> None:
    """`table` is the prefix of the source's keys."""
    gpus: int = draft.take(f"{table}num_gpus", count, 1)

    def take_size(name: str) -> int:
        size: int = draft.take(table + name, integer, -1)
        return size if size > 0 else gpus

    sequence, shard = take_size("sp_size"), take_size("hsdp_shard_dim")
    replicate = draft.take(f"{table}hsdp_replicate_dim", count, 1)
    world = launched or max(gpus, replicate * shard)
    if world % sequence:
        raise UsageError(f"{draft.source}: sp_size {sequence} does not divide the {world} GPUs")
    # Our shard axis leaves out the sequence ranks, although weights are sharded over both.
    shard = math.gcd(math.lcm(shard, sequence), world) // sequence
    layout = {"replicate": world // (shard * sequence), "shard": shard, "sequence": sequence}
    draft.put("parallel", layout)
    draft.put("run.global_batch", micro * accumulation * world // sequence)
    draft.put("run.micro_batch", micro)


def folders(value: Any) -> list[tuple[str, int]]:
    """a folder, a list of them, or each with its count of repeats"""
    if isinstance(value, dict):
        return [(text(folder), count(repeats)) for folder, repeats in value.items()]
    parts = [text(each) for each in value] if isinstance(value, list) else text(value).split(",")
    found = (re.fullmatch(r"(.*?)(?::(\d{1,6}))?", part.strip(), re.DOTALL) for part in parts)
    return [(match[1], int(match[2] or 1)) for match in found if match and match[1]]


def put_data(draft: Draft, name: str) -> None:
    given = draft.take(name, folders, None)
    if not given:
        draft.notes.append("set plugins.parquet.path: the source does not say where the data is")
    paths, weights = map(list, zip(*(given or [("data", 1)]), strict=True))
    draft.put("plugins.parquet.path", paths[0] if len(paths) == 1 else paths)
    if any(weight != 1 for weight in weights):
        draft.put("plugins.parquet.weights", weights)


def put_usual_observers(draft: Draft) -> None:
    for name in ("jsonl", "perf", "watchdog"):
        draft.put(f"plugins.{name}", {})
