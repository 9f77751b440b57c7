"""Translates the flags of a FastVideo launch script."""

import math
import re
from typing import Any

from fvtrain_plugins.importing import shared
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
from fvtrain_plugins.importing.models import (
    allow_bidirectional_start,
    has_experts,
    lora_options,
    put_models,
    put_weights,
)
from fvtrain_plugins.importing.presets import THREE_STEPS, Preset, preset_of
from fvtrain_plugins.importing.recognition import training_launch
from fvtrain_plugins.importing.schedules import Schedules
from fvtrain_plugins.importing.shared import put_every
from fvtrain_plugins.importing.shell import Script

BACKEND = "FASTVIDEO_ATTENTION_BACKEND"
DENSE_BACKENDS = ("FLASH_ATTN", "TORCH_SDPA")
NO_EFFECT = """mixed_precision master_weight_type checkpoints_total_limit train_sp_batch_size
multi_phased_distill_schedule not_apply_cfg_solver num_frames tp_size generator_model_path
dit_model_name_or_path cache_dir num_euler_timesteps num_train_epochs scale_lr logging_dir
validation_preprocessed_path enable_gradient_masking gradient_mask_last_n_frames
weighting_scheme logit_mean logit_std mode_scale precondition_outputs"""
USUAL_BETAS = [0.9, 0.999]
SCORED_FRAMES = 21  # the latent frames at the end of a self-forcing rollout
_PROGRAM = re.compile(r"pipeline(\.py)?$")


def translate(source: str, name: str) -> Draft:
    script = Script(source, name)
    program, launch = training_launch(script)
    draft = Draft(name, _flags(launch))
    causal, distils = "self_forcing" in program, "distill" in program
    learners = ["student", "critic"] if distils else ["student"]
    ratio = "dfake_gen_update_ratio" if causal else "generator_update_interval"
    interval = draft.take(ratio, count, 5) if distils else 1
    preset = _models(draft, distils)
    _video(draft)
    if "_i2v_" in program:
        draft.put("plugins.wan.images", "first")
    micro = draft.take("train_batch_size", count, 1)
    accumulation = draft.take("gradient_accumulation_steps", count, 1)
    shared.put_layout(draft, "", _launched_ranks(draft), micro, accumulation)
    draft.carry("seed", integer, "run.seed", default=42)
    total = shared.put_steps(draft, "max_train_steps", interval)
    _optimizers(draft, learners)
    schedules = Schedules(draft, "", total, warmup=10)
    # Plain DMD moves the student's schedule on at every step, and self-forcing at its updates.
    schedules.put("student", "lr_scheduler", pace=1 if causal else interval)
    if distils:
        schedules.put("critic", "fake_score_lr_scheduler")
        _distillation(draft, preset, interval)
    else:
        _fine_tuning(draft, preset)
    if causal:
        _self_forcing(draft)
    allow_bidirectional_start(draft)
    shared.put_negative_prompt(draft, preset)
    _lora(draft, learners)
    shared.put_data(draft, "data_path")
    draft.carry("training_cfg_rate", number, "plugins.parquet.caption_dropout")
    _sparsity(draft, script, interval, distils)
    _observers(draft, interval)
    _validation(draft, interval, distils)
    _leftovers(draft)
    _environment(draft, script)
    return draft


def _leftovers(draft: Draft) -> None:
    draft.discard(NO_EFFECT, "it has no effect in FastVideo")
    draft.discard("output_dir", "pass it to fvtrain as --output")
    draft.discard("dataloader_num_workers", "data is read ahead by one thread")
    draft.discard("log_visualization visualization_steps", "only validation makes videos")
    draft.discard(
        "master_addr master_port node_rank rdzv_backend rdzv_endpoint rdzv_id", "the launcher's"
    )
    why = "FastVideo's optimizer state is not read; name the weights in plugins.wan.roles"
    draft.expect("resume_from_checkpoint", text, "", why, "")
    draft.expect("dit_precision", text, "fp32", "master weights are always fp32", "fp32")
    draft.expect("inference_mode", switch, False, "this is a trainer", False)


def _environment(draft: Draft, script: Script) -> None:
    """Only the back end's value is shown, as others may be keys."""
    others = []
    for name in sorted(script.exported):
        if name == BACKEND and "vsa" not in draft.tables["plugins"]:
            why = "attention is dense, with the kernel of plugins.wan.attention"
            if (backend := " ".join(script.variables.get(name, ()))) not in DENSE_BACKENDS:
                draft.drop(name, backend, why)
        elif name.startswith("FASTVIDEO_") and name != BACKEND:
            draft.drop(name, "(not shown)", "it may change training, and only FastVideo reads it")
        elif name != BACKEND:
            others.append(name)
    if others:
        draft.discarded[f"environment {', '.join(others)}"] = "set what you need where you launch"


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
            if waiting == "lora_target_modules" and not word.startswith("-"):  # it takes several
                earlier = flags[waiting]
                flags[waiting] = [*earlier, word] if isinstance(earlier, list) else [word]
            else:
                flags[waiting], waiting = word, None
        elif isinstance(word, Unresolved):
            flags[word] = word  # it may stand for any flags
    return flags


