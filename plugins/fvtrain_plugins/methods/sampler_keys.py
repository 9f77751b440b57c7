"""Options of the sampler that a method cannot honour."""

from fvtrain import Run
from fvtrain_plugins.api import SAMPLER, sampler_of


def require_chunks(run: Run, key: tuple[str, ...]) -> None:
    """Refuse the option `key` for a bidirectional student."""
    if not sampler_of(run).causal:
        raise run.recipe.error(key, f"needs {'.'.join(run.key_of(SAMPLER, 'chunk_frames'))}")


def note_unused_negative_prompt(run: Run) -> None:
    """For a method that has no guided teacher."""
    if sampler_of(run).sampler.guidance == 1:
        reason = "neither training nor the student is guided"
        run.note_unused(run.key_of(SAMPLER, "negative_prompt"), reason)


def refuse_context_noise(run: Run, method: str) -> None:
    """For a method that trains on clean history."""
    if sampler_of(run).sampler.context_noise and not run.resuming:
        problem = (
            f"{method} trains on clean history, so the student would sample from a history that it "
            "has never seen. Leave the key out, and --set it in `sample` to try it there"
        )
        raise run.recipe.error(run.key_of(SAMPLER, "context_noise"), problem)
