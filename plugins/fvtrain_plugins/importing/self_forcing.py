"""Translates a Self-Forcing YAML config. Where it is silent, that project's defaults apply."""

import math
from typing import Any

from fvtrain import UsageError
from fvtrain.errors import listed
from fvtrain_plugins.importing.common import put_default_observers, take_timesteps, video_frames
from fvtrain_plugins.importing.detection import read_yaml, refuse_other_configs
from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.importing.readers import count, integer, number, numbers, switch, text
from fvtrain_plugins.importing.roles import allow_bidirectional_start

GPUS = 64  # of the published run; its config does not say
UNUSED = """discriminator_lr_multiplier ckpt_step prompt_name prompt_path eval_first_n num_samples
height width num_frames warmup_step disable_wandb no_visualize logdir wandb_save_dir config_name
no_save"""
FIXED_SETTINGS = {
    "same_step_across_blocks": (True, "all chunks share one exit"),
    "causal": (True, "the student is causal"),
    "independent_first_frame": (False, "all chunks have the same length"),
    "i2v": (False, "here the scorers take the image too; see plugins.wan.images"),
    "load_raw_video": (False, "prompts are the only data"),
    "ts_schedule_max": (False, "score timesteps do not depend on the exit"),
}


def translate(source: str, name: str) -> Draft:
    draft = Draft(name, _settings(source, name))
    trainer = draft.take("trainer", text, "score_distillation")
    loss = draft.take("distribution_loss", text, "dmd")
    is_dmd = trainer == "score_distillation" and loss == "dmd"
    if not is_dmd or "denoising_step_list" not in draft.unused:
        raise UsageError(f"{name} is no Self-Forcing DMD config, with a denoising_step_list")
    ratio = draft.take("dfake_gen_update_ratio", count, 5)
    _run(draft, ratio)
    _optimizers(draft)
    _models(draft)
    _method(draft, ratio)
    allow_bidirectional_start(draft)
    _remaining_settings(draft)
    if draft.unused:
        raise UsageError(
            f"{name} has keys that Self-Forcing does not know: {listed(sorted(draft.unused))}. "
            "It is another trainer's, whose method may differ; if not, remove them"
        )
    return draft


def _remaining_settings(draft: Draft) -> None:
    for key, (supported, reason) in FIXED_SETTINGS.items():
        draft.expect(key, switch, supported, reason, supported)
    draft.expect("ts_schedule", switch, False, FIXED_SETTINGS["ts_schedule_max"][1], default=True)
    draft.expect("num_train_timestep", count, 1000, "timesteps run to 1000", 1000)
    draft.expect("min_score_timestep", integer, 0, "use plugins.dmd.min_timestep, a clamp", 0)
    draft.expect("denoising_loss_type", text, "flow", "the critic learns the velocity", "flow")
    draft.expect("fake_guidance_scale", number, 0, "the critic takes no guidance", 0)
    draft.expect("model_kwargs.sink_size", integer, 0, "there is no window", 0)
    draft.ignore(UNUSED, "Self-Forcing's DMD does not use it")
    for secret in ("wandb_key", "wandb_host"):
        if draft.unused.pop(secret, None) is not None:
            draft.ignored[f"{secret} = (not shown)"] = "wandb takes it from the environment"
    draft.ignore("wandb_entity wandb_project", "add [plugins.wandb] if you want it")


def _settings(source: str, name: str) -> dict[str, Any]:
    settings = read_yaml(source, name)
    refuse_other_configs(settings, name)
    if isinstance(settings.get("model_kwargs"), dict):
        for key, value in settings.pop("model_kwargs").items():
            settings[f"model_kwargs.{key}"] = value
    return settings


def _run(draft: Draft, ratio: int) -> None:
    micro_batch = draft.take("batch_size", count, 1)
    batch = draft.take("total_batch_size", count, micro_batch * GPUS)
    run = {"steps": math.ceil(600 / ratio), "global_batch": batch, "micro_batch": micro_batch}
    draft.put("run", run | {"critic_updates": ratio})
    draft.notes += [
        f"a step here is one student update, so iteration counts are divided by {ratio}",
        "Self-Forcing never stops by itself: run.steps is its published 600 iterations",
        f"the batch is {batch} on any number of GPUs; Self-Forcing's follows their number",
    ]
    if not (seed := draft.take("seed", integer, 0)):
        draft.note("seed 0 means a random one in Self-Forcing; here it is a seed like any other")
    draft.put("run.seed", seed)
    draft.put("run.gc_every", math.ceil(draft.take("gc_interval", count, 100) / ratio))
    every = math.ceil(draft.take("log_iters", count, 50) / ratio)
    draft.put("checkpoint", {"every": every, "weights_every": every})  # it keeps every save
    if not draft.take("mixed_precision", switch, True):
        draft.put("precision.compute", "float32")
    if draft.unused.get("sharding_strategy") == "full":
        del draft.unused["sharding_strategy"]
    draft.ignore("sharding_strategy", "set parallel.replicate to the number of nodes")
    for part in ("generator", "real_score", "fake_score", "text_encoder"):
        draft.ignore(f"{part}_fsdp_wrap_strategy", "each block is a unit of sharding")