def _models(draft: Draft, distils: bool) -> Preset:
    named = draft.take("model_path", text, None)
    student = draft.take("pretrained_model_name_or_path", text, named)
    if student is None:
        draft.needs.append("set plugins.wan.model: the script does not say which model it trains")
        student = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    models = {"student": student}
    if distils:
        models["teacher"] = draft.take("real_score_model_path", text, student)
        models["critic"] = draft.take("fake_score_model_path", text, student)
    put_models(draft, student, models)
    second = "init_weights_from_safetensors_2"
    if weights := draft.take("init_weights_from_safetensors", text, None):
        put_weights(draft, "student", weights)
    if has_experts(draft, "student") and (weights := draft.take(second, text, None)):
        put_weights(draft, "student", weights, side="low")
    draft.discard(second, "the student has no second expert")
    # model_path decides the timesteps, and the student's own name how it is guided.
    of_pipeline = preset_of(draft, named or student)
    return preset_of(draft, student)._replace(shift=of_pipeline.shift, steps=of_pipeline.steps)


def _video(draft: Draft) -> None:
    draft.carry("num_height", count, "plugins.wan.height")
    draft.carry("num_width", count, "plugins.wan.width")
    draft.put("plugins.wan.frames", 4 * (draft.take("num_latent_t", count, 21) - 1) + 1)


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


def _optimizers(draft: Draft, learners: list[str]) -> None:
    common = shared.take_rate(draft, "learning_rate") | {
        "weight_decay": draft.take("weight_decay", number, 0.0),
        "clip": draft.take("max_grad_norm", number, 0.0),
    }
    if draft.take("enable_gradient_checkpointing_type", text, None):
        common["recompute_every"] = 1
    for role in learners:
        draft.put(f"roles.{role}", dict(common))
    betas = draft.take("betas", numbers, USUAL_BETAS)
    draft.put("roles.student.betas", betas)
    if betas != USUAL_BETAS and has_experts(draft, "student"):
        draft.put("roles.student_low.betas", USUAL_BETAS)
        draft.note("as in FastVideo, betas does not reach the student's low-noise expert")
    if "critic" in learners:
        draft.carry("fake_score_betas", numbers, "roles.critic.betas", default=USUAL_BETAS)
        if rate := draft.take("fake_score_learning_rate", number, 0):
            draft.put("roles.critic.lr", rate)


def _fine_tuning(draft: Draft, preset: Preset) -> None:
    shift = draft.take("flow_shift", number, preset.shift)
    shared.put_many_steps(draft, preset, shift, "validation_guidance_scale")
    draft.put("plugins.flow_matching.shift", 1.0)
    draft.note("FastVideo fine-tunes at shift 1, whatever flow_shift is; so does this recipe")
    shared.put_timestep_draw(draft, "", mode_scale=1.29)
    if draft.take("precondition_outputs", switch, False):
        draft.put("plugins.flow_matching.target", "x0")
    draft.discard("ema_start_step ema_decay use_ema", "FastVideo's fine-tuning keeps no average")


def _distillation(draft: Draft, preset: Preset, interval: int) -> None:
    draft.put("run.critic_updates", interval)
    name = "dmd_denoising_steps"
    if name not in draft.unused and preset.steps is None:
        draft.needs.append(
            f"set plugins.sampler.steps: neither the script nor its model has {name}"
        )
    steps = draft.take(name, numbers, list(preset.steps or THREE_STEPS))
    shift = draft.take("flow_shift", number, preset.shift)
    warp = shift if draft.take("warp_denoising_step", switch, False) else 1.0
    draft.put("plugins.sampler", {"steps": shared.from_noise(draft, name, steps), "shift": warp})
    simulates = draft.take("simulate_generator_forward", switch, False)
    draft.put("plugins.rollout.start", "noise" if simulates else "data")
    draft.put("plugins.dmd.shift", shift)
    draft.put("plugins.dmd.guidance", draft.take("real_score_guidance_scale", number, 3.5) + 1)
    draft.note("guidance is uncond + w·(cond − uncond) here, so it is 1 above FastVideo's")
    shared.put_score_range(draft, "", 0.2, 0.98)
    if (decay := draft.take("ema_decay", number, 0.999)) > 0:
        draft.put("plugins.ema.decay", decay)
        put_every(draft, "ema_start_step", "plugins.ema.start", interval)
    draft.discard("ema_start_step", "there is no average")
    draft.discard("validation_guidance_scale", "a distilled student takes no guidance")


