"""Reads a launch script or a config, and picks the translator for it."""

from pathlib import Path

from fvtrain import UsageError
from fvtrain_plugins.data.tables import read_text
from fvtrain_plugins.importing import detection, fastvideo, modular, self_forcing
from fvtrain_plugins.importing.draft import Draft

MAX_BYTES = 1_000_000
OTHER_FILES = {".py": "a Python program", ".toml": "TOML, as a recipe is", ".json": "JSON"}


def convert_file(path: Path) -> Draft:
    """Translate the file, and check the result. The draft's `text()` is the recipe's TOML."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is no script or config: it has over {MAX_BYTES:,} bytes")
        source = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    draft = _translate(source, path)

    from fvtrain_plugins.importing.validation import validation_error  # it imports torch

    if error_text := validation_error(draft.tables):
        draft.require(error_text)
    return draft


def _translate(source: str, path: Path) -> Draft:
    name, suffix = str(path), path.suffix.lower()
    if suffix in OTHER_FILES:
        raise UsageError(f"{name} is {OTHER_FILES[suffix]}; import reads shell scripts and YAML")
    if suffix not in (".yaml", ".yml"):
        return fastvideo.translate(source, name)
    config = detection.read_yaml(source, name)
    if isinstance(config.get("models"), dict) or isinstance(config.get("method"), dict):
        return modular.translate(config, name)
    return self_forcing.translate(source, name)
