"""Translates FastVideo's modular YAML. Where it is silent, that trainer's defaults apply."""

from typing import Any

from fvtrain import UsageError
from fvtrain_plugins.importing import shared
from fvtrain_plugins.importing.draft import (
    Draft,
    count,
    integer,
    number,
    numbers,
    switch,
    text,
    texts,
)
from fvtrain_plugins.importing.modular_methods import METHODS, Method, Shifts

WAN_CLASSES = ("WanModel", "WanCausalModel")
WHOLE_VALUES = ("training.data.data_path",)  # a mapping that is one setting
MOST_SETTINGS, DEEPEST = 10_000, 4
LORA_TARGETS = {
    **{name: name for name in ("to_q", "to_k", "to_v")},
    **{"to_out": "to_out.0", "fc_in": "ffn.net.0.proj", "fc_out": "ffn.net.2"},
}
USUAL_TARGETS = ["to_q", "to_k", "to_v", "to_out"]
ALL_CHECKPOINTS = 1_000_000


def translate(config: dict[str, Any], name: str) -> Draft:
    draft = Draft(name, {})
    _flatten(config, "", draft)
    method = _method_of(draft, config)
    interval = draft.take("method.generator_update_interval", count, 1) if method.has_critic else 1
    learners = ["student", "critic"] if method.has_critic else ["student"]
    model = _models(draft, method)
    shifts = Shifts(
        of_role=draft.take("models.student.flow_shift", number, 3.0),
        of_pipeline=draft.take("pipeline.flow_shift", number, shared.preset_shift(model)),
    )
    _run(draft, interval)
    _data(draft)
    _optimizers(draft, learners)
    _lora(draft, learners)
    if sparsity := draft.take("training.vsa.sparsity", number, 0):
        draft.put("plugins.vsa.sparsity", sparsity)
    method.translate(draft, shifts, interval)
    _average(draft, interval)
    _trackers(draft)
    _validation(draft, interval)
    _leftovers(draft)
    return draft


def _flatten(table: dict[Any, Any], prefix: str, draft: Draft) -> None:
    for key, value in table.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and name.count(".") < DEEPEST and name not in WHOLE_VALUES:
            _flatten(value, f"{name}.", draft)
            if name.startswith("callbacks.") and name.count(".") == 1:
                draft.unused.setdefault(f"{name}._target_", "")  # it is on, even with no keys
        elif value is not None:
            draft.unused[name] = value
        elif prefix == "callbacks.":
            draft.unused[f"{name}._target_"] = ""
        if len(draft.unused) > MOST_SETTINGS:
            raise UsageError(f"{draft.source} has more than {MOST_SETTINGS:,} settings")


def _method_of(draft: Draft, config: dict[str, Any]) -> Method:
    roles = config["models"] if isinstance(config.get("models"), dict) else {}
    for role in dict.fromkeys(["student", *roles]):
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


def _models(draft: Draft, method: Method) -> str:
    """Returns the student's, which also lends its text encoder and VAE."""
    model: str = draft.take("models.student.init_from", text, "")
    if not model:
        raise UsageError(f"{draft.source} lacks models.student.init_from")
    shared.put_model(draft, model)
    draft.expect("training.model_path", text, model, "the student's pipeline is used", model)
    for theirs, ours in method.roles.items():
        table, key = f"models.{theirs}.", f"plugins.wan.roles.{ours}"
        # A causal teacher that is not named would follow the student's weights.
        own = draft.take(f"{table}init_from", text, model)
        if own != model or ours == "causal_teacher":
            draft.put(f"{key}.model", own)
        if not draft.take(f"{table}disable_custom_init_weights", switch, False):
            draft.carry(f"{table}transformer_override_safetensor", text, f"{key}.weights")
        learns = theirs != "teacher"
        draft.expect(f"{table}trainable", switch, learns, "the method decides what learns", learns)
        draft.discard(f"{table}attention_backend", "see plugins.wan.attention and plugins.vsa")
    return model


