"""What a Predictor's file says about its network, and whether that suits the recipe."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from fvtrain import Run, UsageError
from fvtrain_plugins.api import PREDICTOR
from fvtrain_plugins.methods.predictor_v4.designs import Name
from fvtrain_plugins.methods.predictor_v4.migrations import read_header


def record(network_options: dict[str, Any], timesteps: Sequence[float]) -> dict[str, str]:
    """Return the header entries that say how the network is built and called."""
    return {
        "design": network_options["design"],
        "source_blocks": json.dumps(network_options["source_blocks"]),
        "noise_share": json.dumps(network_options["noise_share"]),
        "timesteps": json.dumps(timesteps),
    }


def network_options(run: Run, path: Path, requested: dict[str, Any]) -> dict[str, Any]:
    """Return the file's options. They override a shipped recipe's, but must match the user's."""
    header = read_header(path)
    if "source_blocks" not in header:
        raise UsageError(f"{path} is not a Predictor that fvtrain saved")
    stored = {
        "design": header["design"],
        "source_blocks": json.loads(header["source_blocks"]),
        "noise_share": json.loads(header["noise_share"]),
    }
    if stored["design"] not in get_args(Name):
        raise UsageError(f"{path} has the design '{stored['design']}'; upgrade fvtrain")
    if stored["design"] == "v4":
        stored["noise_share"] = requested["noise_share"]  # which v4 does not use
    differing = {key: value for key, value in stored.items() if value != requested[key]}
    for key, value in differing.items():
        if run.recipe.is_own(run.key_of(PREDICTOR, key)):
            raise UsageError(f"{path} has {key.replace('_', ' ')} {value}, not {requested[key]}")
    if differing and run.training and not run.resuming:
        kept = ", ".join(f"{key} = {json.dumps(value)}" for key, value in differing.items())
        run.note(f"the Predictor keeps the form of {path}: {kept}")
    return stored


def check_timesteps(path: Path, timesteps: Sequence[float]) -> None:
    trained = json.loads(read_header(path)["timesteps"])
    if [round(t, 2) for t in trained] != [round(t, 2) for t in timesteps]:
        raise UsageError(f"{path} was trained for the timesteps {trained}, not {timesteps}")


def check_step(path: Path, expected: int) -> None:
    if (step := int(read_header(path)["predictor_step"])) != expected:
        raise UsageError(f"{path} is from step {step}, but init_step is {expected}")
