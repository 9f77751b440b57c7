"""Translates the flags of a FastVideo launch script."""

import math
import re
from pathlib import PurePath
from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import (
    Draft,
    Unresolved,
    count,
    integer,
    number,
    numbers,
    switch,
    text,
)
from fvtrain_plugins.importing.shell import Script

MARKERS = ("--pretrained_model_name_or_path", "--model_path")
SCHEDULES = {
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine_restarts",
    **{name: name for name in ("constant", "linear", "cosine", "polynomial")},
}
NO_EFFECT = """mixed_precision master_weight_type checkpoints_total_limit train_sp_batch_size
multi_phased_distill_schedule not_apply_cfg_solver num_frames tp_size"""
_PROGRAM = re.compile(r"pipeline(\.py)?$")


def translate(source: str, name: str) -> Draft:
    script = Script(source, name)
    launch = _launch_in(script)
    program = next((word for word in launch if _PROGRAM.search(word)), "")
    if re.search("i2v|ode_|preprocess", PurePath(program).name):
        known = "t2v fine-tuning, DMD and self-forcing"
        raise UsageError(f"{name} runs {program}; only {known} can be imported")
    draft = Draft(name, _flags(launch))
    if config := draft.unused.get("config"):
        raise UsageError(
            f"{name} keeps its settings in {config}; import reads only flags, not FastVideo's YAML"
        )
    causal = "self_forcing" in PurePath(program).name
    distils = "distill" in program or "real_score_model_path" in draft.unused
    learners = ["student", "critic"] if distils else ["student"]
    ratio = "dfake_gen_update_ratio" if causal else "generator_update_interval"
    interval = draft.take(ratio, count, 5) if distils else 1
    frames = _model(draft)
    _layout(draft)
    _optimizers(draft, learners, interval)
    if distils:
        _distillation(draft, interval)
    else:
        _fine_tuning(draft)
    if causal:
        _self_forcing(draft, frames)
    _lora(draft)
    _data(draft)
    _sparsity(draft, script, interval, distils)
    _observers(draft, interval)
    _validation(draft, interval, distils)
    draft.put("plugins.wan.frames", frames)
    _leftovers(draft)
    return draft


def _launch_in(script: Script) -> list[str]:
    """The one command that starts the trainer."""
    launches = [words for words in script.commands if any(map(_is_marker, words))]
    if len(launches) != 1:
        raise UsageError(
            f"{script.name}: expected one command with {MARKERS[0]}, as FastVideo's legacy "
            f"trainer takes, and found {len(launches)}"
        )
    return launches[0]


def _is_marker(word: str) -> bool:
    name = word[2:].partition("=")[0].replace("-", "_")
    return f"--{name}" in MARKERS


def _leftovers(draft: Draft) -> None:
    draft.discard(NO_EFFECT, "it has no effect in FastVideo")
    draft.discard("output_dir", "pass it to fvtrain as --output")
    draft.discard("dataloader_num_workers", "data is read ahead by one thread")
    draft.discard(
        "master_addr master_port node_rank rdzv_backend rdzv_endpoint rdzv_id", "the launcher's"
    )
    draft.expect("dit_precision", text, "fp32", "master weights are always fp32", "fp32")
    draft.expect("inference_mode", switch, False, "this is a trainer", False)


