"""How often rollouts exit at each step, which decides how often the Predictor learns."""

from dataclasses import dataclass
from statistics import fmean

from fvtrain import Run
from fvtrain_plugins.api import ROLLOUT, sampler_of


@dataclass
class ExitCounts:
    """The student's exits so far. The fields are saved in checkpoints."""

    exit_counts: list[int]  # by step of the trained schedule
    other_exits: int = 0  # older checkpoints lack it

    def add(self, exit_index: int) -> None:
        if exit_index < len(self.exit_counts):
            self.exit_counts[exit_index] += 1
        else:
            self.other_exits += 1

    def metrics(self) -> dict[str, int]:
        counts = {
            f"exit_count_{'p' if step else 'f'}{step}": count
            for step, count in enumerate(self.exit_counts)
        }
        return counts | ({"exit_count_other": self.other_exits} if self.other_exits else {})


def expected_updates(run: Run) -> int | None:
    """Return how many updates the Predictor can expect, or None if the exits are FPPP's."""
    rollout, sampler = run.find(ROLLOUT), sampler_of(run).sampler
    if rollout is None:
        return None
    exits = rollout.student_exits
    if not sampler.schedule and max(exits) < len(sampler.timesteps):
        return None
    share = fmean(rollout.schedules[index].ends_in_prediction for index in exits)
    return max(1, round(share * run.settings.run.steps))
