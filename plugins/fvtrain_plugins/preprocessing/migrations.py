"""Lets the command that began a dataset under release 0.1 or 0.2 finish it with the same settings.

Those releases cropped every clip, took bare prompts for a model that starts from an image, and
gave two experts the default guidance of one. They recorded no fingerprints of the networks.
"""

from pathlib import Path
from typing import Any

from fvtrain_plugins.data.dataset_folder import MODELS, DatasetFolder

RETIRED_KEYS = ("model",)  # the model's path, which says nothing of its weights


def is_old_manifest(manifest: dict[str, Any]) -> bool:
    return MODELS not in manifest


def is_old_dataset(output: Path) -> bool:
    return bool(_old_manifest(output))


def old_teacher_guidance(output: Path) -> float | list[float] | None:
    return _old_manifest(output).get("teacher_guidance")


def _old_manifest(output: Path) -> dict[str, Any]:
    """Return an empty one unless an old release has written samples there."""
    folder = DatasetFolder(output)
    manifest = folder.manifest()
    return manifest if manifest and is_old_manifest(manifest) and folder.has_data() else {}
