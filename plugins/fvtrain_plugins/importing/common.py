"""Translations that several of the source trainers share."""

import math
import re
from collections.abc import Sequence
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.importing.presets import Preset
from fvtrain_plugins.importing.readers import count, integer, number, numbers, switch, text
from fvtrain_plugins.importing.roles import has_experts

ALL_CHECKPOINTS = 1_000_000
VAE_TIME_STRIDE = 4
DENSE_BACKENDS = ("FLASH_ATTN", "TORCH_SDPA")
NO_RESUME = "FastVideo's optimizer state is not read; name the weights in plugins.wan.roles"
NEAR_NOISE = 990  # a first timestep from here up is taken for pure noise


def video_frames(latent_frames: int) -> int:
    return VAE_TIME_STRIDE * (latent_frames - 1) + 1


def latent_frames(video_frames: int) -> int:
    return (video_frames - 1) // VAE_TIME_STRIDE + 1


def put_count(draft: Draft, name: str, key: str, interval: int) -> None:
    """Convert a count of steps: FastVideo counts critic updates, and fvtrain student updates."""
    if (steps := draft.take(name, integer, None)) is not None:
        draft.put(key, math.ceil(steps / interval))


def put_steps(draft: Draft, name: str, interval: int) -> int | None:
    """Set `run.steps`. Return the source's count, which is the length of its schedules."""
    total: int | None = draft.take(name, count, None)
    if total is None:
        draft.require(f"set run.steps: the source gives no {name}")
    else:
        draft.put("run.steps", max(1, total // interval))
    if interval > 1:
        draft.note(f"a step here is one student update, so step counts are divided by {interval}")
    return total


def take_learning_rate(draft: Draft, name: str) -> dict[str, float]:
    if rate := draft.take(name, number, 0.0):
        return {"lr": rate}
    draft.require(f"set each role's lr: the source gives no {name}")
    return {}


def take_timesteps(
    draft: Draft, name: str, default: Sequence[float] = (), without_last: bool = False
) -> list[float]:
    """Start the timesteps at 1000, and drop 0. The source's may begin just below, and end in 0."""
    steps = draft.take(name, numbers, default)[: -1 if without_last else None]
    if not steps:
        raise UsageError(f"{draft.source} lacks {name}")
    first, *later = steps
    if NEAR_NOISE <= first < 1000:
        draft.note(f"the first timestep is 1000 here, and not the {first} of {name}")
        first = 1000
    if 0 in later:
        draft.drop(name, "a step at 0", "there is no noise to remove there")
    return [first, *(step for step in later if step)]


def put_timestep_distribution(draft: Draft, table: str, mode_scale: float) -> None:
    """FastVideo draws 1 − σ, an index into a falling table. Both `mode` schemes give one σ."""
    key, scheme = "plugins.flow_matching.", draft.take(f"{table}weighting_scheme", text, "uniform")
    if scheme == "logit_normal":
        draft.put(f"{key}logit_mean", 0.0 - draft.take(f"{table}logit_mean", number, 0.0))
        draft.copy(f"{table}logit_std", number, f"{key}logit_std")
    elif scheme == "mode":
        draft.copy(f"{table}mode_scale", number, f"{key}mode_scale", default=mode_scale)
    else:
        scheme = "uniform"  # as sigma_sqrt and cosmap are, since nothing weighs the loss
    draft.put(f"{key}timesteps", scheme)


def put_multistep_sampler(draft: Draft, preset: Preset, shift: float, guidance_key: str) -> None:
    """Set the sampler of a model that is not distilled."""
    guidance: Any = draft.take(guidance_key, number, preset.guidance)
    if preset.low_noise_guidance and has_experts(draft, "student"):
        guidance = [guidance, preset.low_noise_guidance]  # which that key does not replace
    sampler = {"solver": "euler", "steps": 50, "shift": shift, "guidance": guidance}
    draft.put("plugins.sampler", sampler)


def put_exit_step(draft: Draft, table: str) -> None:
    same_step = f"{table}same_step_across_blocks"
    if draft.take(f"{table}last_step_only", switch, False):
        draft.put("plugins.rollout.exit_step", len(draft.tables["plugins"]["sampler"]["steps"]) - 1)
        draft.ignore(same_step, "every chunk exits at the last step")
    else:
        draft.expect(same_step, switch, True, "all chunks share one exit", False)


def put_score_range(draft: Draft, table: str, least: float, most: float) -> None:
    for end, default in (("min", least), ("max", most)):
        ratio = draft.take(f"{table}{end}_timestep_ratio", number, default)
        draft.put(f"plugins.dmd.{end}_timestep", round(1000 * ratio, 6))


def put_negative_prompt(draft: Draft, preset: Preset) -> None:
    if any(table.get("guidance", 1) != 1 for table in draft.tables["plugins"].values()):
        draft.tables["plugins"]["sampler"].setdefault("negative_prompt", preset.negative_prompt)


def fit_to_chunks(draft: Draft, name: str) -> None:
    """Shorten the video to whole chunks. FastVideo lets one chunk take the remainder."""
    wan, sampler = (draft.tables["plugins"][table] for table in ("wan", "sampler"))
    frames, size = latent_frames(wan["frames"]), sampler.get("chunk_frames", 1)
    if frames > size and frames % size:
        fitted = frames - frames % size
        draft.drop(name, frames, f"chunks of {size} must divide the video, so it has {fitted}")
        wan["frames"] = video_frames(fitted)


def put_layout(
    draft: Draft, table: str, launched: int | None, micro_batch: int, accumulation: int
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
    draft.put("run.global_batch", micro_batch * accumulation * world // sequence)
    draft.put("run.micro_batch", micro_batch)


def folders(value: Any) -> list[tuple[str, int]]:
    """a folder, a list of them, or each with its count of repeats"""
    if isinstance(value, dict):
        return [(text(folder), count(repeats)) for folder, repeats in value.items()]
    parts = [text(item) for item in value] if isinstance(value, list) else text(value).split(",")
    matches = (re.fullmatch(r"(.*?)(?::(\d{1,6}))?", part.strip(), re.DOTALL) for part in parts)
    return [(match[1], int(match[2] or 1)) for match in matches if match and match[1]]


def put_data(draft: Draft, name: str) -> None:
    entries = draft.take(name, folders, None)
    if not entries:
        draft.require("set plugins.parquet.path: the source does not say where the data is")
    paths, weights = map(list, zip(*(entries or [("data", 1)]), strict=True))
    draft.put("plugins.parquet.path", paths[0] if len(paths) == 1 else paths)
    if any(weight != 1 for weight in weights):
        draft.put("plugins.parquet.weights", weights)


def put_default_observers(draft: Draft) -> None:
    for name in ("jsonl", "perf", "watchdog"):
        draft.put(f"plugins.{name}", {})
