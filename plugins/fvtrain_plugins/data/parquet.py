"""The `parquet` plugin: FastVideo's t2v, i2v, text-only and ODE datasets, as they are."""

import hashlib
import math
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import DATA, FAMILY, family_of, image_fields, images_of, require_of_codec
from fvtrain_plugins.data.bucket_order import BucketOrder, Update
from fvtrain_plugins.data.frame_rate import FPS, set_frame_rate
from fvtrain_plugins.data.parquet_origins import DatasetOrigins, allow_flag, refuse_incomplete
from fvtrain_plugins.data.parquet_rows import TENSORS, RowFormat
from fvtrain_plugins.data.parquet_store import FooterCache, RowStore, find_files
from fvtrain_plugins.protocols.data import LOSS_MASK, fields_in_use
from fvtrain_plugins.protocols.family import Shape
from fvtrain_plugins.protocols.images import FIRST_FRAME


class ParquetData:
    """Preprocessed videos, prompts or trajectories. It reads only what a plugin `reads`."""

    provides = (DATA,)
    needs = (FAMILY,)
    free_keys = ("allow",)
    earlier_defaults: ClassVar = {"follow_links": False}

    class Options(Options):
        path: Path | list[Path]
        """One or more folders, searched for `.parquet` files."""
        follow_links: bool = True
        """Also search the folders that symbolic links under `path` lead to."""
        weights: list[Annotated[int, Field(gt=0, le=10_000)]] | None = None
        """How often an epoch goes through each folder. Unset: once."""
        caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
        """The share of samples whose text is zeroed, drawn anew each time."""
        buckets: bool | None = None
        """Train each video at its own size. Unset: yes, if `preprocess` kept clips' shapes."""
        fps: Annotated[float, Field(gt=0, le=1000)] | None = None
        """The data's frame rate, at which the run's videos play. Unset: as the data records it."""
        allow: list[Literal["incomplete", "other_encoders", "stills", "masks"]] = []
        """Train on data that would otherwise be refused for one of these reasons."""
        shuffle_groups: PositiveInt = 8
        """Row groups that are held in memory and shuffled together."""
        prefetch: Annotated[int, Field(ge=0, le=100)] = 1
        """Steps to read ahead, in the background."""

        @property
        def folders(self) -> list[Path]:
            return self.path if isinstance(self.path, list) else [self.path]

        @model_validator(mode="after")
        def _one_weight_each(self) -> Self:
            if not self.folders or len(self.weights or self.folders) != len(self.folders):
                raise ValueError("path needs at least one folder, and weights an entry for each")
            return self

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pending: dict[range, Future[dict[str, Any]]] = {}
        self.reader = ThreadPoolExecutor(1)
        self.footers = FooterCache()
        self.run: Run | None = None
        self.order: BucketOrder | None = None

    @hookimpl(tryfirst=True)
    def configure(self, run: Run) -> None:
        self.run = run

    @cached_property
    def files(self) -> list[Path]:
        files = []
        weights = self.options.weights or [1] * len(self.options.folders)
        for folder, weight in zip(self.options.folders, weights, strict=True):
            in_folder = find_files(folder, self.options.follow_links)
            if self._refuses("incomplete"):
                refuse_incomplete(folder, in_folder, self.options.follow_links)
            if not in_folder:
                raise UsageError(f"{folder} holds no .parquet files")
            files += in_folder * weight
        return files

    @cached_property
    def origins(self) -> DatasetOrigins:
        return DatasetOrigins(dict.fromkeys(self.files), self.footers)

    @cached_property
    def format(self) -> RowFormat:
        assert self.run is not None
        chosen = self.options.buckets
        has_buckets = self.origins.has_buckets if chosen is None else chosen
        return RowFormat(self.run, self.origins.tensors, has_buckets)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The fields that any file offers. `check` names a file that lacks one in use."""
        tensors = self.format.tensors if self.run else TENSORS
        return ("prompts", *(name for name in tensors if tensors[name][0] in self.origins.tensors))

    @property
    def fps(self) -> float | None:
        """The rate of the videos that the run learns from, if it is known."""
        run = self.run
        assert run is not None
        if self.options.fps or "latents" not in fields_in_use(run):
            return self.options.fps
        if run.resuming and self._resumes_same_data():
            stored: float | None = run.resuming.state["facts"].get(FPS)
            return stored
        return self.origins.rate()

    def _resumes_same_data(self) -> bool:
        if not (self.run and self.run.resuming):
            return False
        _, name = self.run.key_of(self)
        stored = self.run.resuming.state["recipe"]["plugins"].get(name, {})
        is_same_path = stored.get("path") == self.run.plugins[name].table["path"]
        return is_same_path or not self.run.allow_changes

    def _refuses(self, reason: str) -> bool:
        return reason not in self.options.allow and not self._resumes_same_data()

    def largest_bucket(self) -> Shape | None:
        if not all(folder.exists() for folder in self.options.folders):
            return None
        rule = self.format.bucket_rule()
        buckets = rule.groups(self.files, self.footers) if rule else ()
        return max(buckets, key=math.prod, default=None)

    @hookimpl(tryfirst=True)
    def check(self, run: Run) -> dict[str, Any]:
        wanted = fields_in_use(run) | image_fields(run).keys()
        table = ".".join(run.key_of(self))
        require_of_codec(run, table, "release_text_encoder")
        if "latents" in wanted:
            require_of_codec(run, table, "normalise")
        self.wanted, columns = self.format.to_read(wanted)
        rule, batch = self.format.bucket_rule(), run.settings.run.global_batch
        self.longest = 0  # in latent frames, of the videos or images that are read
        for path in dict.fromkeys(self.files):
            with self.footers.opened(path) as file:
                self.longest = max(self.longest, self.format.check_file(file, path, wanted))
        self._check_masks(run)
        self._check_images(run)
        random, folders = run.random.at("data"), ", ".join(map(str, self.options.folders))
        self.store = RowStore(
            self.files, columns, self.options.shuffle_groups, random, self.footers
        )
        if self.store.size < batch:
            raise UsageError(
                f"{folders}: {self.store.size} samples are fewer than a batch of {batch}"
            )
        if rule:
            self.order = BucketOrder(self.store, rule, batch, random)
            if run.stretches:
                earlier = [(part.steps * part.updates, part.batch) for part in run.stretches]
                steps = sum(part.steps for part in run.stretches)
                self.order.resume_after(earlier, steps * (run.settings.run.critic_updates + 1))
            for shape in self.order.shapes:
                if problem := self.format.bucket_mismatch(shape):
                    raise UsageError(f"{folders}: {problem}")
        if self.options.buckets and not self.order:
            run.note_unused(run.key_of(self, "buckets"), "the data holds no videos or images")
        self._read_sample(self._update(run, 0, 0), 0)
        sizes = [(path.name, path.stat().st_size) for path in self.files]
        layout = self.store.groups.tobytes() + repr(sizes).encode()
        triggers = {"triggers": sorted(self.origins.triggers)} if self.origins.triggers else {}
        return set_frame_rate(run, self.fps) | {
            **triggers,
            "samples": self.store.size,
            "files_sha256": hashlib.sha256(layout).hexdigest(),
            "made_from_sha256": self.origins.sha256,
        }

    @hookimpl(tryfirst=True)
    def setup(self, run: Run) -> None:
        codec, parts = family_of(run).codec, ["text_encoder", "tokenizer"]
        if "latents" in self.wanted or self.format.images:
            self.origins.refuse_other_vae(codec)
            parts.append("vae")
        if self.format.images:
            parts.append("image_encoder")
        if self._refuses("other_encoders"):
            self.origins.refuse_other_encoders(codec, parts)

    @hookimpl(trylast=True)
    def on_start(self, run: Run) -> None:
        family_of(run).codec.release_text_encoder()  # a negative prompt may have loaded it
        if self.order:
            updates = self.order.updates_per_epoch
            run.note(f"  {len(self.order.shapes)} buckets; an epoch is {updates:,} updates")

    @hookimpl
    def update_size(self, number: int) -> int | None:
        return len(self.order.update(number).positions) if self.order else None

    @hookimpl
    def before_step(self, run: Run) -> None:
        last = min(run.step + self.options.prefetch, run.settings.run.steps)
        steps = range(run.step, last + 1)
        batches = [batch for step in steps for update in run.batches(step) for batch in update]
        self.pending = {batch.positions: self._request(run, batch) for batch in batches}

    @hookimpl
    def load_data(self, run: Run, batch: Batch) -> dict[str, Any]:
        return {
            name: value.to(run.device, non_blocking=True) if isinstance(value, Tensor) else value
            for name, value in self._request(run, batch).result().items()
        }

    @hookimpl
    def teardown(self) -> None:
        self.reader.shutdown(cancel_futures=True)

    def _request(self, run: Run, batch: Batch) -> Future[dict[str, Any]]:
        return self.pending.pop(batch.positions, None) or self.reader.submit(self._read, run, batch)

    def _update(self, run: Run, number: int, first: int) -> Update:
        """Return update `number`, before which the run has taken `first` samples."""
        if self.order:
            return self.order.update(number)
        positions = range(first, first + run.settings.run.global_batch)
        return Update(family_of(run).latent_shape, self.store, positions)

    def _read(self, run: Run, batch: Batch) -> dict[str, Any]:
        update = self._update(run, batch.update, batch.positions.start - batch.indices.start)
        samples = [self._read_sample(update, index) for index in batch.indices]
        prompts = [caption for caption, _ in samples]
        data: dict[str, Any] = {
            name: torch.stack([fields[name] for _, fields in samples]).float()
            for name in samples[0][1]
        }
        if self.options.caption_dropout:
            for index, draw in enumerate(batch.uniform("caption_dropout")):
                if draw < self.options.caption_dropout:
                    data["text"][index], prompts[index] = 0, ""
        if self.order:
            data["shape"] = update.shape
        return data | {"prompts": prompts}

    def _read_sample(self, update: Update, index: int) -> tuple[str, dict[str, Tensor]]:
        """Return the sample's caption and fields."""
        place, row = update.store.read(update.positions.start + index)
        try:
            caption, fields = row["caption"] or "", self.format.read(row, self.wanted, update.shape)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
        assert self.run is not None
        for name, tensor in fields.items():
            if not tensor.float().isfinite().all():
                problem = f"{place} ('{caption:.60}'): {name} holds values that are not finite"
                if not self.run.settings.run.skip_nonfinite:
                    raise UsageError(
                        f"{problem}. Mend that row, or let run.skip_nonfinite skip its updates"
                    )
                print(f"warning: {problem}", file=sys.stderr)  # on whichever rank has read it
        return caption, fields

    def _check_masks(self, run: Run) -> None:
        if LOSS_MASK not in self.fields or not self._refuses("masks"):
            return
        for name, plugin in run.plugins.items():
            reads = getattr(plugin.instance, "reads", ())
            if "latents" in reads and LOSS_MASK not in reads:
                raise UsageError(
                    f"the data has masks, but plugin '{name}' would learn from what they hide. "
                    "To train on the whole pictures, pass " + allow_flag("masks")
                )

    def _check_images(self, run: Run) -> None:
        images, stored = images_of(run), self.format.stored
        is_one_frame = min(self.longest, family_of(run).latent_shape[1]) == 1
        if images and not images.replaces and is_one_frame and self._refuses("stills"):
            raise UsageError(
                "every sample is a still, or is cut to one frame. This model is given that very "
                "frame, so it would learn only to copy it. Add clips, train a text-to-video "
                "model, preprocess with --first-frames for distillation, or pass "
                + allow_flag("stills")
            )
        has_unused = images and FIRST_FRAME in stored and not self.format.images
        if has_unused and not self._resumes_same_data():
            key = ".".join(run.key_of(FAMILY, "images"))
            raise UsageError(
                f'the data has images, which would go unused. Set {key} to "first", or to false '
                "to train from text alone"
            )
