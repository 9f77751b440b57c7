"""Translates the flags of a FastVideo launch script."""

import math
import re
from typing import Any

from fvtrain_plugins.importing import common, roles
from fvtrain_plugins.importing.detection import training_launch
from fvtrain_plugins.importing.draft import Draft, Unresolved
from fvtrain_plugins.importing.presets import THREE_STEPS, Preset, preset_of
from fvtrain_plugins.importing.readers import count, integer, number, numbers, switch, text
from fvtrain_plugins.importing.schedules import Schedules
from fvtrain_plugins.importing.shell import Script

BACKEND = "FASTVIDEO_ATTENTION_BACKEND"
NO_EFFECT = """mixed_precision master_weight_type checkpoints_total_limit train_sp_batch_size
multi_phased_distill_schedule not_apply_cfg_solver num_frames tp_size generator_model_path
dit_model_name_or_path cache_dir num_euler_timesteps num_train_epochs scale_lr logging_dir
validation_preprocessed_path enable_gradient_masking gradient_mask_last_n_frames
weighting_scheme logit_mean logit_std mode_scale precondition_outputs"""
LAUNCHER_FLAGS = "master_addr master_port node_rank rdzv_backend rdzv_endpoint rdzv_id"
DEFAULT_BETAS = [0.9, 0.999]
SCORED_FRAMES = 21  # the latent frames at the end of a self-forcing rollout
_PROGRAM = re.compile(r"pipeline(\.py)?$")


def translate(source: str, name: str) -> Draft:
    script = Script(source, name)
    program, launch = training_launch(script)
    draft = Draft(name, _flags(launch))
    causal, is_distillation = "self_forcing" in program, "distill" in program
    trained_roles = ["student", "critic"] if is_distillation else ["student"]
    interval_key = "dfake_gen_update_ratio" if causal else "generator_update_interval"
    interval = draft.take(interval_key, count, 5) if is_distillation else 1
    preset = _models(draft, is_distillation)
    _video(draft)
    if "_i2v_" in program:
        draft.put("plugins.wan.images", "first")
    micro_batch = draft.take("train_batch_size", count, 1)
    accumulation = draft.take("gradient_accumulation_steps", count, 1)
    common.put_layout(draft, "", _launched_ranks(draft), micro_batch, accumulation)
    draft.copy("seed", integer, "run.seed", default=42)
    total = common.put_steps(draft, "max_train_steps", interval)
    _optimizers(draft, trained_roles)
    schedules = Schedules(draft, "", total, warmup=10)
    # Plain DMD moves the student's schedule on at every step, and self-forcing at its updates.
    schedules.put("student", "lr_scheduler", pace=1 if causal else interval)
    if is_distillation:
        schedules.put("critic", "fake_score_lr_scheduler")
        _distillation(draft, preset, interval)
    else:
        _fine_tuning(draft, preset)
    if causal:
        _self_forcing(draft)
    roles.allow_bidirectional_start(draft)
    common.put_negative_prompt(draft, preset)
    _lora(draft, trained_roles)
    common.put_data(draft, "data_path")
    draft.copy("training_cfg_rate", number, "plugins.parquet.caption_dropout")
    _sparsity(draft, script, interval, is_distillation)
    _observers(draft, interval)
    _validation(draft, interval, is_distillation)
    _remaining_settings(draft)
    _environment(draft, script)
    return draft


def _remaining_settings(draft: Draft) -> None:
    draft.ignore(NO_EFFECT, "it has no effect in FastVideo")
    draft.ignore("output_dir", "pass it to fvtrain as --output")
    draft.ignore("dataloader_num_workers", "data is read ahead by one thread")
    draft.ignore("log_visualization visualization_steps", "only validation makes videos")
    draft.ignore(LAUNCHER_FLAGS, "the launcher's")
    draft.expect("resume_from_checkpoint", text, "", common.NO_RESUME, "")
    draft.expect("dit_precision", text, "fp32", "master weights are always fp32", "fp32")
    draft.expect("inference_mode", switch, False, "this is a trainer", False)


def _environment(draft: Draft, script: Script) -> None:
    """Report the exported variables. Only the back end's value is shown: others may be secrets."""
    others = []
    for name in sorted(script.exported):
        if name == BACKEND and "vsa" not in draft.tables["plugins"]:
            reason = "attention is dense, with the kernel of plugins.wan.attention"
            if (backend := " ".join(script.variables.get(name, ()))) not in common.DENSE_BACKENDS:
                draft.drop(name, backend, reason)
        elif name.startswith("FASTVIDEO_") and name != BACKEND:
            draft.drop(name, "(not shown)", "it may change training, and only FastVideo reads it")
        elif name != BACKEND:
            others.append(name)
    if others:
        draft.ignored[f"environment {', '.join(others)}"] = "set what you need where you launch"


