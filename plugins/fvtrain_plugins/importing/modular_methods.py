"""The `method` section of FastVideo's modular YAML, for each class that has a counterpart here."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import Draft, count, integer, number, numbers, switch, text

STREAMING_STAGES = ("streaming_long", "long", "streaming")


class Shifts(NamedTuple):
    of_role: float  # the student's `flow_shift`: fine-tuning's noise, and DMD2's warp
    of_pipeline: float  # score timesteps, Self-Forcing's warp and consistency's grid


class Method(NamedTuple):
    translate: Callable[[Draft, Shifts, int], None]  # the last is the critic's updates in a step
    roles: dict[str, str]  # theirs to ours

    @property
    def has_critic(self) -> bool:
        return "critic" in self.roles


def _fine_tuning(draft: Draft, shifts: Shifts, interval: int) -> None:
    _many_steps(draft, shifts)
    scheme = draft.take("training.model.weighting_scheme", text, "uniform")
    draft.put("plugins.flow_matching.timesteps", scheme)
    if scheme == "logit_normal":
        for key in ("logit_mean", "logit_std"):
            draft.carry(f"training.model.{key}", number, f"plugins.flow_matching.{key}")
    if scheme == "mode":
        draft.carry(
            "training.model.mode_scale", number, "plugins.flow_matching.mode_scale", default=1.0
        )


def _many_steps(draft: Draft, shifts: Shifts) -> None:
    guidance = draft.take("callbacks.validation.guidance_scale", number, 5.0)
    sampler = {"solver": "euler", "steps": 50, "shift": shifts.of_pipeline, "guidance": guidance}
    draft.put("plugins.sampler", sampler)
    draft.put("plugins.flow_matching.shift", shifts.of_role)
    if draft.take("training.model.precondition_outputs", switch, False):
        draft.put("plugins.flow_matching.target", "x0")


def _causal_fine_tuning(teacher_forcing: bool, draft: Draft, shifts: Shifts, interval: int) -> None:
    _many_steps(draft, shifts)
    _chunks(draft, "method.chunk_size")
    draft.put("plugins.flow_matching.teacher_forcing", teacher_forcing)
    for end, whole in (("min", 0), ("max", 1)):
        draft.expect(
            f"method.{end}_timestep_ratio", number, whole, "all timesteps are drawn", whole
        )
    draft.notes.append(
        "FastVideo weighs frames by a bell over their timesteps; here all weigh alike"
    )


def _chunks(draft: Draft, key: str) -> None:
    of_model = draft.take("models.student.num_frames_per_block", count, 3)
    draft.carry(key, count, "plugins.sampler.chunk_frames", default=of_model)
    if (window := draft.take("pipeline.dit_config.local_attn_size", integer, -1)) > 0:
        draft.put("plugins.sampler.window", window)
        draft.carry("pipeline.dit_config.sink_size", integer, "plugins.sampler.sink")
    else:
        draft.expect("pipeline.dit_config.sink_size", integer, 0, "there is no window", 0)


def _dmd(draft: Draft, shifts: Shifts, interval: int) -> None:
    _matching(draft, shifts.of_pipeline, shifts.of_role, interval)
    starts = {"simulate": "noise", "data_latent": "data"}
    if (mode := draft.take("method.rollout_mode", text, None)) not in starts:
        raise UsageError(f"{draft.source}: method.rollout_mode must be {' or '.join(starts)}")
    draft.put("plugins.rollout.start", starts[mode])


def _matching(draft: Draft, score_shift: float, warp: float, interval: int) -> None:
    steps = draft.take("method.dmd_denoising_steps", numbers, None)
    if not steps:
        raise UsageError(f"{draft.source} lacks method.dmd_denoising_steps")
    warps = draft.take("method.warp_denoising_step", switch, False)
    draft.put(
        "plugins.sampler", {"steps": _from_noise(draft, steps), "shift": warp if warps else 1.0}
    )
    draft.put("run.critic_updates", interval)
    if interval > 1:
        draft.notes.append(
            f"a step here is one student update, so step counts are divided by {interval}"
        )
    # Unlike the legacy scripts', this guidance is defined as ours is.
    guidance = draft.take("method.real_score_guidance_scale", number, 1.0)
    draft.put("plugins.dmd", {"guidance": guidance, "shift": score_shift})
    for end, default in (("min", 0.0), ("max", 1.0)):
        ratio = draft.take(f"method.{end}_timestep_ratio", number, default)
        draft.put(f"plugins.dmd.{end}_timestep", round(1000 * ratio, 6))
    why, usual = "see plugins.sampler.negative_prompt", "negative_prompt"
    draft.expect("method.cfg_uncond.text", text, usual, why, usual)


def _from_noise(draft: Draft, steps: list[float]) -> list[float]:
    """Their lists may end in 0, and begin at the table's first entry."""
    if steps[0] == 999:
        draft.notes.append("the first timestep is 1000 here, and not 999")
    return [1000 if steps[0] == 999 else steps[0], *(step for step in steps[1:] if step)]


