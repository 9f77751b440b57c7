"""The `parquet` plugin: FastVideo's t2v, i2v, text-only and ODE datasets, as they are."""

import hashlib
import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from fvtrain import Batch, Options, Run, UsageError, hookimpl
from fvtrain_plugins.api import (
    DATA,
    FAMILY,
    FIRST_FRAME,
    Shape,
    family_fields,
    family_of,
    fields_in_use,
    image_fields,
    images_of,
    require_of_codec,
)
from fvtrain_plugins.data.bucket_order import BucketOrder, Update
from fvtrain_plugins.data.columns import tensor_columns
from fvtrain_plugins.data.parquet_rows import TENSORS, RowFormat
from fvtrain_plugins.data.parquet_store import RowStore, find_files, opened, record_of

__all__ = ["TENSORS", "ParquetData"]


class ParquetData:
    """Preprocessed videos, prompts or trajectories. It reads only what a plugin `reads`."""

    provides = (DATA,)
    needs = (FAMILY,)

    class Options(Options):
        path: Path | list[Path]
        """One or more folders, searched for `.parquet` files."""
        weights: list[Annotated[int, Field(gt=0, le=10_000)]] | None = None
        """How often an epoch goes through each folder. Unset: once."""
        caption_dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
        """The share of samples whose text is zeroed, drawn anew each time."""
        buckets: bool | None = None
        """Train each video at its own size. Unset: if `preprocess --buckets` made any of them."""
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
        self.vaes: dict[str, Path] = {}
        self.run: Run | None = None
        self.order: BucketOrder | None = None

    @hookimpl(tryfirst=True)
    def configure(self, run: Run) -> None:
        self.run = run

    @cached_property
    def declared(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of the family's own."""
        fields = family_fields(self.run) if self.run else ()
        return {field.name: field.shape for field in fields}

    @cached_property
    def files(self) -> list[Path]:
        weights = self.options.weights or [1] * len(self.options.folders)
        pairs = zip(self.options.folders, weights, strict=True)
        return [path for folder, weight in pairs for path in find_files(folder) * weight]

    @cached_property
    def _contents(self) -> tuple[set[str], bool]:
        """The tensors that any file has, and whether the videos keep their own sizes."""
        stored, has_buckets = set(), False
        for path in dict.fromkeys(self.files):
            with opened(path) as file:
                names = file.schema_arrow.names
                stored |= {name.removesuffix("_bytes") for name in names if name.endswith("_bytes")}
                has_buckets |= record_of(file, path).get("buckets", False)
        return stored, has_buckets if self.options.buckets is None else self.options.buckets

    @cached_property
    def format(self) -> RowFormat:
        assert self.run is not None
        return RowFormat(self.run, *self._contents)

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """What any file offers. `check` then names a file that lacks something in use."""
        tensors = self.format.tensors if self.run else TENSORS
        return ("prompts", *(name for name in tensors if tensors[name][0] in self._contents[0]))

    def largest_bucket(self) -> Shape | None:
        if not all(folder.exists() for folder in self.options.folders):
            return None
        sorting = self.format.sorting()
        return max(sorting.groups(self.files), key=math.prod, default=None) if sorting else None

    @hookimpl(tryfirst=True)
    def check(self, run: Run) -> dict[str, Any]:
        wanted = fields_in_use(run) | image_fields(run).keys()
        require_of_codec(run, "plugins.parquet", "release_text_encoder")
        if "latents" in wanted:
            require_of_codec(run, "plugins.parquet", "normalise")
        if "trajectory" not in self.fields:  # a teacher makes them; nothing stands in for the rest
            wanted.discard("trajectory")
        self.wanted = [name for name in self.format.tensors if name in wanted]
        tensors = dict.fromkeys(each for name in self.wanted for each in self.format.tensors[name])
        columns = ["caption", *(column for tensor in tensors for column in tensor_columns(tensor))]
        sorting, batch = self.format.sorting(), run.settings.run.global_batch
        if sorting and sorting.column not in columns:
            columns.append(sorting.column)
        for path in dict.fromkeys(self.files):
            self._check_file(run, path, columns)
        random, folders = run.random.at("data"), ", ".join(map(str, self.options.folders))
        self.store = RowStore(self.files, columns, self.options.shuffle_groups, random)
        if self.store.size < batch:
            raise UsageError(
                f"{folders}: {self.store.size} samples are fewer than a batch of {batch}"
            )
        if sorting:
            self.order = BucketOrder(self.store, sorting, batch, random)
            for shape in self.order.shapes:
                if problem := self.format.misfit_of_bucket(shape):
                    raise UsageError(f"{folders}: {problem}")
        self._note_unused(run)
        self._read_sample(self._update(run, 0), 0)
        layout = (
            self.store.groups.tobytes()
            + repr([(p.name, p.stat().st_size) for p in self.files]).encode()
        )
        return {"samples": self.store.size, "files_sha256": hashlib.sha256(layout).hexdigest()}

    @hookimpl(tryfirst=True)
    def setup(self, run: Run) -> None:
        for recorded, path in self.vaes.items():
            if recorded != (own := family_of(run).codec.fingerprint()):
                raise UsageError(f"{path} holds latents from another VAE ({recorded}, not {own})")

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

    def _update(self, run: Run, number: int) -> Update:
        if self.order:
            return self.order.update(number)
        batch = run.settings.run.global_batch
        positions = range(number * batch, (number + 1) * batch)
        return Update(family_of(run).latent_shape, self.store, positions)

    def _read(self, run: Run, batch: Batch) -> dict[str, Any]:
        update = self._update(run, batch.update)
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
        """Its caption and its fields."""
        place, row = update.store.read(update.positions.start + index)
        try:
            return row["caption"] or "", self.format.read(row, self.wanted, update.shape)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None

    def _check_file(self, run: Run, path: Path, columns: list[str]) -> None:
        images = images_of(run)
        with opened(path) as file:
            record = record_of(file, path)
            if missing := [name for name in columns if name not in file.schema_arrow.names]:
                is_image = missing[0].removesuffix("_bytes") in self.format.images
                advice = "; preprocess it with this recipe's model and images" if is_image else ""
                raise UsageError(f"{path} has no column {', '.join(missing)}{advice}")
            names = [f"{self.format.tensors[name][0]}_shape" for name in self.wanted]
            table = file.read(columns=list(dict.fromkeys(names)), use_threads=False)
        if "vae" in record and ("latents" in self.wanted or self.format.images):
            self.vaes.setdefault(record["vae"], path)
        if images and not images.replaces and record.get("images", 1) != images.count:
            raise UsageError(
                f"{path} was made with {record.get('images', 1)} images for each video, but the "
                f"recipe's model has {images.count}; see its option `images`"
            )
        for field, name in zip(self.wanted, names, strict=True):
            for shape in {tuple(shape or ()) for shape in table[name].to_pylist()}:
                if problem := self.format.misfit(field, shape):
                    raise UsageError(f"{path}: {problem}")

    def _note_unused(self, run: Run) -> None:
        if self.options.buckets and not self.order:
            run.note_unused(("plugins", "parquet", "buckets"), "the data holds no videos or images")
        if FIRST_FRAME in self.format.stored and images_of(run) and not self.format.images:
            run.note("warning: the data's images are not used, as the model's `images` is not set")
