"""Translates FastVideo's modular YAML. Where it is silent, that trainer's defaults apply."""

from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.importing import common, roles
from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.importing.modular_methods import METHODS, Job, Method
from fvtrain_plugins.importing.presets import Preset, preset_of
from fvtrain_plugins.importing.readers import count, integer, number, numbers, switch, text, texts
from fvtrain_plugins.importing.schedules import Schedules

WAN_CLASSES = ("WanModel", "WanCausalModel")
WHOLE_VALUES = ("training.data.data_path",)  # a mapping that is one setting
MAX_SETTINGS, MAX_DEPTH = 10_000, 4
CALLBACKS = {
    "GradNormClipCallback": "grad_clip",
    "EMACallback": "ema",
    "ValidationCallback": "validation",
}
SPARSE, DENSE = "VIDEO_SPARSE_ATTN", common.DENSE_BACKENDS
ONLY_SPEED = "training.distributed.pin_cpu_memory training.vsa.cache_tile_buf"
NO_EFFECT = """training.model.weighting_scheme training.model.logit_mean training.model.logit_std
training.model.mode_scale training.model.precondition_outputs training.vsa.decay_rate
training.vsa.decay_interval_steps training.data.num_frames method.attn_kind"""


def translate(config: dict[str, Any], name: str) -> Draft:
    draft = Draft(name, {})
    _flatten(_with_standard_callback_names(config), "", draft)
    method = _method_of(draft, config)
    interval = 1
    if method.has_critic:
        interval = max(1, draft.take("method.generator_update_interval", integer, 1))
    trained_roles = ["student", "critic"] if method.has_critic else ["student"]
    preset = _models(draft, method)
    job = Job(
        preset,
        role_shift=draft.take("models.student.flow_shift", number, 3.0),
        pipeline_shift=draft.take("pipeline.flow_shift", number, preset.shift),
        interval=interval,
    )
    total = common.put_steps(draft, "training.loop.max_train_steps", interval)
    _run(draft, interval)
    _data(draft)
    _optimizers(draft, trained_roles, total)
    _lora(draft, trained_roles)
    _attention(draft, method)
    method.translate(draft, job)
    common.fit_to_chunks(draft, "training.data.num_latent_t")
    roles.allow_bidirectional_start(draft)
    common.put_negative_prompt(draft, preset)
    has_ema = _ema(draft, interval)
    _trackers(draft)
    _validation(draft, interval, method, has_ema)
    _remaining_settings(draft)
    return draft


def _with_standard_callback_names(config: dict[str, Any]) -> dict[str, Any]:
    """Rename each stock callback after its class, as a config may give it any name."""
    if not isinstance(config.get("callbacks"), dict):
        return config
    callbacks = {}
    for name, table in config["callbacks"].items():
        target = table.get("_target_") if isinstance(table, dict) else None
        is_stock = isinstance(target, str) and target.startswith("fastvideo.")
        standard = CALLBACKS.get(str(target).rpartition(".")[2]) if is_stock else None
        callbacks[standard if standard and standard not in config["callbacks"] else name] = table
    return config | {"callbacks": callbacks}


def _flatten(table: dict[Any, Any], prefix: str, draft: Draft) -> None:
    for key, value in table.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and name.count(".") < MAX_DEPTH and name not in WHOLE_VALUES:
            _flatten(value, f"{name}.", draft)
            if name.startswith("callbacks.") and name.count(".") == 1:
                draft.unused.setdefault(f"{name}._target_", "")  # it is on, even with no keys
        elif value is not None:
            draft.unused[name] = value
        elif prefix == "callbacks.":
            draft.unused[f"{name}._target_"] = ""
        if len(draft.unused) > MAX_SETTINGS:
            raise UsageError(f"{draft.source} has more than {MAX_SETTINGS:,} settings")


def _method_of(draft: Draft, config: dict[str, Any]) -> Method:
    models = config["models"] if isinstance(config.get("models"), dict) else {}
    for role in dict.fromkeys(["student", *models]):
        target = draft.take(f"models.{role}._target_", text, "")
        if not target.startswith("fastvideo."):
            raise UsageError(f"{draft.source} is not FastVideo's: models.{role} has no class of it")
        if (name := target.rpartition(".")[2]) not in WAN_CLASSES:
            raise UsageError(f"{draft.source} trains another model family than Wan: {name}")
    name = draft.take("method._target_", text, "").rpartition(".")[2]
    if name not in METHODS:
        raise UsageError(
            f"{draft.source} trains with {name or 'no method'}, which fvtrain does not have; "
            f"it has {', '.join(METHODS)}"
        )
    return METHODS[name]


