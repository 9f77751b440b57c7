"""Phased DMD (arXiv 2510.27684)."""

from bisect import bisect_right
from typing import Annotated

from pydantic import Field

from fvtrain import Batch, Options, Run, hookimpl
from fvtrain_plugins.api import DMD, ROLLOUT, critic_of, dmd_scoring, flow, sampler_of, teacher_of

SHARES = 1000  # how finely DMD draws its timesteps


class PhasedDmd:
    """Judges the high-noise steps on the noisy state that they hand over, not on a whole video.

    The critic's high-noise expert is fitted to that state, and its low-noise one to whole videos.
    """

    needs = (DMD, ROLLOUT)

    class Options(Options):
        margin: Annotated[float, Field(gt=0, lt=1)] = 0.02
        """The state is scored this far above its own timestep, as a share before DMD's shift."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def configure(self, run: Run) -> None:
        table, rollout, sampler = run.key_of(self), run.get(ROLLOUT), sampler_of(run).sampler
        self.dmd, self.critic, self.teacher = run.get(DMD), critic_of(run), teacher_of(run)
        if self.critic.boundary is None:
            problem = (
                "needs two critics. For one network, set plugins.moe_boundary.roles = ['critic']"
            )
            raise run.recipe.error(table, problem)
        steps, self.timesteps = sampler.trained_schedule.steps, sampler.timesteps
        low = [step for step in steps if self.timesteps[step] < self.critic.boundary]
        if not low or not rollout.has_grid:
            problem = (
                f"needs a step at a fixed timestep below the boundary, {self.critic.boundary:g}"
            )
            raise run.recipe.error(table, problem)
        self.handover = low[0]
        rollout.keep_exit_input(".".join(table))
        rollout.limit_exits("critic", [steps[-len(low) - 1], steps[-1]])

    @hookimpl(trylast=True)  # after DMD and the rollout
    def check(self, run: Run) -> None:
        level, rollout = self.timesteps[self.handover], run.get(ROLLOUT)
        below = bisect_right(
            range(SHARES), level, key=lambda n: self.dmd.score_timestep(n / SHARES)
        )
        self.first_share = below / SHARES + self.options.margin
        if self.first_share >= 1:
            problem = f"leaves no timestep above {level:g} to score at; raise DMD's max_timestep"
            raise run.recipe.error(run.key_of(self, "margin"), problem)
        exits = rollout.exits if run.settings.run.critic_updates else rollout.student_exits
        steps = [rollout.schedules[index].steps[-1] for index in exits]
        self.critic.expect(flow.quantile_of([self.timesteps[step] for step in steps]))

    def _above_handover(self, share: float) -> float:
        return self.dmd.score_timestep(self.first_share + (1 - self.first_share) * share)

    @dmd_scoring.impl
    def score_by_phase(self, run: Run, batch: Batch, scoring: flow.Scoring) -> flow.Scoring:
        rollout, noise = run.get(ROLLOUT), scoring.noising.noise
        step = rollout.exit_step(batch)
        if step >= self.handover:
            return scoring._replace(critic_timestep=self.timesteps[step])
        drawn = [
            row[0] for row in self.teacher.draw_timesteps(batch, "score", self._above_handover)
        ]
        noising = flow.Noising(noise, flow.as_timesteps(drawn, noise), drawn[0])
        state = rollout.handed_over(batch, self.handover)
        s, t = flow.sigma(self.timesteps[self.handover]), flow.sigma(noising.timesteps)
        kept = (1 - t) / (1 - s)
        added = (t**2 - (kept * s) ** 2) ** 0.5
        noisy = kept * state + added * noise
        target = noise * (t + (1 - t) * (s / (1 - s)) ** 2) / added - state / (1 - s)
        return flow.Scoring(noising, noisy, target, self.timesteps[step], noisy)
