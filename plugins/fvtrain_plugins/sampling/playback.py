"""Puts a Python program's video into a file, or into a notebook."""

from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import av
from torch import Tensor

from fvtrain import UsageError, write_file
from fvtrain.system.outputs import make_folder
from fvtrain_plugins.data.pictures import open_container
from fvtrain_plugins.sampling import media
from fvtrain_plugins.sampling.inputs import as_pixels

TITLE = "Made with fvtrain"  # by which `save` knows its own files


def save(video: Tensor, path: Path, fps: float) -> Path:
    videos, path = as_pixels(video, "a video"), path.expanduser()
    if len(videos) > 1:
        raise UsageError(f"this is a batch of {len(videos)} videos; save one at a time")
    if path.suffix.lower() != ".mp4":
        raise UsageError(f"a video is saved as mp4, so {path} must end in .mp4")
    if path.exists() and not _was_saved(path):
        raise UsageError(f"{path} exists, and `save` did not write it; choose another name")
    make_folder(path.parent)
    write_file(path, _as_mp4(videos[0], fps))
    return path


class Player:
    """Jupyter, Colab and VS Code play it. It holds the file, so a saved notebook plays it too."""

    def __init__(self, video: Tensor, fps: float) -> None:
        self.files = [_as_mp4(frames, fps) for frames in as_pixels(video, "a video")]

    def _repr_html_(self) -> str:
        sources = (f"data:video/mp4;base64,{b64encode(file).decode()}" for file in self.files)
        return " ".join(f'<video src="{s}" controls autoplay loop muted></video>' for s in sources)


def _as_mp4(frames: Tensor, fps: float) -> bytes:
    return media.as_mp4(frames.transpose(0, 1), fps, TITLE)


def _was_saved(path: Path) -> bool:
    with suppress(av.FFmpegError, OSError), path.open("rb") as file, open_container(file) as mp4:
        return mp4.metadata.get("title") == TITLE
    return False