def _models(draft: Draft, method: Method) -> Preset:
    student: str = draft.take("models.student.init_from", text, "")
    if not student:
        raise UsageError(f"{draft.source} lacks models.student.init_from")
    pipeline = draft.take("training.model_path", text, "") or student
    models = {"student": student}
    for source_role, role in method.roles.items():
        if role not in models and f"models.{source_role}.init_from" not in draft.unused:
            draft.require(f"set plugins.wan.roles.{role}.model: the source names none")
        models[role] = draft.take(f"models.{source_role}.init_from", text, student)
    roles.put_models(draft, pipeline, models)
    for source_role, role in method.roles.items():
        table = f"models.{source_role}."
        key = f"{table}transformer_override_safetensor"
        if draft.take(f"{table}disable_custom_init_weights", switch, False):
            draft.ignore(key, "disable_custom_init_weights turns it off")
        elif weights := draft.take(key, text, ""):
            roles.put_weights(draft, role, weights)
        learns = source_role != "teacher"
        draft.expect(f"{table}trainable", switch, learns, "the method decides what learns", learns)
    # The student's name decides the shift, and model_path how it is guided.
    return preset_of(draft, pipeline)._replace(shift=preset_of(draft, student).shift)


def _attention(draft: Draft, method: Method) -> None:
    sparsity = draft.take("training.vsa.sparsity", number, 0.0)
    default = SPARSE if sparsity else DENSE[0]
    if "turbowan" in draft.tables["plugins"]["wan"]["model"].lower() and not sparsity:
        default = "SLA_ATTN"
    for role in method.roles:
        key = f"models.{role}.attention_backend"
        backend = draft.take(key, text, default if role == "student" else DENSE[0]).upper()
        if backend == SPARSE and role == "student":
            draft.put("plugins.vsa.sparsity", sparsity)
        elif backend not in DENSE:
            reason = "attention is dense; see plugins.wan.attention and plugins.vsa"
            draft.drop(key, backend, reason)


def _run(draft: Draft, interval: int) -> None:
    micro_batch = draft.take("training.data.train_batch_size", count, 1)
    accumulation = draft.take("training.loop.gradient_accumulation_steps", count, 1)
    common.put_layout(draft, "training.distributed.", None, micro_batch, accumulation)
    draft.copy("training.data.seed", integer, "run.seed", default=0)
    table = "training.checkpoint."
    common.put_count(
        draft, f"{table}training_state_checkpointing_steps", "checkpoint.every", interval
    )
    keep = draft.take(f"{table}checkpoints_total_limit", integer, 0)
    draft.put("checkpoint.keep", keep if keep > 0 else common.ALL_CHECKPOINTS)


def _data(draft: Draft) -> None:
    common.put_data(draft, "training.data.data_path")
    if dropout := draft.take("training.data.training_cfg_rate", number, 0):
        draft.put("plugins.parquet.caption_dropout", dropout)
    for source_key, key in (("num_height", "height"), ("num_width", "width")):
        if size := draft.take(f"training.data.{source_key}", integer, 0):
            draft.put(f"plugins.wan.{key}", size)
    frames = common.video_frames(draft.take("training.data.num_latent_t", integer, 0) or 21)
    draft.put("plugins.wan.frames", frames)
    if draft.unused.get("training.data.num_frames") == frames:
        del draft.unused["training.data.num_frames"]
    if (kind := draft.take("training.data.preprocessed_data_type", text, "t2v")) == "t2va":
        raise UsageError(f"{draft.source} trains on {kind} data, with sound, which Wan lacks")


def _optimizers(draft: Draft, trained_roles: list[str], total: int | None) -> None:
    table = "training.optimizer."
    clips = draft.take("callbacks.grad_clip._target_", text, None) is not None
    role_options = common.take_learning_rate(draft, f"{table}learning_rate") | {
        "betas": draft.take(f"{table}betas", numbers, [0.9, 0.999]),
        "weight_decay": draft.take(f"{table}weight_decay", number, 0.0),
        "clip": draft.take("callbacks.grad_clip.max_grad_norm", number, 1.0) if clips else 0.0,
    }
    recomputes = draft.take("training.model.enable_gradient_checkpointing_type", text, None)
    for role in trained_roles:
        draft.put(f"roles.{role}", dict(role_options))
        if draft.take(f"models.{role}.enable_gradient_checkpointing_type", text, recomputes):
            draft.put(f"roles.{role}.recompute_every", 1)
    schedules = Schedules(draft, table, total, warmup=0)
    schedules.put("student", f"{table}lr_scheduler")
    if "critic" in trained_roles:
        draft.copy("method.fake_score_learning_rate", number, "roles.critic.lr")
        draft.copy("method.fake_score_betas", numbers, "roles.critic.betas")
        schedules.put("critic", "method.fake_score_lr_scheduler")


