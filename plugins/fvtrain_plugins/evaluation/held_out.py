"""The `held_out` plugin: the training's loss on clips that it never sees, at fixed noise."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Protocol, runtime_checkable

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fvtrain import Options, Random, Run, UsageError, hookimpl
from fvtrain_plugins.data.parquet import ParquetData
from fvtrain_plugins.data.parquet_origins import DatasetOrigins, refuse_incomplete
from fvtrain_plugins.data.parquet_rows import RowFormat
from fvtrain_plugins.data.parquet_store import FooterCache, RowStore, find_files
from fvtrain_plugins.protocols.condition import Condition
from fvtrain_plugins.protocols.data import DATA, SAMPLE, condition_from, fields_in_use
from fvtrain_plugins.protocols.family import FAMILY, family_of
from fvtrain_plugins.protocols.images import image_fields

RANDOM = Random("held_out")  # not the run's, so that runs of other seeds can be compared


@runtime_checkable
class Denoises(Protocol):
    def loss_at(
        self,
        run: Run,
        condition: Condition,
        data: Mapping[str, Any],
        noise: Tensor,
        timestep: float,
    ) -> Tensor: ...


class HeldOut:
    """Logs `held_out_loss`, with the raw weights. It starts to rise when a fine-tune overfits."""

    kind = "observer"
    needs = (FAMILY, SAMPLE)

    class Options(Options):
        path: Path
        """A dataset of other clips than the run's, which `preprocess` has made in the same way."""
        every: PositiveInt = 100
        """Steps between measurements. There is one before the first step and after the last."""
        timesteps: list[Annotated[float, Field(gt=0, le=1000)]] = Field(
            [200, 500, 800, 950], min_length=1
        )
        """Each clip is noised to each of these. They are not shifted."""
        limit: Annotated[int, Field(gt=0, le=1000)] = 16
        """Take at most this many clips, which are held in host memory."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def check(self, run: Run) -> None:
        method = run.get(SAMPLE)
        if not isinstance(method, Denoises):
            raise run.recipe.error(run.key_of(self), "needs a loss on videos: flow_matching's")
        self.method, folder = method, self.options.path
        files = find_files(folder, follow_links=True)
        refuse_incomplete(folder, files, follow_links=True)
        data = run.find(DATA)
        trained = {path.resolve() for path in data.files} if isinstance(data, ParquetData) else ()
        if seen := next((path for path in files if path.resolve() in trained), None):
            raise run.recipe.error(run.key_of(self, "path"), f"the run trains on {seen}")
        self.videos = self._read(run, files)
        if not self.videos:
            raise run.recipe.error(run.key_of(self, "path"), f"{folder} holds no videos")

    def _read(self, run: Run, files: list[Path]) -> list[dict[str, Tensor]]:
        footers, fields = FooterCache(), fields_in_use(run) | image_fields(run).keys()
        self.origins = DatasetOrigins(files, footers)
        rows = RowFormat(run, self.origins.tensors, self.origins.has_buckets)
        for path in files:
            with footers.opened(path) as file:
                rows.check_file(file, path, fields)
        (wanted, columns), rule = rows.to_read(fields), rows.bucket_rule()
        store, videos = RowStore(files, columns, 1, RANDOM, footers), []
        for position in range(min(store.size, self.options.limit)):
            place, row = store.read(position)
            shape = rule.bucket_of(row[rule.column]) if rule else family_of(run).latent_shape
            try:
                if problem := rows.bucket_mismatch(shape):
                    raise ValueError(problem)
                tensors = rows.read(row, wanted, shape)
            except ValueError as error:
                raise UsageError(f"{place}: {error}") from None
            videos.append({name: torch.stack([x]).float() for name, x in tensors.items()})
        return videos

    @hookimpl
    def setup(self, run: Run) -> None:
        self.origins.refuse_other_vae(family_of(run).codec)

    @hookimpl(trylast=True)
    def on_start(self, run: Run) -> None:
        if run.step == 0:
            run.metrics = {"student_step": 0} | self._measure(run)
            run.call("log_metrics", metrics=run.metrics)

    @hookimpl
    def after_step(self, run: Run) -> None:
        if run.step % self.options.every == 0 or run.step == run.settings.run.steps:
            run.metrics |= self._measure(run)
            run.log_requested = True

    @torch.no_grad()
    def _measure(self, run: Run) -> dict[str, float]:
        ranks, count = run.ranks, len(self.videos)
        # All ranks must make the same calls, so those that have run out start again.
        numbers = [(first + ranks.data_rank) % count for first in range(0, count, ranks.data_ranks)]
        with run.region("held_out"):
            losses = {number: self._losses(run, number) for number in numbers}
        losses = {number: row for part in ranks.gather(losses) for number, row in part.items()}
        means = [fmean(column) for column in zip(*losses.values(), strict=True)]
        names = (f"held_out_loss/t{timestep:g}" for timestep in self.options.timesteps)
        return {"held_out_loss": fmean(means)} | dict(zip(names, means, strict=True))

    def _losses(self, run: Run, number: int) -> list[float]:
        data = {name: tensor.to(run.device) for name, tensor in self.videos[number].items()}
        condition = condition_from(run, data)
        noise = RANDOM.at("noise", number).normal(data["latents"].shape, run.device)
        losses = [
            self.method.loss_at(run, condition, data, noise, t) for t in self.options.timesteps
        ]
        return torch.stack(losses).tolist()