def _optimizers(draft: Draft) -> None:
    recomputes = draft.take("gradient_checkpointing", switch, True)
    rate = draft.take("lr", number, 2e-6)
    decay = draft.take("weight_decay", number, 0.01)
    for role, suffix, kind in (("student", "", "generator"), ("critic", "_critic", "critic")):
        beta1 = draft.take(f"beta1{suffix}", number, 0.0)
        beta2 = draft.take(f"beta2{suffix}", number, 0.999)
        options = {
            "lr": draft.take(f"lr{suffix}", number, rate),
            "betas": [beta1, beta2],
            "weight_decay": decay,
            "clip": draft.take(f"max_grad_norm_{kind}", number, 10.0),
            "recompute_every": 1 if recomputes else 0,
        }
        draft.put(f"roles.{role}", options)


def _as_path(name: str) -> str:
    """Mark `name` as a path, as a recipe would take a bare `folder/file` for a Hub id."""
    return name if name.startswith(("/", ".", "~")) else f"./{name}"


def _models(draft: Draft) -> None:
    def hub_id(name: str) -> str:
        return name if "/" in name else f"Wan-AI/{name}-Diffusers"

    small = "Wan2.1-T2V-1.3B"
    draft.put("plugins.wan.model", hub_id(draft.take("model_kwargs.model_name", text, small)))
    for role, name in (("teacher", "real_name"), ("critic", "fake_name")):
        draft.put(f"plugins.wan.roles.{role}.model", hub_id(draft.take(name, text, small)))
    if weights := draft.take("generator_ckpt", text, None):
        draft.put("plugins.wan.roles.student", {"weights": _as_path(weights), "key": "generator"})
    shape = draft.take("image_or_video_shape", numbers, [1, 21, 16, 60, 104])
    if len(shape) != 5:
        raise UsageError(f"{draft.source}: image_or_video_shape must be [B, F, C, H, W]")
    _, frames, _, height, width = shape  # of the latents
    sizes = {"frames": video_frames(frames), "height": 8 * height, "width": 8 * width}
    draft.tables["plugins"]["wan"] |= sizes
    reason = "rollouts are as long as the scored clip"
    draft.expect("num_training_frames", number, frames, reason, frames)
    if draft.take("text_encoder_cpu_offload", switch, False):
        draft.put("plugins.wan.text_encoder", "cpu")
    draft.put("plugins.prompts.path", _as_path(draft.take("data_path", text, "prompts.txt")))


def _method(draft: Draft, ratio: int) -> None:
    steps = take_timesteps(draft, "denoising_step_list")
    shift = max(1.0, draft.take("timestep_shift", number, 1.0))  # it ignores one below 1
    warp = draft.take("model_kwargs.timestep_shift", number, 8.0)
    warps = draft.take("warp_denoising_step", switch, False)
    draft.put("plugins.sampler", {"steps": steps, "shift": warp if warps else 1.0})
    draft.copy("num_frame_per_block", count, "plugins.sampler.chunk_frames", default=1)
    draft.copy("context_noise", number, "plugins.sampler.context_noise")
    draft.copy("negative_prompt", text, "plugins.sampler.negative_prompt")
    if (window := draft.take("model_kwargs.local_attn_size", integer, -1)) > 0:
        draft.put("plugins.sampler.window", window)
        draft.copy("model_kwargs.sink_size", integer, "plugins.sampler.sink")
    draft.put("plugins.rollout.history_gradient", True)
    if steps == [1000, 800, 600, 400, 200]:
        draft.note("these are Rolling Forcing's steps, but the recipe is Self-Forcing")
    if draft.take("last_step_only", switch, False):
        draft.put("plugins.rollout.exit_step", len(steps) - 1)
    guidance = draft.take("real_guidance_scale", number, draft.take("guidance_scale", number, 3.0))
    draft.put("plugins.dmd", {"guidance": guidance + 1, "shift": shift})
    draft.note("guidance is uncond + w·(cond − uncond) here, so it is 1 above Self-Forcing's")
    start = draft.take("ema_start_step", integer, 0)
    if decay := draft.take("ema_weight", number, 0):
        draft.put("plugins.ema", {"decay": decay, "start": math.ceil(start / ratio)})
    put_default_observers(draft)
