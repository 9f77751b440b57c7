"""The `wandb` plugin."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fvtrain_plugins.loggers.tracker import Tracker, TrackerOptions

LIMITS = {
    "project": Annotated[str, Field(max_length=128, pattern=r"^[^/\\#?%:]+$")],
    "tags": list[Annotated[str, Field(min_length=1, max_length=64)]],
}


class WandBBackend:
    def __init__(
        self, folder: Path, run_id: str, step: int, config: dict[str, Any], options: dict[str, Any]
    ) -> None:
        online = options["mode"] == "online"
        if not online:
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # which would connect in any mode
        import wandb

        self.library = wandb
        # This process's command line and output are not the run's.
        settings = wandb.Settings(console="off", x_disable_meta=True, quiet=True)
        self.run = wandb.init(
            dir=folder,
            id=run_id,
            resume="allow" if online else None,
            config=config,
            settings=settings,
            **options,
        )

    def scalars(self, step: int, values: dict[str, float]) -> None:
        # Given a step, W&B would hold the values back until the next one comes.
        self.run.log(values, step=step, commit=True)

    def video(self, step: int, name: str, path: str, caption: str) -> None:
        video = self.library.Video(path, caption=caption, format="mp4")
        # A committed step takes nothing more, so a video that comes late goes with the next.
        self.run.log({name: video}, step=max(step, self.run.step))

    def finish(self, error: str | None) -> None:
        self.run.finish(exit_code=1 if error else 0)


class WandB(Tracker):
    """Logs to Weights & Biases. Online, it takes its key from `WANDB_API_KEY` or `wandb login`."""

    library, backend = "wandb", WandBBackend
    keeps_first_value, limits = True, LIMITS

    class Options(TrackerOptions):
        mode: Literal["offline", "online"] = "offline"
        """Only `online` connects to the service."""
        project: str = "fvtrain"
        """The project that the run is logged to."""
        entity: str | None = None
        """The user or team. Unset: your default."""
        name: str | None = None
        """The run's name. Unset: the run folder's name."""
        notes: str | None = None
        """A text that is shown with the run."""
        tags: list[str] = []
        """Labels that are shown with the run."""
