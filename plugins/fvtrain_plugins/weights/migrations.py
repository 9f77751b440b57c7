"""What the weight files and checkpoints of earlier releases need in order to open."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from fvtrain import Checkpoint, Location, Run, Service, UsageError
from fvtrain_plugins.weights.files import file_exists, header_of, is_whole
from fvtrain_plugins.weights.rules import CURRENT_RULES, Rules

Model = TypeVar("Model")
# Release 0.2 misread a few files. A run that it trained on top of one goes on with that base.
RULES_OF_0_2 = Rules(
    nested_entries=False, named_formats=False, expert_adapters=False, foreign_configs=False
)


def load_on_stored_base(
    run: Run, load: Callable[[Rules], Model], fingerprint: str | None, is_pinned: bool
) -> Model:
    """Call `load` with the current rules, or with release 0.2's if the base needs those."""
    if run.find(_is_base_of_0_2(fingerprint)):
        return load(RULES_OF_0_2)
    try:
        return load(CURRENT_RULES)
    except UsageError:
        if is_pinned:  # the base may be a file that is refused today; its fingerprint will tell
            with suppress(UsageError):
                return load(RULES_OF_0_2)
        raise


def reload_as_0_2(
    run: Run, load: Callable[[Rules], Model], fingerprint: str, base_of: Callable[[Model], str]
) -> Model | None:
    """Return the model as release 0.2 read it, if its base then has the stored `fingerprint`."""
    try:
        model = load(RULES_OF_0_2)
    except UsageError:
        return None
    if base_of(model) != fingerprint:
        return None
    run.services[_is_base_of_0_2(fingerprint)] = True
    return model


def _is_base_of_0_2(fingerprint: str | None) -> Service[bool]:
    return Service(f"base_of_release_0_2.{fingerprint}")


def base_of_version_1(state: dict[str, Any], role: str, top: Location | None) -> dict[str, Any]:
    """A version 1 checkpoint has only its recipe to say what a role was trained on top of."""
    file = state["recipe"]["plugins"].get("stored_weights", {}).get("roles", {}).get(role)
    # Only a denoiser's header says whether it is whole, and only a denoiser has a base.
    if file is None or (top and header_of(top.path).get("whole") != "False"):
        return {}
    # An adapter that the role trained further is in `top`. A missing file is reported later.
    if top and file_exists(Path(file)) and not is_whole(Path(file)):
        return {}
    return {"files": [file]}


def alpha_of_version_1(path: Path, assumed_alpha: float | None) -> float:
    """A version 1 checkpoint has an adapter's alpha only in its recipe."""
    if (path.parent / "state.json").is_file():
        table = Checkpoint(path.parent).state["recipe"]["plugins"]["lora"]
        return float(table["alpha"] or table["rank"])
    if assumed_alpha is None:
        raise UsageError(
            f"{path} does not record its alpha; name it within its checkpoint, or set "
            "plugins.lora.alpha to the alpha that it was trained with"
        )
    return assumed_alpha
