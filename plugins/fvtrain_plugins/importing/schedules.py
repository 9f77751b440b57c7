"""FastVideo's learning-rate schedules."""

from typing import Any

from fvtrain_plugins.importing.draft import Draft
from fvtrain_plugins.importing.readers import integer, number

SCHEDULES = {
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine_restarts",
    "cosine_with_min_lr": "cosine_clamped",
    **{name: name for name in ("constant", "linear", "cosine", "polynomial")},
}
POLYNOMIAL_END = 1e-7  # an absolute rate, not a share of the peak


class Schedules:
    """The settings that all roles' schedules share. `table` is the prefix of the source's keys."""

    def __init__(self, draft: Draft, table: str, total: int | None, warmup: int) -> None:
        self.draft, self.total = draft, total
        self.warmup = draft.take(f"{table}lr_warmup_steps", integer, warmup)
        self.cycles = draft.take(f"{table}lr_num_cycles", integer, 0)
        self.power = draft.take(f"{table}lr_power", number, 0.0)
        self.floor = draft.take(f"{table}min_lr_ratio", number, 0.5)

    def put(self, role: str, key: str, pace: int = 1) -> None:
        """Set a role's schedule. The source's advances by `pace` steps at each of its updates.

        The source's lasts max_train_steps, so a role with fewer updates never reaches its end.
        """
        name = self.draft.take(key, str, "constant")
        if name not in SCHEDULES:
            self.draft.drop(key, name, "the rate is left constant")
        elif name != "constant":  # which ignores even the warm-up
            options = self.draft.tables["roles"][role]
            options |= self._shape(SCHEDULES[name], options.get("lr"))
            options["warmup"] = -(-self.warmup // pace)
            if self.total and pace == 1 and options["schedule"] != "constant":
                options["schedule_updates"] = self.total

    def _shape(self, schedule: str, peak: float | None) -> dict[str, Any]:
        match schedule:
            case "cosine_restarts" if self.cycles:
                return {"schedule": schedule, "cycles": self.cycles}
            case "polynomial" if self.power:
                floor = min(1.0, POLYNOMIAL_END / peak) if peak else 0.0
                return {"schedule": schedule, "power": self.power, "floor": floor}
            case "cosine_restarts" | "polynomial":
                self.draft.note("with no lr_num_cycles or lr_power, FastVideo's rate never falls")
                return {"schedule": "constant"}
            case "cosine_clamped":
                return {"schedule": schedule, "floor": self.floor}
        return {"schedule": schedule}
