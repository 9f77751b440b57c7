"""What a Predictor's file says about its network, and whether that suits the recipe."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fvtrain import Run, UsageError
from fvtrain_plugins.api import read_metadata

TABLE = ("plugins", "predictor_v4")


def record(form: dict[str, Any], timesteps: Sequence[float]) -> dict[str, str]:
    """`form` holds the options that a network is built and called by."""
    return {
        "design": form["design"],
        "source_blocks": json.dumps(form["source_blocks"]),
        "noise_share": json.dumps(form["noise_share"]),
        "timesteps": json.dumps(timesteps),
    }


def form_of(run: Run, path: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """The file's own. It outranks a shipped recipe's defaults, but not what the user has set."""
    header = read_metadata(path)
    if "source_blocks" not in header:
        raise UsageError(f"{path} is not a Predictor that fvtrain saved")
    form = {
        "design": header.get("design", "v4"),
        "source_blocks": json.loads(header["source_blocks"]),
        "noise_share": json.loads(header.get("noise_share", "1.0")),
    }
    if form["design"] not in ("v4", "refiner"):
        raise UsageError(f"{path} has the design '{form['design']}'; upgrade fvtrain")
    if form["design"] == "v4":
        form["noise_share"] = asked["noise_share"]  # which it does not use
    differing = {key: value for key, value in form.items() if value != asked[key]}
    for key, value in differing.items():
        if run.recipe.is_own((*TABLE, key)):
            raise UsageError(f"{path} has {key.replace('_', ' ')} {value}, not {asked[key]}")
    if differing and run.training and not run.resuming:
        kept = ", ".join(f"{key} = {json.dumps(value)}" for key, value in differing.items())
        run.note(f"the Predictor keeps the form of {path}: {kept}")
    return form


def check_timesteps(path: Path, timesteps: Sequence[float]) -> None:
    trained = json.loads(read_metadata(path)["timesteps"])
    if [round(t, 2) for t in trained] != [round(t, 2) for t in timesteps]:
        raise UsageError(f"{path} was trained for the timesteps {trained}, not {timesteps}")


def check_step(path: Path, expected: int) -> None:
    if (step := int(read_metadata(path)["predictor_step"])) != expected:
        raise UsageError(f"{path} is from step {step}, but init_step is {expected}")
