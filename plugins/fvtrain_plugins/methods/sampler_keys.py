"""Keys of the sampler that a method cannot honour."""

from fvtrain import Run
from fvtrain_plugins.api import sampler_of

TABLE = ("plugins", "sampler")


def note_unused_negative_prompt(run: Run) -> None:
    """For a method that has no guided teacher."""
    if sampler_of(run).sampler.guidance == 1:
        run.note_unused((*TABLE, "negative_prompt"), "neither training nor the student is guided")


def refuse_context_noise(run: Run, method: str) -> None:
    """For a method that trains on clean history."""
    if sampler_of(run).sampler.context_noise and not run.resuming:
        problem = (
            f"{method} trains on clean history, so the student would sample from a history that it "
            "has never seen. Leave the key out, and --set it in `sample` to try it there"
        )
        raise run.recipe.error((*TABLE, "context_noise"), problem)