def _self_forcing(draft: Draft, shifts: Shifts, interval: int) -> None:
    _matching(draft, shifts.of_pipeline, shifts.of_pipeline, interval)
    _chunks(draft, "method.chunk_size")
    draft.put("plugins.rollout.start", "noise")
    draft.expect("method.rollout_mode", text, "simulate", "a rollout starts from noise", "simulate")
    if draft.take("method.student_sample_type", text, "sde") == "ode":
        draft.put("plugins.sampler.solver", "euler")
    if noise := draft.take("method.context_noise", number, 0):
        draft.put("plugins.sampler.context_noise", noise)
    if draft.take("method.last_step_only", switch, False):
        draft.put("plugins.rollout.exit_step", len(draft.tables["plugins"]["sampler"]["steps"]) - 1)
    draft.expect("method.same_step_across_blocks", switch, True, "all chunks share one exit", False)
    why = "every chunk gets gradient"
    draft.expect("method.enable_gradient_in_rollout", switch, True, why, True)
    draft.expect("method.start_gradient_frame", integer, 0, why, 0)


def _long_tuning(draft: Draft, shifts: Shifts, interval: int) -> None:
    _self_forcing(draft, shifts, interval)
    wan, sampler = (draft.tables["plugins"][name] for name in ("wan", "sampler"))
    _take_streaming_stage(draft, interval)
    longest = (wan["frames"] - 1) // 4 + 1
    clip = draft.take("method.streaming_chunk_size", count, 21)
    new = draft.take("method.streaming_min_new_frame", count, clip - sampler["chunk_frames"])
    options = {
        "frames": draft.take("method.streaming_max_length", count, longest),
        "overlap": draft.take("method.streaming_fixed_overlap_latents", count, clip - new),
        "switch_share": 0.0,
    }
    draft.put("plugins.long_tuning", options)
    wan["frames"] = 4 * (clip - 1) + 1
    if "window" not in sampler:
        sampler["window"] = clip
        draft.notes.append(f"long tuning needs a window here, so a chunk sees {clip} latent frames")
    draft.expect("method.streaming_training", switch, True, "this method streams", True)
    draft.expect("method.train_first_chunk", switch, True, "the first segment is scored too", True)


def _take_streaming_stage(draft: Draft, interval: int) -> None:
    """A run here has one stage, so the last one's keys take the place of the method's."""
    key = "method.multi_phased_distill_schedule"
    if not (stages := draft.take(key, _stages, None)):
        return
    *earlier, last = stages
    name = last.pop("stage", last.pop("name", ""))
    if not last.get("streaming_training", name in STREAMING_STAGES):
        raise UsageError(f"{draft.source}: the last stage of {key} does not stream")
    if "num_latent_t" in last:
        last.setdefault("streaming_max_length", last.pop("num_latent_t"))
    draft.unused |= {f"method.{each}": value for each, value in last.items() if value is not None}
    draft.unused.setdefault("method.start_step", earlier[-1].get("end_step", 0) if earlier else 0)
    start = draft.take("method.start_step", integer, 0)
    draft.take("method.end_step", integer, None)  # the last stage lasts until max_train_steps
    if earlier:
        why = "train those with SelfForcingMethod, and start this recipe --from that run"
        draft.drop(key, f"the stages before step {start}", why)
    if "steps" in draft.tables["run"]:
        draft.tables["run"]["steps"] -= start // interval


