"""Makes the numbered videos of one `sample` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain.system.job_environment import rank_and_world
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.digests import json_sha256
from fvtrain_plugins.data.image_prompts import PromptWithImages
from fvtrain_plugins.sampling import media
from fvtrain_plugins.sampling.growing import GrowingVideo, write_streamed
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.model import Model
from fvtrain_plugins.sampling.numbered import NumberedFolder, numbered_folder
from fvtrain_plugins.sampling.provenance import provenance_of

# The indices of the prompts that are sampled together, and the size of their images.
PromptBatch = tuple[list[int], Sides | None]


@dataclass
class NumberedJob:
    model: Model
    prompts: Sequence[PromptWithImages]
    schedule: str
    seed: int
    frames: int | None
    long_video: LongVideo | None  # if the videos are streamed
    switches: dict[int, str]  # each later prompt, by its first latent frame
    extras: dict[str, Any]  # added to each video's line in prompts.jsonl

    def write(self, batches: Sequence[PromptBatch], path: Path) -> None:
        """Write this rank's batches. Under torchrun or Slurm, the ranks take them in turn."""
        rank, world = rank_and_world()
        self.model.note_cut_prompts([each.prompt for each in self.prompts])
        with numbered_folder(path, self._digest(rank, world, batches)) as folder:
            if done := len(folder.done):
                self.model.run.note(f"an interrupted job has made {done} of these already")
            for indices, _ in batches[rank::world]:
                rows = {row: index for row, index in enumerate(indices) if index not in folder.done}
                if rows and self.long_video:
                    self._stream(self._arguments(indices), rows, folder)
                elif rows:
                    self._write_whole(self._arguments(indices), rows, folder)

    def _arguments(self, indices: list[int]) -> dict[str, Any]:
        """Return the arguments of `generate` or `stream` for one batch."""
        prompts, images, controls = zip(*(self.prompts[index] for index in indices), strict=True)
        columns = map(list, zip(*images, strict=True))
        return {
            "prompt": prompts,
            "frames": self.long_video.frames if self.long_video else self.frames,
            "seed": self.seed,
            "number": indices[0],
            "schedule": self.schedule,
            "controls": {name: [dict(own)[name] for own in controls] for name, _ in controls[0]},
            **dict(zip(("image", "last_image"), columns, strict=False)),
        }

    def _write_whole(
        self, arguments: dict[str, Any], rows: dict[int, int], folder: NumberedFolder
    ) -> None:
        videos = self.model.generate(**arguments)
        for row, index in rows.items():
            write = partial(_write_video, videos[row], self.model.fps, self.prompts[index].prompt)
            folder.add(index, self._entry(index), write)

    def _stream(
        self, arguments: dict[str, Any], rows: dict[int, int], folder: NumberedFolder
    ) -> None:
        run, stream, frames = self.model.run, self.model.stream(**arguments), arguments["frames"]
        files = {
            row: (GrowingVideo(folder.folder, folder.next_number), self.prompts[index].prompt)
            for row, index in rows.items()
        }
        try:
            speed = write_streamed(run, stream, frames, self.switches, files)
            run.note(f"{frames} frames, with {self.model.decoder_name}: {speed}")
            for row, (file, _) in files.items():
                folder.add(rows[row], self._entry(rows[row]) | speed._asdict(), file.copy_to)
                file.discard()
        finally:
            for file, _ in files.values():
                if file.path:
                    run.note(f"what was made is in {file.path}")

    def _entry(self, index: int) -> dict[str, Any]:
        prompt, images, controls = self.prompts[index]
        entry = {"prompt": prompt, "schedule": self.schedule, "seed": self.seed} | self.extras
        entry |= {name: str(source) for name, source in controls}
        return entry | dict(zip(("image", "last_image"), map(str, images), strict=False))

    def _digest(self, *share: object) -> str:
        entries = [self._entry(index) for index in range(len(self.prompts))]
        files: list[object] = [image for prompt in self.prompts for image in prompt.images]
        files += [source for prompt in self.prompts for _, source in prompt.controls]
        stamps = [(repr(file), Path(str(file)).stat().st_mtime_ns) for file in files]
        streamed = str(self.long_video.causal) if self.long_video else None
        model = provenance_of(self.model.run, self.schedule, self.seed)
        return json_sha256([model, streamed, entries, stamps, share])


def _write_video(video: Tensor, fps: float, caption: str, draft: Path) -> None:
    draft.write_bytes(media.as_mp4(video.transpose(0, 1), fps, caption))