def _run(draft: Draft, interval: int) -> None:
    micro = draft.take("training.data.train_batch_size", count, 1)
    accumulation = draft.take("training.loop.gradient_accumulation_steps", count, 1)
    shared.put_layout(draft, "training.distributed.", None, micro, accumulation)
    shared.put_every(draft, "training.loop.max_train_steps", "run.steps", interval)
    draft.carry("training.data.seed", integer, "run.seed", default=0)
    table = "training.checkpoint."
    shared.put_every(
        draft, f"{table}training_state_checkpointing_steps", "checkpoint.every", interval
    )
    keep = draft.take(f"{table}checkpoints_total_limit", integer, 0)
    draft.put("checkpoint.keep", keep or ALL_CHECKPOINTS)


def _data(draft: Draft) -> None:
    shared.put_data(draft, "training.data.data_path")
    if dropout := draft.take("training.data.training_cfg_rate", number, 0):
        draft.put("plugins.parquet.caption_dropout", dropout)
    for theirs, ours in (("num_height", "height"), ("num_width", "width")):
        if size := draft.take(f"training.data.{theirs}", integer, 0):
            draft.put(f"plugins.wan.{ours}", size)
    frames = 4 * ((draft.take("training.data.num_latent_t", integer, 0) or 21) - 1) + 1
    draft.put("plugins.wan.frames", frames)
    draft.expect("training.data.num_frames", integer, frames, "num_latent_t decides", frames)
    if (kind := draft.take("training.data.preprocessed_data_type", text, "t2v")) == "t2va":
        raise UsageError(f"{draft.source} trains on {kind} data, with sound, which Wan lacks")


def _optimizers(draft: Draft, learners: list[str]) -> None:
    table = "training.optimizer."
    clips = draft.take("callbacks.grad_clip._target_", text, None) is not None
    common = {
        "lr": draft.take(f"{table}learning_rate", number, 0.0),
        "betas": draft.take(f"{table}betas", numbers, [0.9, 0.999]),
        "weight_decay": draft.take(f"{table}weight_decay", number, 0.0),
        "clip": draft.take("callbacks.grad_clip.max_grad_norm", number, 1.0) if clips else 0.0,
    }
    recomputes = draft.take("training.model.enable_gradient_checkpointing_type", text, None)
    for role in learners:
        draft.put(f"roles.{role}", dict(common))
        if draft.take(f"models.{role}.enable_gradient_checkpointing_type", text, recomputes):
            draft.put(f"roles.{role}.recompute_every", 1)
    named = {"student": f"{table}lr_scheduler"}
    if "critic" in learners:
        draft.carry("method.fake_score_learning_rate", number, "roles.critic.lr")
        draft.carry("method.fake_score_betas", numbers, "roles.critic.betas")
        named["critic"] = "method.fake_score_lr_scheduler"
    _schedules(draft, table, named)


def _schedules(draft: Draft, table: str, named: dict[str, str]) -> None:
    """Each role's schedule moves on with its own updates, as here."""
    warmup, is_used = draft.take(f"{table}lr_warmup_steps", integer, 0), False
    for role, key in named.items():
        schedule = draft.take(key, text, "constant")
        if schedule not in shared.SCHEDULES:
            draft.drop(key, schedule, "the rate is left constant")
        elif schedule != "constant":
            is_used = True
            draft.put(f"roles.{role}.schedule", shared.SCHEDULES[schedule])
            draft.put(f"roles.{role}.warmup", warmup)
        if schedule == "cosine_with_restarts":
            draft.carry(f"{table}lr_num_cycles", count, f"roles.{role}.cycles")
        if schedule == "polynomial":
            draft.carry(f"{table}lr_power", number, f"roles.{role}.power")
    if warmup and not is_used:
        draft.drop(f"{table}lr_warmup_steps", warmup, "a constant schedule ignores it")


def _lora(draft: Draft, learners: list[str]) -> None:
    found = {role: options for role in learners if (options := _lora_of(draft, role))}
    if not found:
        return
    first = next(iter(found.values()))
    draft.put("plugins.lora", {"roles": list(found)} | first)
    for role, options in found.items():
        if options != first:
            draft.drop(f"models.{role}.lora", options, "all adapters have the student's shape")


