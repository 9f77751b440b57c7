"""The `parquet` plugin: FastVideo's t2v, i2v, text-only and ODE datasets, as they are."""

import hashlib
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
    Family,
    family_fields,
    family_of,
    fields_in_use,
    require_of_codec,
    sampler_of,
)
from fvtrain_plugins.data.columns import tensor_columns, unpack
from fvtrain_plugins.data.parquet_store import RowStore, find_files, opened, recorded_vae
from fvtrain_plugins.data.prompts import padded
from fvtrain_plugins.data.trajectories import states_at

TENSORS = {
    "text": ("text_embedding",),
    "latents": ("vae_latent",),
    "trajectory": ("trajectory_latents", "trajectory_timesteps"),
}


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
    def fields(self) -> tuple[str, ...]:
        """What any file offers. `check` then names a file that lacks something in use."""
        columns = set()
        for path in set(self.files):
            with opened(path) as file:
                columns |= {*file.schema_arrow.names}
        standard = [name for name in TENSORS if f"{TENSORS[name][0]}_bytes" in columns]
        return ("prompts", *standard, *(n for n in self.declared if f"{n}_bytes" in columns))

    @hookimpl(tryfirst=True)
    def check(self, run: Run) -> dict[str, Any]:
        wanted = fields_in_use(run)
        require_of_codec(run, "plugins.parquet", "release_text_encoder")
        if "latents" in wanted:
            require_of_codec(run, "plugins.parquet", "normalise")
        if "trajectory" not in self.fields:  # a teacher makes them; nothing stands in for the rest
            wanted.discard("trajectory")
        self.wanted = [name for name in (*TENSORS, *self.declared) if name in wanted]
        tensors = [tensor for name in self.wanted for tensor in _tensors_of(name)]
        columns = ["caption", *(column for tensor in tensors for column in tensor_columns(tensor))]
        for path in dict.fromkeys(self.files):
            self._check_file(run, path, columns)
        self.store = RowStore(
            self.files, columns, self.options.shuffle_groups, run.random.at("data")
        )
        if self.store.size < (batch := run.settings.run.global_batch):
            folders = ", ".join(map(str, self.options.folders))
            raise UsageError(
                f"{folders}: {self.store.size} samples are fewer than a batch of {batch}"
            )
        self._read_sample(run, 0)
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

    def _read(self, run: Run, batch: Batch) -> dict[str, Any]:
        samples = [self._read_sample(run, position) for position in batch.positions]
        data: dict[str, Any] = {
            n: torch.stack([s[n] for s in samples]).float() for n in self.wanted
        }
        prompts = [sample["caption"] or "" for sample in samples]
        if self.options.caption_dropout:
            for index, draw in enumerate(batch.uniform("caption_dropout")):
                if draw < self.options.caption_dropout:
                    data["text"][index], prompts[index] = 0, ""
        if "latents" in data:
            data["latents"] = family_of(run).codec.normalise(data["latents"])
        return data | {"prompts": prompts}

    def _read_sample(self, run: Run, position: int) -> dict[str, Any]:
        family, (place, row) = family_of(run), self.store.read(position)
        frames = family.latent_shape[1]

        def tensor(name: str) -> Tensor:
            return unpack(*(row[column] for column in tensor_columns(name)))

        try:
            text = tensor("text_embedding").flatten(0, -2)
            sample = {"caption": row["caption"], "text": padded(text, family.codec.text_shape[0])}
            if "latents" in self.wanted:
                sample["latents"] = tensor("vae_latent")[:, :frames]
            if "trajectory" in self.wanted:
                states = tensor("trajectory_latents").flatten(0, -5)[:, :, :frames]
                labels = tensor("trajectory_timesteps").flatten().tolist()
                sample["trajectory"] = states_at(states, labels, sampler_of(run).timesteps)
            sample |= {name: tensor(name) for name in self.declared}
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
        return sample

    def _check_file(self, run: Run, path: Path, columns: list[str]) -> None:
        with opened(path) as file:
            if missing := [name for name in columns if name not in file.schema_arrow.names]:
                raise UsageError(f"{path} has no column {', '.join(missing)}")
            if (vae := recorded_vae(file, path)) and "latents" in self.wanted:
                self.vaes.setdefault(vae, path)
            names = [f"{_tensors_of(name)[0]}_shape" for name in self.wanted]
            table = file.read(columns=names, use_threads=False)
        for name, column in zip(self.wanted, table.columns, strict=True):
            for shape in {tuple(shape or ()) for shape in column.to_pylist()}:
                if problem := self._misfit(family_of(run), name, shape):
                    raise UsageError(f"{path}: {problem}")

    def _misfit(self, family: Family, name: str, shape: tuple[int, ...]) -> str | None:
        if name in self.declared:
            if shape != (wanted := tuple(self.declared[name])):
                return f"{name} has the shape {list(shape)}, but the model takes {list(wanted)}"
            return None
        if name == "text":
            width = family.codec.text_shape[1]
            if len(shape) < 2 or shape[-1] != width:
                subject = f"text embeddings of shape {list(shape)}"
                return f"{subject} do not have the model's width, {width}"
            return None
        channels, frames, height, width = family.latent_shape
        if len(shape) < 4 or shape[-4] != channels:
            subject = f"latents of shape {list(shape)}"
            return f"{subject} are from another VAE: this one has {channels} channels"
        if shape[-3] < frames:
            return f"latents of {shape[-3]} frames are too short; the recipe needs {frames}"
        if shape[-2:] != (height, width):
            problem = f"the recipe's height and width need {height}×{width}"
            return f"latents are {shape[-2]}×{shape[-1]}, but {problem}"
        return None


def _tensors_of(field: str) -> tuple[str, ...]:
    """The stems of its columns."""
    return TENSORS.get(field, (field,))
