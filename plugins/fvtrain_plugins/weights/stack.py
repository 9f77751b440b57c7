"""A role's starting weights as a model with files laid over it, and the checks of its base."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from fvtrain import Location, Role, Run, UsageError, fingerprint
from fvtrain_plugins.weights.files import header_of
from fvtrain_plugins.weights.overlays import Overlay, with_overlays
from fvtrain_plugins.weights.starts import Start


@dataclass
class Stack:
    run: Run
    role: Role
    start: Start
    source: str  # where `bottom` comes from, for messages
    bottom: dict[str, Tensor]  # the family's weights, or a whole file's
    overlays: list[tuple[Location, Overlay]] = field(default_factory=list)  # the lowest first
    _fingerprints: dict[int, str] = field(init=False, default_factory=dict)  # by height

    @property
    def base_height(self) -> int:
        """The number of overlays that belong to the base: all but what the role learned."""
        return len(self.overlays) - bool(self.start.top and self.overlays)

    def fingerprint(self, height: int) -> str:
        """Return the fingerprint of the weights with the lowest `height` overlays merged in."""
        if height not in self._fingerprints:
            weights = with_overlays(self.bottom, [overlay for _, overlay in self.overlays[:height]])
            self._fingerprints[height] = fingerprint(weights, self.run.ranks)
        return self._fingerprints[height]

    def base_fingerprint(self) -> str:
        return self.fingerprint(self.base_height)

    def describe(self, overlays: Sequence[tuple[Location, Overlay]]) -> str:
        return " with ".join([self.source, *(file for file, _ in overlays)])

    def check_adapter(self, index: int) -> None:
        """Refuse an overlay whose header names another base. LoRAs add up, so any may intervene."""
        file, overlay = self.overlays[index]
        expected = header_of(Path(overlay.source)).get("base_fingerprint")
        if expected in (None, self.start.fingerprint):
            return
        if expected not in map(self.fingerprint, range(index, -1, -1)):
            base = self.describe(self.overlays[:index])
            problem = f"{file} was trained on another base ({expected}) than {base}"
            self.refuse_other_base(problem, "--from with its run brings both")

    def refuse_other_base(self, problem: str, remedy: str) -> None:
        """An adapter still loads on another base, and then makes worse videos with no error."""
        if not self.start.strict:
            self.run.note(f"warning: {problem}")
            return
        flag = f"--set plugins.stored_weights.bases.{self.role.name}.strict=false"
        flag = "--allow-changes" if self.run.resuming else flag
        raise UsageError(f"{problem}. {remedy}; if you mean it, pass {flag}")
