"""Translates the flags of a FastVideo launch script."""

import math
import re
from typing import Any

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
from fvtrain_plugins.importing.recognition import MARKERS, training_launch
from fvtrain_plugins.importing.shared import (
    SCHEDULES,
    preset_shift,
    put_data,
    put_every,
    put_layout,
    put_model,
    put_usual_observers,
)
from fvtrain_plugins.importing.shell import Script

__all__ = ["MARKERS", "SCHEDULES", "translate"]

BACKEND = "FASTVIDEO_ATTENTION_BACKEND"
NO_EFFECT = """mixed_precision master_weight_type checkpoints_total_limit train_sp_batch_size
multi_phased_distill_schedule not_apply_cfg_solver num_frames tp_size"""
_PROGRAM = re.compile(r"pipeline(\.py)?$")


def translate(source: str, name: str) -> Draft:
    script = Script(source, name)
    program, launch = training_launch(script)
    draft = Draft(name, _flags(launch))
    causal = "self_forcing" in program
    distils = "distill" in program or "real_score_model_path" in draft.unused
    learners = ["student", "critic"] if distils else ["student"]
    ratio = "dfake_gen_update_ratio" if causal else "generator_update_interval"
    interval = draft.take(ratio, count, 5) if distils else 1
    frames = _model(draft)
    if "_i2v_" in program:
        draft.put("plugins.wan.images", "first")
    micro = draft.take("train_batch_size", count, 1)
    accumulation = draft.take("gradient_accumulation_steps", count, 1)
    put_layout(draft, "", _launched_ranks(draft), micro, accumulation)
    _optimizers(draft, learners, interval)
    if distils:
        _distillation(draft, interval)
    else:
        _fine_tuning(draft)
    if causal:
        _self_forcing(draft, frames)
    _lora(draft)
    put_data(draft, "data_path")
    draft.carry("training_cfg_rate", number, "plugins.parquet.caption_dropout")
    _sparsity(draft, script, interval, distils)
    _observers(draft, interval)
    _validation(draft, interval, distils)
    draft.put("plugins.wan.frames", frames)
    _leftovers(draft)
    _environment(draft, script)
    return draft


def _leftovers(draft: Draft) -> None:
    draft.discard(NO_EFFECT, "it has no effect in FastVideo")
    draft.discard("output_dir", "pass it to fvtrain as --output")
    draft.discard("dataloader_num_workers", "data is read ahead by one thread")
    draft.discard(
        "master_addr master_port node_rank rdzv_backend rdzv_endpoint rdzv_id", "the launcher's"
    )
    draft.expect("dit_precision", text, "fp32", "master weights are always fp32", "fp32")
    draft.expect("inference_mode", switch, False, "this is a trainer", False)


def _environment(draft: Draft, script: Script) -> None:
    """Only the back end's value is shown, as others may be keys."""
    others = []
    for name in sorted(script.exported):
        if name == BACKEND and "vsa" not in draft.tables["plugins"]:
            why = "attention is dense, with the kernel of plugins.wan.attention"
            draft.drop(name, " ".join(script.variables.get(name, ())), why)
        elif name.startswith("FASTVIDEO_") and name != BACKEND:
            draft.drop(name, "(not shown)", "it may change training, and only FastVideo reads it")
        elif name != BACKEND:
            others.append(name)
    if others:
        draft.dropped[f"environment {', '.join(others)}"] = "set what you need where you launch"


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


def _model(draft: Draft) -> int:
    pipeline = draft.take("model_path", text, None)
    student = draft.take("pretrained_model_name_or_path", text, pipeline)
    student = draft.take("generator_model_path", text, student)
    if student is None:
        draft.notes.append("set plugins.wan.model: the script does not say which model it trains")
    model = pipeline or student or "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    put_model(draft, model)
    if student and student != model:
        draft.put("plugins.wan.roles.student.model", student)
    draft.carry("init_weights_from_safetensors", text, "plugins.wan.roles.student.weights")
    draft.carry("flow_shift", number, "plugins.sampler.shift", default=preset_shift(model))
    draft.carry("num_height", count, "plugins.wan.height")
    draft.carry("num_width", count, "plugins.wan.width")
    draft.carry("seed", integer, "run.seed", default=42)
    latent_frames: int = draft.take("num_latent_t", count, 21)
    return 4 * (latent_frames - 1) + 1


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


def _optimizers(draft: Draft, learners: list[str], interval: int) -> None:
    def keys(key: str) -> list[str]:
        return [f"roles.{role}.{key}" for role in learners]

    put_every(draft, "max_train_steps", "run.steps", interval)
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
        put_every(draft, "lr_warmup_steps", "roles.student.warmup", interval)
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
    put_every(draft, "ema_start_step", "plugins.ema.start", interval)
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


def _sparsity(draft: Draft, script: Script, interval: int, distils: bool) -> None:
    if script.variables.get(BACKEND) != ["VIDEO_SPARSE_ATTN"]:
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
    put_every(draft, "training_state_checkpointing_steps", "checkpoint.every", interval)
    put_every(draft, "weight_only_checkpointing_steps", "checkpoint.weights_every", interval)
    put_usual_observers(draft)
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
    put_every(draft, "validation_steps", "plugins.validation.every", interval)
    draft.carry("validation_sampling_steps", numbers, "plugins.validation.steps")
    if distils:
        averaged = draft.take("use_ema", switch, False)
        draft.put("plugins.validation.weights", "ema" if averaged else "raw")
