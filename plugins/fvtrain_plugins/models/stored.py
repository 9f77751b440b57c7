"""Weight files that fvtrain saved, and the plugin that starts roles from them."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fvtrain import Options, Role, Run, UsageError, hookimpl, suggest

FORMAT_VERSION = 1


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} is not a readable safetensors file: {error}") from None
    version = metadata.get("format_version", "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise UsageError(f"{path} has format_version {version}, which needs a newer fvtrain")
    return metadata


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Map the file into memory; only what is then touched is read."""
    read_metadata(path)
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def is_whole(path: Path) -> bool:
    """Whether the file holds a whole model, and not only a part such as a LoRA adapter."""
    return read_metadata(path).get("whole") == "True"


def stored_path(run: Run, role: Role) -> Path | None:
    stored = run.services.get("stored_weights")
    return stored.options.roles.get(role.name) if stored else None


class StoredWeights:
    """Start roles from a checkpoint's weight files. `sample`, `eval` and `export` use it too."""

    kind = "model"
    provides = ("stored_weights",)

    class Options(Options):
        roles: dict[str, Path] = {}
        """For each role, a file such as `runs/a/latest/student_ema.safetensors`."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        for name, path in self.options.roles.items():
            if run.training and name not in run.roles:
                key = ("plugins", "stored_weights", "roles", name)
                raise run.recipe.error(key, f"no such role. {suggest(name, run.roles)}")
            if name in run.roles:
                read_metadata(path)