def _self_forcing(draft: Draft) -> None:
    draft.put("plugins.rollout.start", "noise")
    draft.carry("num_frame_per_block", count, "plugins.sampler.chunk_frames", default=3)
    draft.carry("context_noise", number, "plugins.sampler.context_noise")
    wan, sampler = (draft.tables["plugins"][table] for table in ("wan", "sampler"))
    if draft.take("last_step_only", switch, False):
        draft.put("plugins.rollout.exit_step", len(sampler["steps"]) - 1)
        draft.discard("same_step_across_blocks", "every chunk exits at the last step")
    else:
        draft.expect("same_step_across_blocks", switch, True, "all chunks share one exit", False)
    draft.expect("independent_first_frame", switch, False, "all chunks have the same length", False)
    causal = "CausalWanTransformer3DModel"
    draft.expect("override_transformer_cls_name", text, causal, "the student is causal", causal)
    if (frames := (wan["frames"] - 1) // 4 + 1) > SCORED_FRAMES:
        why = f"rollouts have only the {SCORED_FRAMES} frames that are scored; see long_tuning"
        draft.drop("num_latent_t", frames, why)
        wan["frames"] = 4 * (SCORED_FRAMES - 1) + 1
    shared.fit_to_chunks(draft, "num_latent_t")


def _lora(draft: Draft, learners: list[str]) -> None:
    if not draft.take("lora_training", switch, False):
        why = "it has no effect without lora_training"
        draft.discard("lora_rank lora_alpha lora_target_modules", why)
        return
    rank = draft.take("lora_rank", count, 32)
    alpha = draft.take("lora_alpha", number, rank)
    options = lora_options(draft, rank, alpha, "lora_target_modules")
    draft.put("plugins.lora", {"roles": learners} | options)


def _sparsity(draft: Draft, script: Script, interval: int, distils: bool) -> None:
    if script.variables.get(BACKEND) != ["VIDEO_SPARSE_ATTN"]:
        why = "it has no effect unless FASTVIDEO_ATTENTION_BACKEND is VIDEO_SPARSE_ATTN"
        draft.discard("VSA_sparsity VSA_decay_rate VSA_decay_interval_steps", why)
        return
    target = draft.take("VSA_sparsity", number, 0.0)
    draft.put("plugins.vsa.sparsity", target)
    every = max(1, draft.take("VSA_decay_interval_steps", integer, 1))
    if distils and every == 1:
        draft.discard("VSA_decay_rate", "FastVideo's DMD has no ramp at an interval of 1")
        return
    if (rate := draft.take("VSA_decay_rate", number, 0.01)) <= 0:
        return
    if (reached := round(target // rate * rate, 12)) != target:
        draft.put("plugins.vsa.sparsity", reached)
        draft.note(f"FastVideo's ramp stops at a sparsity of {reached}, and so does this one")
    steps = math.ceil(every / interval)
    draft.put("plugins.vsa.interval", steps)
    draft.put("plugins.vsa.rate", rise := round(rate * steps * interval / every, 12))
    if round(rise * (draft.tables["run"].get("steps", 0) // steps), 12) < reached:
        draft.put("plugins.vsa.allow_unfinished_ramp", True)
        draft.note("as in the source, the run ends before its ramp of sparsity does")


def _observers(draft: Draft, interval: int) -> None:
    put_every(draft, "training_state_checkpointing_steps", "checkpoint.every", interval)
    put_every(draft, "weight_only_checkpointing_steps", "checkpoint.weights_every", interval)
    draft.put("checkpoint.keep", shared.ALL_CHECKPOINTS)
    shared.put_usual_observers(draft)
    if project := draft.take("tracker_project_name", text, None):
        draft.put("plugins.wandb.project", project)
        draft.carry("wandb_run_name", text, "plugins.wandb.name")
        draft.note("wandb stays offline until you set plugins.wandb.mode = 'online'")


def _validation(draft: Draft, interval: int, distils: bool) -> None:
    path = None
    if draft.take("log_validation", switch, False):
        path = draft.take("validation_dataset_file", text, None)
    if not path:
        names = "validation_dataset_file validation_steps validation_sampling_steps use_ema"
        draft.discard(names, "validation is off")
        return
    draft.put("plugins.validation", {"path": path, "seeds": [0]})
    put_every(draft, "validation_steps", "plugins.validation.every", interval)
    if not distils:
        draft.carry("validation_sampling_steps", numbers, "plugins.validation.steps")
    else:
        draft.discard("validation_sampling_steps", "a distilled student takes its own steps")
        averaged = draft.take("use_ema", switch, False)
        draft.put("plugins.validation.weights", "ema" if averaged else "raw")
