"""Each role's model, starting weights, experts and adapter, for both of FastVideo's trainers."""

from typing import Any

from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.importing.presets import architecture_of, boundary_of, is_causal
from fvtrain_plugins.importing.readers import texts

# Each of our LoRA targets, with FastVideo's names for it. FastVideo matches any part of a name.
LORA_LAYERS = {
    **{name: (f"blocks.0.{name}", f"blocks.0.attn2.{name}") for name in ("to_q", "to_k", "to_v")},
    "to_out.0": ("blocks.0.to_out", "blocks.0.attn2.to_out"),
    "ffn.net.0.proj": ("blocks.0.ffn.fc_in",),
    "ffn.net.2": ("blocks.0.ffn.fc_out",),
}
CLIP_LAYERS = {name: (f"blocks.0.attn2.{name}",) for name in ("add_k_proj", "add_v_proj")}
DEFAULT_TARGETS = ["to_q", "to_k", "to_v", "to_out", "k_proj", "v_proj"]


def put_models(draft: Draft, pipeline: str, models: dict[str, str]) -> None:
    """`pipeline` has the text encoder and the VAE, and `models` each role's transformer."""
    draft.put("plugins.wan.model", pipeline)
    for role, model in models.items():
        # A causal teacher that is not named would follow the student's weights.
        if model != pipeline or role == "causal_teacher":
            draft.put(f"plugins.wan.roles.{role}.model", model)
    boundaries = {
        role: boundary for role, model in models.items() if (boundary := boundary_of(model))
    }
    if boundaries:
        draft.put("plugins.moe_boundary.boundary", next(iter(boundaries.values())))
        if len(boundaries) < len(models):
            draft.put("plugins.moe_boundary.roles", list(boundaries))
        draft.note(
            "each expert takes the timesteps that it has at inference; FastVideo's trainers "
            "split them otherwise, or use only the high-noise expert"
        )


def has_experts(draft: Draft, role: str) -> bool:
    table = draft.tables["plugins"].get("moe_boundary")
    return table is not None and role in table.get("roles", [role])


def put_weights(draft: Draft, role: str, weights: str, side: str = "high") -> None:
    """Set a role's start from a file or a folder. With two experts, `side` picks one."""
    name = f"{role}_{side}" if has_experts(draft, role) else role
    key = "weights" if weights.endswith(".safetensors") else "model"
    draft.put(f"plugins.wan.roles.{name}.{key}", weights)


def allow_bidirectional_start(draft: Draft) -> None:
    """Let a bidirectional model run causally, as both source trainers do with no check."""
    tables = draft.tables["plugins"]
    wan, roles = tables["wan"], tables["wan"].get("roles", {})
    role = "causal_teacher" if "causal_teacher" in roles else "student"
    if not tables["sampler"].get("chunk_frames") or (role == "student" and "dmd" not in tables):
        return
    for name in [f"{role}_high", f"{role}_low"] if has_experts(draft, role) else [role]:
        start = {"model": wan["model"]} | roles.get(role, {}) | roles.get(name, {})
        if "weights" not in start and not is_causal(start["model"]):
            wan["allow_bidirectional_start"] = True
            draft.note(
                f"as in the source, {name} runs causally from {start['model']}. Unless that is "
                "causal already, the run is wasted: pass --from with a run of wan/ode_init"
            )


def lora_options(draft: Draft, rank: int, alpha: float, targets_key: str) -> dict[str, Any]:
    has_clip = "2.1-I2V" in architecture_of(draft.tables["plugins"]["wan"]["model"])
    layers = LORA_LAYERS | (CLIP_LAYERS if has_clip else {})
    requested = draft.take(targets_key, texts, None)
    parts = requested or DEFAULT_TARGETS
    targets = []
    for target, names in layers.items():
        matches = [any(part in name for part in parts) for name in names]
        if any(matches):
            targets.append(target)
        if any(matches) and not all(matches):
            draft.drop(targets_key, ", ".join(parts), "self- and cross-attention are adapted alike")
    if any("gate" in part for part in requested or ()):
        draft.drop(targets_key, "to_gate_compress", "VSA's gates get no adapter, and learn in full")
    return {"rank": rank, "alpha": alpha, "targets": targets}
