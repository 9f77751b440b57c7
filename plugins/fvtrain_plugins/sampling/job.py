"""Makes the numbered videos of one `sample` command."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fvtrain import Run
from fvtrain.system.job_environment import rank_and_world
from fvtrain_plugins.api import family_of, sampler_of
from fvtrain_plugins.data.buckets import Sides
from fvtrain_plugins.data.digests import json_sha256
from fvtrain_plugins.data.image_prompts import PromptWithImages, note_cut_prompts, read_images
from fvtrain_plugins.sampling import media
from fvtrain_plugins.sampling.growing import GrowingVideo, write_streamed
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.numbered import NumberedFolder, numbered_folder
from fvtrain_plugins.sampling.provenance import provenance_of
from fvtrain_plugins.sampling.request import Request

# The indices of the prompts that are sampled together, and the size of their images.
PromptBatch = tuple[list[int], Sides | None]


@dataclass
class NumberedJob:
    run: Run
    prompts: Sequence[PromptWithImages]
    schedule: str
    seed: int
    long_video: LongVideo | None  # if the videos are streamed
    switches: dict[int, str]  # each later prompt, by its first latent frame
    extras: dict[str, Any]  # added to each video's line in prompts.jsonl

    def write(self, batches: Sequence[PromptBatch], path: Path) -> None:
        """Write this rank's batches. Under torchrun or Slurm, the ranks take them in turn."""
        rank, world = rank_and_world()
        note_cut_prompts(self.run, [prompt for prompt, _ in self.prompts])
        with numbered_folder(path, self._digest(rank, world, batches)) as folder:
            if folder.done:
                self.run.note(f"an interrupted job has made {len(folder.done)} of these already")
            for indices, sides in batches[rank::world]:
                rows = {row: index for row, index in enumerate(indices) if index not in folder.done}
                if not rows:
                    continue
                prompts, files = zip(*(self.prompts[index] for index in indices), strict=True)
                images = [read_images(paths, sides) for paths in files] if sides else []
                request = Request.of(self.run, list(prompts), self.seed, indices[0], images)
                if self.long_video:
                    self._stream(self.long_video, request, rows, folder)
                else:
                    self._write_whole(request, rows, folder)

    def _write_whole(self, request: Request, rows: dict[int, int], folder: NumberedFolder) -> None:
        videos = request.videos(sampler_of(self.run).sampler, self.schedule)
        fps = family_of(self.run).codec.fps
        for row, index in rows.items():
            write = partial(_write_video, videos[row], fps, self.prompts[index].prompt)
            folder.add(index, self._entry(index), write)

    def _stream(
        self, video: LongVideo, request: Request, rows: dict[int, int], folder: NumberedFolder
    ) -> None:
        files = {
            row: (GrowingVideo(folder.folder, folder.next_number), self.prompts[index].prompt)
            for row, index in rows.items()
        }
        try:
            speed = write_streamed(video, request, self.schedule, self._switch_texts, files)
            self.run.note(f"{video.frames} frames: {speed}")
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

    def _entry(self, index: int) -> dict[str, Any]:
        prompt, images = self.prompts[index]
        entry = {"prompt": prompt, "schedule": self.schedule, "seed": self.seed} | self.extras
        return entry | dict(zip(("image", "last_image"), map(str, images), strict=False))

    def _digest(self, *share: object) -> str:
        entries = [self._entry(index) for index in range(len(self.prompts))]
        images = [image for prompt in self.prompts for image in prompt.images]
        stamps = [(repr(image), Path(str(image)).stat().st_mtime_ns) for image in images]
        streamed = str(self.long_video.causal) if self.long_video else None
        model = provenance_of(self.run, self.schedule, self.seed)
        return json_sha256([model, streamed, entries, stamps, share])


def _write_video(video: Tensor, fps: float, caption: str, draft: Path) -> None:
    draft.write_bytes(media.as_mp4(video, fps, caption))
