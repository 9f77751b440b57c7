"""The steps that another program must take with an exported model."""

import shutil
from pathlib import Path

from fvtrain import Run
from fvtrain_plugins.api import CHECKPOINT, sampler_of, spaced_timesteps, write_json
from fvtrain_plugins.model.schedule import taken
from fvtrain_plugins.weights.pipelines import read_json

LISTED_MODULE, LISTED_CLASS = "listed_scheduler", "ListedScheduler"


def visited_timesteps(run: Run) -> list[float]:
    """Without those that the schedule skips. Full takes the Predictor's."""
    sampler = sampler_of(run).sampler
    letters = sampler.parse(sampler.default_schedule).later
    return [sampler.timesteps[index] for index in taken(letters)]


def visited_sigmas(run: Run) -> list[float]:
    return [round(timestep / 1000, 9) for timestep in visited_timesteps(run)]


def renoises(run: Run) -> bool:
    return sampler_of(run).sampler.solver == "renoise"


def guidances(run: Run) -> tuple[float, float]:
    """That of the high-noise expert, and that of the low-noise one."""
    guidance = sampler_of(run).sampler.guidance
    return guidance if isinstance(guidance, tuple) else (guidance, guidance)


def is_distilled(run: Run) -> bool:
    """A fine-tune's steps were only those of its validation. It had no teacher, and no critic."""
    sampling, checkpoint = sampler_of(run), run.find(CHECKPOINT)
    evenly = spaced_timesteps(len(sampling.timesteps), sampling.options.shift)
    roles = checkpoint.state["recipe"]["roles"] if checkpoint else ()
    had_others = any(not name.startswith("student") for name in roles)
    return had_others or renoises(run) or visited_timesteps(run) != evenly


def write_listed_scheduler(run: Run, folder: Path) -> None:
    """In place of the family's. diffusers then refuses the pipeline without trust_remote_code."""
    config = {
        "_class_name": LISTED_CLASS,
        "listed_sigmas": visited_sigmas(run),
        "stochastic_sampling": renoises(run),
    }
    write_json(folder / "scheduler" / "scheduler_config.json", config)
    code = f"{LISTED_MODULE}.py"
    shutil.copyfile(Path(__file__).with_name(code), folder / "scheduler" / code)
    index = read_json(folder / "model_index.json") or {}
    write_json(folder / "model_index.json", index | {"scheduler": [LISTED_MODULE, LISTED_CLASS]})
