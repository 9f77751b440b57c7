"""The weight file that a role starts from. `fvtrain_plugins.weights` does the reading."""

from pathlib import Path

from fvtrain import Role, Run
from fvtrain_plugins.weights.files import FORMAT_VERSION, is_whole, read_metadata, read_tensors
from fvtrain_plugins.weights.plugin import StoredWeights
from fvtrain_plugins.weights.starts import start_of

__all__ = [
    "FORMAT_VERSION",
    "StoredWeights",
    "is_whole",
    "read_metadata",
    "read_tensors",
    "stored_path",
]


def stored_path(run: Run, role: Role) -> Path | None:
    """The uppermost of the files that `role` starts from, if it has any."""
    layers = start_of(run, role).layers
    return layers[-1].path if layers else None
