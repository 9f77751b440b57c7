"""The `swanlab` plugin."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fvtrain_plugins.loggers.tracker import Tracker, TrackerOptions

LIMITS = {
    "project": Annotated[str, Field(max_length=100, pattern=r"^[0-9a-zA-Z_\-+.]+$")],
    "workspace": Annotated[str, Field(max_length=25, pattern=r"^[0-9a-zA-Z_\-]+$")],
    "name": Annotated[str, Field(max_length=512)],
    "description": Annotated[str, Field(max_length=1024)],
    "tags": Annotated[list[Annotated[str, Field(max_length=512)]], Field(max_length=30)],
}


class SwanLabBackend:
    def __init__(
        self, folder: Path, run_id: str, step: int, config: dict[str, Any], options: dict[str, Any]
    ) -> None:
        import swanlab

        self.library = swanlab
        # This process's command line and output are not the run's.
        probe = {"runtime": False, "git": False, "monitor": options["mode"] == "online"}
        settings = swanlab.Settings(terminal={"proxy_type": "none"}, probe=probe)
        chosen = {name: value for name, value in options.items() if value}
        self.run = swanlab.init(
            log_dir=str(folder),
            id=run_id,
            resume="allow",
            config=config,
            settings=settings,
            **chosen,
        )

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values, step=step)

    def video(self, step: int, name: str, path: str, caption: str) -> None:
        self.run.log({name: self.library.Video(path, caption=caption)}, step=step)

    def finish(self, error: str | None) -> None:
        self.run.finish(state="crashed" if error else "success", error=error)


class SwanLab(Tracker):
    """Logs to SwanLab. Online, it takes its key from `SWANLAB_API_KEY` or `swanlab login`."""

    library, backend = "swanlab", SwanLabBackend
    keeps_first_value, limits = True, LIMITS

    class Options(TrackerOptions):
        mode: Literal["offline", "online", "local", "disabled"] = "offline"
        """Only `online` connects to the service. `local` needs the swanboard package."""
        project: str = "fvtrain"
        """The project: letters, digits and `_-+.`."""
        workspace: str | None = None
        """The workspace. Unset: your personal one."""
        name: str | None = None
        """The run's name. Unset: the run folder's name."""
        description: str | None = None
        """A text that is shown with the run."""
        tags: list[str] = []
        """Labels that are shown with the run."""

    def problem_with(self, key: str, value: object) -> str | None:
        if (key, value) == ("mode", "local") and find_spec("swanboard") is None:
            return "`local` needs: pip install swanboard"
        return super().problem_with(key, value)
