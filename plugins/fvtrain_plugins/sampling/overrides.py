"""Refuses each `--set` that a command which only samples or exports would ignore."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from fvtrain import Recipe, Run, UsageError
from fvtrain.config.recipe import walk
from fvtrain.system.installed import entry_points
from fvtrain_plugins.api import sampler_of

Key = tuple[str, ...]

# The kernel's keys that have an effect outside training.
KERNEL_KEYS = (
    *("run.device", "run.threads", "parallel.*", "roles.*.offload", "roles.*.stream"),
    "roles.*.compile",
    *(f"precision.{key}" for key in ("compute", "output", "frozen", "tf32")),
)
# The keys of model plugins that have an effect only in training.
TRAINING_KEYS = {
    "vsa": ("rate", "interval", "linear_steps"),
    "moe_boundary": ("train", "min_share"),
    "predictor_v4": ("regression",),
}
STUDENT_KEYS = ("steps", "shift", "solver", "guidance", "schedule", "chunk_frames")
SAMPLING_COMMANDS = ("sample", "fvtrain.load")
ONLY_TRAINING = "it applies to training alone"


def refuse_training_keys(overrides: Sequence[str], command: str, scores: bool = False) -> None:
    """Check before the model is opened. `scores` is whether `plugins.scores` is in use."""
    for key in overridden_keys(overrides):
        if key[0] in ("run", "checkpoint", "precision", "roles"):
            if key == ("run", "seed") and command != "export":
                raise _ignored(key, command, "--seed gives the seed")
            if not any(fnmatchcase(".".join(key), pattern) for pattern in KERNEL_KEYS):
                raise _ignored(key, command, ONLY_TRAINING)
        elif key[:2] == ("plugins", "scores"):
            if not scores:
                raise _ignored(key, command, "it applies to `eval` with --prompts or --clips")
        elif key[0] == "plugins" and len(key) > 1:
            is_training_key = len(key) > 2 and key[2] in TRAINING_KEYS.get(key[1], ())
            if is_training_key or _is_shipped_for_training(key[1]):
                raise _ignored(key, command, ONLY_TRAINING)


def refuse_unused_keys(run: Run, overrides: Sequence[str], command: str) -> None:
    """Check once the model is open, and has all its roles."""
    roles = {name for role in run.roles.values() for name in (role.name, role.kind)}
    if command == "export":  # it declares these later, for --extract-lora and --model-pt
        roles |= {"base", "base_high", "base_low", "critic"}
    has_teacher = bool(roles & {"teacher", "causal_teacher"})
    for key in overridden_keys(overrides):
        match key:
            case ("plugins", name, *_) if name not in run.plugins:
                raise _ignored(key, command, f"'{name}' is no part of the model")
            case ("plugins", _, "roles" | "bases", role, *_) if role not in roles:
                raise _ignored(key, command, f"it loads no '{role}'")
            case ("plugins", "sampler", "negative_prompt") if command in SAMPLING_COMMANDS:
                if sampler_of(run).sampler.guidance == 1 and not has_teacher:
                    raise _ignored(key, command, "plugins.sampler.guidance is 1")
            case ("plugins", "sampler", name) if command == "teacher-videos":
                if name in STUDENT_KEYS:
                    reason = "the teacher takes --steps, --shift and --guidance"
                    raise _ignored(key, command, reason)


def overridden_keys(overrides: Sequence[str]) -> Iterator[Key]:
    """Yield the keys that are set. Disabling a plugin or unsetting a key works in any command."""
    recipe = Recipe("--set")
    for assignment in overrides:
        if not assignment.startswith("!"):
            recipe.override(assignment)
    for key, value in walk(recipe.values):
        is_off = key[-1] == "enabled" and value is False
        is_table = isinstance(value, dict) and (value or len(key) != 2 or key[0] != "plugins")
        if not (is_off or is_table):
            yield key


def _is_shipped_for_training(plugin: str) -> bool:
    """Only shipped plugins count: another package's may have hooks that these commands call."""
    return any(
        getattr(entry.load(), "kind", "training") != "model"
        for entry in entry_points(group="fvtrain.plugins").select(name=plugin)
        if entry.module.startswith("fvtrain_plugins.")
    )


def _ignored(key: Key, command: str, reason: str) -> UsageError:
    return UsageError(f"--set {'.'.join(key)} would have no effect on `{command}`: {reason}")