def _flags(words: list[str]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    open_flag = None  # the flag that the next word would be the value of
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            if equals:
                flags[name] = Unresolved(value) if isinstance(word, Unresolved) else value
                open_flag = None
            else:
                flags[name] = True
                open_flag = name
        elif open_flag and not _PROGRAM.search(word):
            if open_flag == "lora_target_modules" and not word.startswith("-"):  # it takes several
                earlier = flags[open_flag]
                flags[open_flag] = [*earlier, word] if isinstance(earlier, list) else [word]
            else:
                flags[open_flag], open_flag = word, None
        elif isinstance(word, Unresolved):
            flags[word] = word  # it may stand for any flags
    return flags


def _models(draft: Draft, is_distillation: bool) -> Preset:
    pipeline = draft.take("model_path", text, None)
    student = draft.take("pretrained_model_name_or_path", text, pipeline)
    if student is None:
        draft.require("set plugins.wan.model: the script does not say which model it trains")
        student = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    models = {"student": student}
    if is_distillation:
        models["teacher"] = draft.take("real_score_model_path", text, student)
        models["critic"] = draft.take("fake_score_model_path", text, student)
    roles.put_models(draft, student, models)
    low_noise_key = "init_weights_from_safetensors_2"
    if weights := draft.take("init_weights_from_safetensors", text, None):
        roles.put_weights(draft, "student", weights)
    if roles.has_experts(draft, "student") and (weights := draft.take(low_noise_key, text, None)):
        roles.put_weights(draft, "student", weights, side="low")
    draft.ignore(low_noise_key, "the student has no second expert")
    # model_path decides the timesteps, and the student's own name how it is guided.
    timing = preset_of(draft, pipeline or student)
    return preset_of(draft, student)._replace(shift=timing.shift, steps=timing.steps)


def _video(draft: Draft) -> None:
    draft.copy("num_height", count, "plugins.wan.height")
    draft.copy("num_width", count, "plugins.wan.width")
    draft.put("plugins.wan.frames", common.video_frames(draft.take("num_latent_t", count, 21)))


def _launched_ranks(draft: Draft) -> int | None:
    """Return nodes × GPUs, if the script gives torchrun plain numbers for them."""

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


def _optimizers(draft: Draft, trained_roles: list[str]) -> None:
    role_options = common.take_learning_rate(draft, "learning_rate") | {
        "weight_decay": draft.take("weight_decay", number, 0.0),
        "clip": draft.take("max_grad_norm", number, 0.0),
    }
    if draft.take("enable_gradient_checkpointing_type", text, None):
        role_options["recompute_every"] = 1
    for role in trained_roles:
        draft.put(f"roles.{role}", dict(role_options))
    betas = draft.take("betas", numbers, DEFAULT_BETAS)
    draft.put("roles.student.betas", betas)
    if betas != DEFAULT_BETAS and roles.has_experts(draft, "student"):
        draft.put("roles.student_low.betas", DEFAULT_BETAS)
        draft.note("as in FastVideo, betas does not reach the student's low-noise expert")
    if "critic" in trained_roles:
        draft.copy("fake_score_betas", numbers, "roles.critic.betas", default=DEFAULT_BETAS)
        if rate := draft.take("fake_score_learning_rate", number, 0):
            draft.put("roles.critic.lr", rate)


def _fine_tuning(draft: Draft, preset: Preset) -> None:
    shift = draft.take("flow_shift", number, preset.shift)
    common.put_multistep_sampler(draft, preset, shift, "validation_guidance_scale")
    draft.put("plugins.flow_matching.shift", 1.0)
    draft.note("FastVideo fine-tunes at shift 1, whatever flow_shift is; so does this recipe")
    common.put_timestep_distribution(draft, "", mode_scale=1.29)
    if draft.take("precondition_outputs", switch, False):
        draft.put("plugins.flow_matching.target", "x0")
    draft.ignore("ema_start_step ema_decay use_ema", "FastVideo's fine-tuning keeps no average")


def _distillation(draft: Draft, preset: Preset, interval: int) -> None:
    draft.put("run.critic_updates", interval)
    name = "dmd_denoising_steps"
    if name not in draft.unused and preset.steps is None:
        draft.require(f"set plugins.sampler.steps: neither the script nor its model has {name}")
    steps = common.take_timesteps(draft, name, preset.steps or THREE_STEPS)
    shift = draft.take("flow_shift", number, preset.shift)
    warp = shift if draft.take("warp_denoising_step", switch, False) else 1.0
    draft.put("plugins.sampler", {"steps": steps, "shift": warp})
    simulates = draft.take("simulate_generator_forward", switch, False)
    draft.put("plugins.rollout.start", "noise" if simulates else "data")
    draft.put("plugins.dmd.shift", shift)
    draft.put("plugins.dmd.guidance", draft.take("real_score_guidance_scale", number, 3.5) + 1)
    draft.note("guidance is uncond + w·(cond − uncond) here, so it is 1 above FastVideo's")
    common.put_score_range(draft, "", 0.2, 0.98)
    if (decay := draft.take("ema_decay", number, 0.999)) > 0:
        draft.put("plugins.ema.decay", decay)
        common.put_count(draft, "ema_start_step", "plugins.ema.start", interval)
    draft.ignore("ema_start_step", "there is no average")
    draft.ignore("validation_guidance_scale", "a distilled student takes no guidance")


def _self_forcing(draft: Draft) -> None:
    draft.put("plugins.rollout.start", "noise")
    draft.copy("num_frame_per_block", count, "plugins.sampler.chunk_frames", default=3)
    draft.copy("context_noise", number, "plugins.sampler.context_noise")
    common.put_exit_step(draft, "")
    draft.expect("independent_first_frame", switch, False, "all chunks have the same length", False)
    causal = "CausalWanTransformer3DModel"
    draft.expect("override_transformer_cls_name", text, causal, "the student is causal", causal)
    wan = draft.tables["plugins"]["wan"]
    if (frames := common.latent_frames(wan["frames"])) > SCORED_FRAMES:
        reason = f"rollouts have only the {SCORED_FRAMES} frames that are scored; see long_tuning"
        draft.drop("num_latent_t", frames, reason)
        wan["frames"] = common.video_frames(SCORED_FRAMES)
    common.fit_to_chunks(draft, "num_latent_t")


def _lora(draft: Draft, trained_roles: list[str]) -> None:
    if not draft.take("lora_training", switch, False):
        reason = "it has no effect without lora_training"
        draft.ignore("lora_rank lora_alpha lora_target_modules", reason)
        return
    rank = draft.take("lora_rank", count, 32)
    alpha = draft.take("lora_alpha", number, rank)
    options = roles.lora_options(draft, rank, alpha, "lora_target_modules")
    draft.put("plugins.lora", {"roles": trained_roles} | options)


def _sparsity(draft: Draft, script: Script, interval: int, is_distillation: bool) -> None:
    if script.variables.get(BACKEND) != ["VIDEO_SPARSE_ATTN"]:
        reason = "it has no effect unless FASTVIDEO_ATTENTION_BACKEND is VIDEO_SPARSE_ATTN"
        draft.ignore("VSA_sparsity VSA_decay_rate VSA_decay_interval_steps", reason)
        return
    target = draft.take("VSA_sparsity", number, 0.0)
    draft.put("plugins.vsa.sparsity", target)
    every = max(1, draft.take("VSA_decay_interval_steps", integer, 1))
    if is_distillation and every == 1:
        draft.ignore("VSA_decay_rate", "FastVideo's DMD has no ramp at an interval of 1")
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
    common.put_count(draft, "training_state_checkpointing_steps", "checkpoint.every", interval)
    common.put_count(draft, "weight_only_checkpointing_steps", "checkpoint.weights_every", interval)
    draft.put("checkpoint.keep", common.ALL_CHECKPOINTS)
    common.put_default_observers(draft)
    if project := draft.take("tracker_project_name", text, None):
        draft.put("plugins.wandb.project", project)
        draft.copy("wandb_run_name", text, "plugins.wandb.name")
        draft.note("wandb stays offline until you set plugins.wandb.mode = 'online'")


def _validation(draft: Draft, interval: int, is_distillation: bool) -> None:
    path = None
    if draft.take("log_validation", switch, False):
        path = draft.take("validation_dataset_file", text, None)
    if not path:
        names = "validation_dataset_file validation_steps validation_sampling_steps use_ema"
        draft.ignore(names, "validation is off")
        return
    draft.put("plugins.validation", {"path": path, "seeds": [0]})
    common.put_count(draft, "validation_steps", "plugins.validation.every", interval)
    if not is_distillation:
        draft.copy("validation_sampling_steps", numbers, "plugins.validation.steps")
    else:
        draft.ignore("validation_sampling_steps", "a distilled student takes its own steps")
        uses_ema = draft.take("use_ema", switch, False)
        draft.put("plugins.validation.weights", "ema" if uses_ema else "raw")