def _lora(draft: Draft, trained_roles: list[str]) -> None:
    by_role = {role: options for role in trained_roles if (options := _lora_of(draft, role))}
    if not by_role:
        return
    first = next(iter(by_role.values()))
    draft.put("plugins.lora", {"roles": list(by_role)} | first)
    for role, options in by_role.items():
        if options != first:
            draft.drop(f"models.{role}.lora", options, "all adapters have the student's shape")


def _lora_of(draft: Draft, role: str) -> dict[str, Any] | None:
    table = f"models.{role}.lora."
    if f"models.{role}.lora_rank" in draft.unused:  # as earlier FastVideo versions spell it
        table = f"models.{role}.lora_"
    elif not draft.take(f"{table}enable", switch, False):
        return None
    rank = draft.take(f"{table}rank", count, 32)
    alpha = draft.take(f"{table}alpha", integer, rank)
    return roles.lora_options(draft, rank, alpha, f"{table}target_modules")


def _ema(draft: Draft, interval: int) -> bool:
    """Return whether there is an EMA callback. It moves at every step, ours at student updates."""
    if draft.take("callbacks.ema._target_", text, None) is None:
        return False
    if "ema" not in draft.tables["plugins"]:  # else the method's EMA serves for both
        decay = draft.take("callbacks.ema.decay", number, 0.9999)
        if not 0 <= decay < 1:
            raise UsageError(f"{draft.source}: callbacks.ema.decay must be from 0 to below 1")
        draft.put("plugins.ema.decay", round(decay**interval, 12))
        common.put_count(draft, "callbacks.ema.start_iter", "plugins.ema.start", interval)
    return True


def _trackers(draft: Draft) -> None:
    common.put_default_observers(draft)
    table = "training.tracker."
    default = ["wandb"] if any(key.startswith(table) for key in draft.unused) else []
    trackers = draft.take(f"{table}trackers", texts, []) or default
    if others := [name for name in trackers if name not in ("wandb", "swanlab", "none")]:
        draft.drop(f"{table}trackers", ", ".join(others), "import knows no such tracker")
    tables = [f"plugins.{name}" for name in ("wandb", "swanlab") if name in trackers]
    if not tables:
        draft.ignore(f"{table}project_name {table}run_name {table}entity", "there is no tracker")
        return
    draft.copy(f"{table}project_name", text, *(f"{t}.project" for t in tables), default="fastvideo")
    draft.copy(f"{table}run_name", text, *(f"{t}.name" for t in tables))
    if "wandb" in trackers:
        draft.copy(f"{table}entity", text, "plugins.wandb.entity")
    draft.note("a tracker stays offline until you set its mode = 'online'")


def _validation(draft: Draft, interval: int, method: Method, has_ema: bool) -> None:
    table = "callbacks.validation."
    if draft.take(f"{table}_target_", text, None) is None:
        return
    path = draft.take(f"{table}dataset_file", text, "")
    every = draft.take(f"{table}every_steps", integer, 100)
    if not path or every < 1:
        names = " ".join(key for key in draft.unused if key.startswith(table))
        draft.ignore(names, "validation is off")
        return
    draft.put("plugins.validation", {"path": path, "seeds": [0], "every": -(-every // interval)})
    draft.copy(f"{table}run_at_start", switch, "plugins.validation.at_start")
    if "ema" in draft.tables["plugins"] and not has_ema:
        draft.put("plugins.validation.weights", "raw")
    if method.has_critic or "dmd" in str(draft.unused.get(f"{table}pipeline_target")).lower():
        draft.ignore(f"{table}sampling_steps", "a distilled student takes its own steps")
    else:
        draft.copy(f"{table}sampling_steps", numbers, "plugins.validation.steps", default=[40])
    reason = "validation has the length and the timesteps of training"
    draft.ignore(f"{table}num_frames {table}sampling_timesteps", reason)
    draft.ignore(f"{table}guidance_scale", "a distilled student takes no guidance")
    reason = "the run's sampler and folder are used"
    draft.ignore(f"{table}pipeline_target {table}output_dir", reason)


def _remaining_settings(draft: Draft) -> None:
    draft.ignore(NO_EFFECT, "it has no effect in FastVideo")
    draft.ignore("training.checkpoint.output_dir", "pass it to fvtrain as --output")
    draft.ignore("training.data.dataloader_num_workers", "data is read ahead by one thread")
    draft.ignore(ONLY_SPEED, "it only affects speed")
    draft.ignore("callbacks.grad_clip.log_grad_norms", "they are always logged")
    key = "training.checkpoint.resume_from_checkpoint"
    if draft.unused.get(key) in ("", "latest"):
        draft.ignore(key, "pass --auto-resume to fvtrain, for its own checkpoints")
    draft.expect(key, text, "", common.NO_RESUME, "")
    draft.expect("training.distributed.tp_size", integer, 1, "it splits only the text encoder", 1)
    draft.expect("training.dit_precision", text, "fp32", "master weights are always fp32", "fp32")
