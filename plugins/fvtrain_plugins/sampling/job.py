"""Makes the numbered videos of one `sample` command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import Run
from fvtrain_plugins.api import family_of, sampler_of
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.image_prompts import PromptWithImages, note_cut_prompts, read_images
from fvtrain_plugins.sampling import media
from fvtrain_plugins.sampling.growing import GrowingVideo
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.numbered import NumberedFolder, numbered_folder
from fvtrain_plugins.sampling.provenance import digest, made_from
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.streamed_files import write_streamed

# The places in the list of prompts that are sampled together, and the size of their images.
Batch = tuple[list[int], Sides | None]


@dataclass
class Job:
    run: Run
    asked: Sequence[PromptWithImages]
    schedule: str
    seed: int
    long: LongVideo | None  # if the videos are streamed
    switches: dict[int, str]  # the prompts that take over at some of their latent frames
    listed: dict[str, Any]  # more for each video's line in prompts.jsonl

    def write(self, batches: Sequence[Batch], path: Path) -> None:
        """Under torchrun or the Slurm script, the ranks take the batches in turns."""
        rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        note_cut_prompts(self.run, [cue.prompt for cue in self.asked])
        with numbered_folder(path, self._digest(rank, world, batches)) as folder:
            if folder.done:
                self.run.note(f"an interrupted job has made {len(folder.done)} of these already")
            for places, sides in batches[rank::world]:
                rows = {row: place for row, place in enumerate(places) if place not in folder.done}
                if not rows:
                    continue
                cues = [self.asked[place] for place in places]
                images = [read_images(cue.images, sides) for cue in cues] if sides else []
                prompts = [cue.prompt for cue in cues]
                request = Request.of(self.run, prompts, self.seed, places[0], images)
                if self.long:
                    self._stream(self.long, request, rows, folder)
                else:
                    self._write_whole(request, rows, folder)

    def _write_whole(self, request: Request, rows: dict[int, int], folder: NumberedFolder) -> None:
        videos = request.videos(sampler_of(self.run).sampler, self.schedule)
        fps = family_of(self.run).codec.fps
        for row, place in rows.items():
            write = partial(_write_video, videos[row], fps, self.asked[place].prompt)
            folder.add(place, self._entry(place), write)

    def _stream(
        self, long: LongVideo, request: Request, rows: dict[int, int], folder: NumberedFolder
    ) -> None:
        files = {
            row: (GrowingVideo(folder.folder, folder.next_number), self.asked[place].prompt)
            for row, place in rows.items()
        }
        try:
            speed = write_streamed(long, request, self.schedule, self._switch_texts, files)
            self.run.note(f"{long.frames} frames: {speed}")
            for row, (file, _) in files.items():
                folder.add(rows[row], self._entry(rows[row]) | speed._asdict(), file.copy_to)
                file.discard()
        finally:
            for file, _ in files.values():
                if file.path:
                    self.run.note(f"what was made is in {file.path}")

    @cached_property
    def _switch_texts(self) -> dict[int, Tensor]:
        encode = family_of(self.run).codec.encode_text
        return {frame: encode([prompt]) for frame, prompt in self.switches.items()}

    def _entry(self, place: int) -> dict[str, Any]:
        cue = self.asked[place]
        entry = {"prompt": cue.prompt, "schedule": self.schedule, "seed": self.seed} | self.listed
        return entry | dict(zip(("image", "last_image"), map(str, cue.images), strict=False))

    def _digest(self, *share: object) -> str:
        entries = [self._entry(place) for place in range(len(self.asked))]
        images = [image for cue in self.asked for image in cue.images]
        stamps = [(repr(image), Path(str(image)).stat().st_mtime_ns) for image in images]
        streamed = str(self.long.causal) if self.long else None
        model = made_from(self.run, self.schedule, self.seed)
        return digest([model, streamed, entries, stamps, share])


def _write_video(video: Tensor, fps: float, caption: str, draft: Path) -> None:
    draft.write_bytes(media.as_mp4(video, fps, caption))
