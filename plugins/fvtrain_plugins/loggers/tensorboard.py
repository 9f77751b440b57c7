"""The `tensorboard` plugin."""

import io
import json
import textwrap
import time
from pathlib import Path
from typing import Any

from fvtrain_plugins.loggers.tracker import Tracker, TrackerOptions

GIF_SIDE = 416  # pixels


class TensorBoardBackend:
    def __init__(
        self, folder: Path, run_id: str, step: int, config: dict[str, Any], options: dict[str, Any]
    ) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.event, self.text = Event, text_pb
        self.writer = EventFileWriter(str(folder))
        # This hides what a killed run logged after its last checkpoint.
        first_hidden = step + 1 if step else 0
        self._add(first_hidden, session_log={"status": SessionLog.START})
        recipe = textwrap.indent(json.dumps(config, indent=2), "\t")
        self._add(step, summary=text_pb("recipe", recipe))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step, summary={"value": scalars})

    def video(self, step: int, name: str, path: str, caption: str) -> None:
        """TensorBoard plays no mp4, but it shows animated images."""
        import av

        with av.open(path) as container:
            rate = float(container.streams.video[0].average_rate or 16)
            frames = [frame.to_image() for frame in container.decode(video=0)]
        for frame in frames:
            frame.thumbnail((GIF_SIDE, GIF_SIDE))
        first, *rest = frames
        gif = io.BytesIO()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / rate, loop=0)
        image = {
            "height": first.height,
            "width": first.width,
            "encoded_image_string": gif.getvalue(),
        }
        self._add(step, summary={"value": [{"tag": name, "image": image}]})
        self._add(step, summary=self.text(f"{name}/caption", textwrap.indent(caption, "\t")))

    def finish(self, error: str | None) -> None:
        self.writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self.writer.add_event(self.event(wall_time=time.time(), step=step, **content))
        self.writer.flush()


class TensorBoard(Tracker):
    """Writes event files into the run's `tensorboard/` folder."""

    library, backend = "tensorboard", TensorBoardBackend
    Options = TrackerOptions