def _stages(value: Any) -> list[dict[str, Any]]:
    """a list of stages, or END:FRAMES for each"""
    if isinstance(value, list):
        return [dict(stage) for stage in value]
    parts = [part.split(":") for part in text(value).split(",") if part.strip()]
    return [
        {"streaming_training": number > 0, "end_step": end, "num_latent_t": frames}
        for number, (*_, end, frames) in enumerate(parts)
    ]


def _ode_regression(causal: bool, draft: Draft, shifts: Shifts, interval: int) -> None:
    listed = draft.take("method.t_list", numbers, None)
    if not listed:
        raise UsageError(f"{draft.source} lacks method.t_list")
    steps = _from_noise(draft, listed)
    draft.put("plugins.sampler", {"steps": steps, "shift": 1.0})
    draft.expect("method.student_sample_steps", count, len(steps), "t_list decides", len(steps))
    if causal:
        _chunks(draft, "method.num_frames_per_block")
    substeps = max(1, round(draft.take("method.teacher_inference_steps", count, 48) / len(steps)))
    guidance = draft.take("method.teacher_guidance_scale", number, 1.0)
    draft.put("plugins.ode_regression", {"substeps": substeps, "guidance": guidance})
    if guidance != 1:
        draft.notes.append(
            "FastVideo ignores teacher_guidance_scale, but here the teacher follows it"
        )
    draft.discard("method.teacher_path_cache", "the teacher makes trajectories during training")


def _consistency(draft: Draft, shifts: Shifts, interval: int) -> None:
    draft.put("plugins.sampler", {"steps": [1000, 750, 500, 250], "shift": shifts.of_pipeline})
    _chunks(draft, "method.chunk_size")
    options = {
        "steps": draft.take("method.discrete_cd_N", count, 48),
        "shift": shifts.of_pipeline,
        "guidance": draft.take("method.guidance_scale", number, 3.0),
        "last_step": False,
    }
    draft.put("plugins.causal_cd", options)
    draft.notes.append(
        "like FastVideo, this leaves out the step to t = 0; see causal_cd's last_step"
    )
    draft.carry("method.ema_decay", number, "plugins.ema.decay", default=0.99)
    draft.expect("method.ema_start_step", integer, 0, "the target follows from the first step", 200)
    draft.discard("models.ema.init_from models.ema.trainable", "the average starts as the student")


_STUDENT = {"student": "student"}
_TAUGHT = _STUDENT | {"teacher": "teacher"}
_MATCHED = _TAUGHT | {"critic": "critic"}
METHODS = {
    "FineTuneMethod": Method(_fine_tuning, _STUDENT),
    "DiffusionForcingSFTMethod": Method(partial(_causal_fine_tuning, False), _STUDENT),
    "TeacherForcingSFTMethod": Method(partial(_causal_fine_tuning, True), _STUDENT),
    "DMD2Method": Method(_dmd, _MATCHED),
    "SelfForcingMethod": Method(_self_forcing, _MATCHED),
    "StreamingLongTuningMethod": Method(_long_tuning, _MATCHED),
    "KDMethod": Method(partial(_ode_regression, False), _TAUGHT),
    "KDCausalMethod": Method(partial(_ode_regression, True), _TAUGHT),
    "CausalConsistencyDistillationMethod": Method(
        _consistency, _STUDENT | {"teacher": "causal_teacher"}
    ),
}
