"""`--from`: which of an earlier run's weights each role of this run takes."""

from dataclasses import replace
from typing import NamedTuple

from fvtrain import Role, Run, UsageError
from fvtrain_plugins.api import CarriesSources, Denoiser, family_of
from fvtrain_plugins.protocols.family import name_of_family
from fvtrain_plugins.weights.starts import Start, Trained, keys_on_command_line, weight_keys


class Inherited(NamedTuple):
    start: Start
    earlier: Trained
    description: str


def inherit(run: Run, role: Role, earlier: Trained) -> Inherited | None:
    """Return what `role` takes from `earlier`, if anything. Two experts may take one model."""
    name = role.name if role.name in earlier.starts else role.kind
    if name not in earlier.starts:
        if f"{role.kind}_high" in earlier.starts and not keys_on_command_line(run, role):
            raise UsageError(
                f"{earlier} has two experts, but role '{role.name}' has one; select "
                f"plugins.moe_boundary, or name one expert's weights with --set"
            )
        return None
    if keys_on_command_line(run, role):
        return None
    learned = name in earlier.descriptions
    # A recipe that names its teacher means that one, whichever taught the earlier stage.
    if not learned and role.kind != "student" and weight_keys(run, role):
        return None
    start = earlier.starts[name]
    is_denoiser = Denoiser.find(run, role.kind) is not None
    if is_denoiser and (plugin := name_of_family(run)) not in earlier.tables and not start.whole:
        raise UsageError(f"{earlier} is of another model family: it has no plugins.{plugin}")
    if is_denoiser and start.source is None and start.whole is None:
        start = replace(start, source=_family_source(run, earlier, name, role.kind))
    if not (start.top or start.files or start.source):
        return None
    return Inherited(start, earlier, earlier.descriptions.get(name, f"the frozen {name}"))


def _family_source(run: Run, earlier: Trained, name: str, kind: str) -> dict[str, object] | None:
    family, plugin = family_of(run), name_of_family(run)
    if not isinstance(family, CarriesSources):
        return None
    return dict(family.source_in(earlier.tables[plugin], name, kind))