def _flags(words: list[str]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    waiting = None  # the flag that the next word would be the value of
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            if equals:
                flags[name] = Unresolved(value) if isinstance(word, Unresolved) else value
                waiting = None
            else:
                flags[name] = True
                waiting = name
        elif waiting and not _PROGRAM.search(word):
            flags[waiting] = word
            waiting = None
        elif isinstance(word, Unresolved):
            flags[word] = word  # it may stand for any flags
    return flags


def _every(draft: Draft, name: str, key: str, interval: int) -> None:
    """FastVideo counts critic updates as steps, and fvtrain counts student updates."""
    if (steps := draft.take(name, integer, None)) is not None:
        draft.put(key, math.ceil(steps / interval))


def _model(draft: Draft) -> int:
    pipeline = draft.take("model_path", text, None)
    student = draft.take("pretrained_model_name_or_path", text, pipeline)
    student = draft.take("generator_model_path", text, student)
    if student is None:
        draft.notes.append("set plugins.wan.model: the script does not say which model it trains")
    model = pipeline or student or "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    draft.put("plugins.wan.model", model)
    if student and student != model:
        draft.put("plugins.wan.roles.student.model", student)
    draft.carry("init_weights_from_safetensors", text, "plugins.wan.roles.student.weights")
    if "A14B" in model:
        draft.put("plugins.moe_boundary.boundary", 0.875)
    draft.carry("flow_shift", number, "plugins.sampler.shift", default=_preset_shift(model))
    draft.carry("num_height", count, "plugins.wan.height")
    draft.carry("num_width", count, "plugins.wan.width")
    draft.carry("seed", integer, "run.seed", default=42)
    latent_frames: int = draft.take("num_latent_t", count, 21)
    return 4 * (latent_frames - 1) + 1


def _preset_shift(model: str) -> float:
    if "A14B" in model:
        return 12.0
    if "FastWan" in model:
        return 8.0
    if "1.3B" in model:
        return 3.0
    return 5.0


def _launched_ranks(draft: Draft) -> int | None:
    """Nodes × GPUs, if the script gives torchrun plain numbers for them."""

    def take_plain(name: str) -> int | None:
        if not str(draft.unused.get(name)).isdecimal():
            return None
        value: int | None = draft.take(name, integer, None)
        return value

    nodes = take_plain("nnodes")
    per_node = take_plain("nproc_per_node")
    if not per_node or "nnodes" in draft.unused:
        return None
    return (nodes or 1) * per_node


def _layout(draft: Draft) -> None:
    gpus: int = draft.take("num_gpus", count, 1)

    def take_size(name: str) -> int:
        size: int = draft.take(name, integer, -1)
        return size if size > 0 else gpus

    launched = _launched_ranks(draft)
    sequence = take_size("sp_size")
    shard = take_size("hsdp_shard_dim")
    replicate = draft.take("hsdp_replicate_dim", count, 1)
    world = launched or max(gpus, replicate * shard)
    if world % sequence:
        raise UsageError(f"{draft.source}: sp_size {sequence} does not divide the {world} GPUs")
    # Our shard axis leaves out the sequence ranks, although weights are sharded over both.
    shard = math.gcd(math.lcm(shard, sequence), world) // sequence
    layout = {"replicate": world // (shard * sequence), "shard": shard, "sequence": sequence}
    draft.put("parallel", layout)
    micro = draft.take("train_batch_size", count, 1)
    accumulation = draft.take("gradient_accumulation_steps", count, 1)
    draft.put("run.global_batch", micro * accumulation * world // sequence)
    draft.put("run.micro_batch", micro)


def _optimizers(draft: Draft, learners: list[str], interval: int) -> None:
    def keys(key: str) -> list[str]:
        return [f"roles.{role}.{key}" for role in learners]

    _every(draft, "max_train_steps", "run.steps", interval)
    draft.carry("learning_rate", number, *keys("lr"))
    draft.carry("betas", numbers, *keys("betas"))
    draft.carry("weight_decay", number, *keys("weight_decay"))
    draft.carry("max_grad_norm", number, *keys("clip"))
    schedule = draft.take("lr_scheduler", text, "constant")
    if schedule not in SCHEDULES:
        draft.drop("lr_scheduler", schedule, "the rate is left constant")
    elif schedule == "constant":
        draft.discard("lr_warmup_steps", "FastVideo's constant schedule ignores it")
    else:
        draft.put("roles.student.schedule", SCHEDULES[schedule])
        _every(draft, "lr_warmup_steps", "roles.student.warmup", interval)
    if draft.take("enable_gradient_checkpointing_type", text, None):
        for key in keys("recompute_every"):
            draft.put(key, 1)


def _fine_tuning(draft: Draft) -> None:
    draft.put("plugins.flow_matching.shift", 1.0)
    draft.notes.append(
        "FastVideo fine-tunes at shift 1, whatever flow_shift is; so does this recipe"
    )
    draft.carry("weighting_scheme", text, "plugins.flow_matching.timesteps")
    for name in ("logit_mean", "logit_std", "mode_scale"):
        draft.carry(name, number, f"plugins.flow_matching.{name}")
    draft.put("plugins.sampler.solver", "euler")
    draft.put("plugins.sampler.steps", 50)
    draft.carry("validation_guidance_scale", number, "plugins.sampler.guidance", default=5.0)
    draft.discard("ema_start_step ema_decay use_ema", "FastVideo's fine-tuning keeps no average")


def _distillation(draft: Draft, interval: int) -> None:
    draft.put("run.critic_updates", interval)
    draft.notes.append(
        f"a step here is one student update, so step counts are divided by {interval}"
    )
    draft.carry("real_score_model_path", text, "plugins.wan.roles.teacher.model")
    draft.carry("fake_score_model_path", text, "plugins.wan.roles.critic.model")
    if rate := draft.take("fake_score_learning_rate", number, 0):
        draft.put("roles.critic.lr", rate)
    draft.carry("fake_score_betas", numbers, "roles.critic.betas")
    draft.carry("dmd_denoising_steps", numbers, "plugins.sampler.steps", default=[1000, 757, 522])
    shift = draft.tables["plugins"]["sampler"]["shift"]
    if not draft.take("warp_denoising_step", switch, False):
        draft.put("plugins.sampler.shift", 1.0)
    simulates = draft.take("simulate_generator_forward", switch, False)
    draft.put("plugins.rollout.start", "noise" if simulates else "data")
    draft.put("plugins.dmd.shift", shift)
    draft.put("plugins.dmd.guidance", draft.take("real_score_guidance_scale", number, 3.5) + 1)
    draft.notes.append("guidance is uncond + w·(cond − uncond) here, so it is 1 above FastVideo's")
    for end, default in (("min", 0.2), ("max", 0.98)):
        ratio = draft.take(f"{end}_timestep_ratio", number, default)
        draft.put(f"plugins.dmd.{end}_timestep", round(1000 * ratio, 6))
    draft.carry("ema_decay", number, "plugins.ema.decay", default=0.999)
    _every(draft, "ema_start_step", "plugins.ema.start", interval)
    draft.discard("validation_guidance_scale", "a distilled student takes no guidance")


def _self_forcing(draft: Draft, frames: int) -> None:
    draft.put("plugins.rollout.start", "noise")
    draft.carry("num_frame_per_block", count, "plugins.sampler.chunk_frames", default=3)
    draft.carry("context_noise", number, "plugins.sampler.context_noise")
    if draft.take("last_step_only", switch, False):
        steps = draft.tables["plugins"]["sampler"]["steps"]
        draft.put("plugins.rollout.exit_step", len(steps) - 1)
    draft.expect("same_step_across_blocks", switch, True, "all chunks share one exit", False)
    draft.expect("independent_first_frame", switch, False, "all chunks have the same length", False)
    last = draft.take("gradient_mask_last_n_frames", count, 21)
    if draft.take("enable_gradient_masking", switch, True) and 4 * last < frames:
        draft.drop("gradient_mask_last_n_frames", last, "every frame gets gradient")


def _lora(draft: Draft) -> None:
    if not draft.take("lora_training", switch, False):
        draft.discard("lora_rank lora_alpha", "it has no effect without lora_training")
        return
    draft.put("plugins.lora", {})
    draft.carry("lora_rank", count, "plugins.lora.rank")
    draft.carry("lora_alpha", number, "plugins.lora.alpha")


def _data(draft: Draft) -> None:
    given = draft.take("data_path", text, None)
    if not given:
        draft.notes.append("set plugins.parquet.path: the script does not say where the data is")
    folders, weights = [], []
    for part in (given or "data").split(","):
        if weighted := re.fullmatch(r"(.*):(\d{1,6})", part.strip(), re.DOTALL):
            folders.append(weighted[1])
            weights.append(int(weighted[2]))
        else:
            folders.append(part.strip())
            weights.append(1)
    draft.put("plugins.parquet.path", folders[0] if len(folders) == 1 else folders)
    if any(weight != 1 for weight in weights):
        draft.put("plugins.parquet.weights", weights)
    draft.carry("training_cfg_rate", number, "plugins.parquet.caption_dropout")


def _sparsity(draft: Draft, script: Script, interval: int, distils: bool) -> None:
    if script.variables.get("FASTVIDEO_ATTENTION_BACKEND") != ["VIDEO_SPARSE_ATTN"]:
        why = "it has no effect unless FASTVIDEO_ATTENTION_BACKEND is VIDEO_SPARSE_ATTN"
        draft.discard("VSA_sparsity VSA_decay_rate VSA_decay_interval_steps", why)
        return
    draft.carry("VSA_sparsity", number, "plugins.vsa.sparsity", default=0.0)
    every = draft.take("VSA_decay_interval_steps", integer, 1)
    if distils and every <= 1:
        draft.discard("VSA_decay_rate", "FastVideo's DMD has no ramp at an interval of 1")
        return
    draft.carry("VSA_decay_rate", number, "plugins.vsa.rate", default=0.01)
    draft.put("plugins.vsa.interval", max(1, math.ceil(every / interval)))


def _observers(draft: Draft, interval: int) -> None:
    _every(draft, "training_state_checkpointing_steps", "checkpoint.every", interval)
    _every(draft, "weight_only_checkpointing_steps", "checkpoint.weights_every", interval)
    for name in ("jsonl", "perf", "watchdog"):
        draft.put(f"plugins.{name}", {})
    if project := draft.take("tracker_project_name", text, None):
        draft.put("plugins.wandb.project", project)
        draft.carry("wandb_run_name", text, "plugins.wandb.name")
        draft.notes.append("wandb stays offline until you set plugins.wandb.mode = 'online'")


def _validation(draft: Draft, interval: int, distils: bool) -> None:
    path = None
    if draft.take("log_validation", switch, False):
        path = draft.take("validation_dataset_file", text, None)
    if not path:
        names = "validation_dataset_file validation_steps validation_sampling_steps"
        draft.discard(names, "validation is off")
        return
    draft.put("plugins.validation", {"path": path, "seeds": [0]})
    _every(draft, "validation_steps", "plugins.validation.every", interval)
    draft.carry("validation_sampling_steps", numbers, "plugins.validation.steps")
    if distils:
        averaged = draft.take("use_ema", switch, False)
        draft.put("plugins.validation.weights", "ema" if averaged else "raw")