def _lora_of(draft: Draft, role: str) -> dict[str, Any] | None:
    table = f"models.{role}.lora."
    if f"models.{role}.lora_rank" in draft.unused:  # as earlier versions spell it
        table = f"models.{role}.lora_"
    elif not draft.take(f"{table}enable", switch, False):
        return None
    rank = draft.take(f"{table}rank", count, 32)
    asked = draft.take(f"{table}target_modules", texts, USUAL_TARGETS)
    if others := [name for name in asked if name not in LORA_TARGETS]:
        why = "these get no adapter; VSA's gates learn in full"
        draft.drop(f"{table}target_modules", ", ".join(others), why)
    targets = [LORA_TARGETS[name] for name in asked if name in LORA_TARGETS]
    return {"rank": rank, "alpha": draft.take(f"{table}alpha", number, rank), "targets": targets}


def _average(draft: Draft, interval: int) -> None:
    """Theirs moves at every step, and ours at every update of the student."""
    if "ema" in draft.tables["plugins"]:  # the method has one of its own, and ours serves for both
        return
    if draft.take("callbacks.ema._target_", text, None) is not None:
        decay = draft.take("callbacks.ema.decay", number, 0.9999)
        if not 0 <= decay < 1:
            raise UsageError(f"{draft.source}: callbacks.ema.decay must be from 0 to below 1")
        draft.put("plugins.ema.decay", round(decay**interval, 12))
        shared.put_every(draft, "callbacks.ema.start_iter", "plugins.ema.start", interval)


def _trackers(draft: Draft) -> None:
    shared.put_usual_observers(draft)
    table = "training.tracker."
    unless_named = ["wandb"] if f"{table}project_name" in draft.unused else []
    asked = draft.take(f"{table}trackers", texts, []) or unless_named
    if others := [name for name in asked if name not in ("wandb", "swanlab", "none")]:
        draft.drop(f"{table}trackers", ", ".join(others), "import knows no such tracker")
    ours = [f"plugins.{name}" for name in ("wandb", "swanlab") if name in asked]
    if not ours:
        return
    draft.carry(f"{table}project_name", text, *(f"{t}.project" for t in ours), default="fastvideo")
    draft.carry(f"{table}run_name", text, *(f"{each}.name" for each in ours))
    if "wandb" in asked:
        draft.carry(f"{table}entity", text, "plugins.wandb.entity")
    draft.notes.append("a tracker stays offline until you set its mode = 'online'")


def _validation(draft: Draft, interval: int) -> None:
    table = "callbacks.validation."
    if draft.take(f"{table}_target_", text, None) is None:
        return
    path, every = (
        draft.take(f"{table}dataset_file", text, ""),
        draft.take(f"{table}every_steps", integer, 100),
    )
    if not path or every < 1:
        draft.discard(
            " ".join(key for key in draft.unused if key.startswith(table)), "validation is off"
        )
        return
    draft.put("plugins.validation", {"path": path, "seeds": [0], "every": -(-every // interval)})
    draft.carry(f"{table}sampling_steps", numbers, "plugins.validation.steps", default=[40])
    frames, sampler = draft.tables["plugins"]["wan"]["frames"], draft.tables["plugins"]["sampler"]
    draft.expect(
        f"{table}num_frames", integer, frames, "validation has the training length", frames
    )
    why, steps = "validation takes the training timesteps", sampler["steps"]
    draft.expect(f"{table}sampling_timesteps", numbers, steps, why, steps)
    draft.discard(f"{table}guidance_scale", "a distilled student takes no guidance")
    draft.discard(
        f"{table}pipeline_target {table}output_dir", "the run's sampler and folder are used"
    )


def _leftovers(draft: Draft) -> None:
    draft.discard("training.checkpoint.output_dir", "pass it to fvtrain as --output")
    draft.discard(
        "training.checkpoint.resume_from_checkpoint", "FastVideo's optimizer state is not read"
    )
    draft.discard("training.data.dataloader_num_workers", "data is read ahead by one thread")
    draft.expect("training.distributed.tp_size", integer, 1, "it splits only the text encoder", 1)
    draft.expect("training.dit_precision", text, "fp32", "master weights are always fp32", "fp32")
