"""`fvtrain doctor RECIPE`: takes a recipe through its whole life in small, a stage at a time."""

import gc
import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep

import torch

from fvtrain import Checkpoint, Recipe, Run, RunError, UsageError, train
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.system.outputs import claimed, make_folder
from fvtrain_plugins.doctor import uses
from fvtrain_plugins.doctor.against_plan import Comparison
from fvtrain_plugins.doctor.machine import Finding, Machine
from fvtrain_plugins.doctor.trial import Killed, Readings, trial_of, with_probe
from fvtrain_plugins.planning.plan import GIB, changed, fit_layout

# How far the step after a resume may differ, where a GPU's kernels do not repeat their rounding.
ROUNDING = 0.05
SLURM_MARGIN = 600  # the seconds before a job's time limit at which it begins to save
SCRATCH = "fvtrain-doctor-"
REPORT_SECONDS = 600  # that a rank which has failed waits for another one's report


class Life:
    """All ranks train. Rank 0 alone goes on to sample, export and plan, as a user would."""

    def __init__(self, recipe: Recipe, parent: Path) -> None:
        """A mistake in the recipe or its data is raised here. The trial works under `parent`."""
        self.findings: list[Finding] = []
        self._begin("recipe")
        world, whole = int(os.environ.get("WORLD_SIZE", "1")), changed(recipe, [])
        notes = [f"for {world} ranks: {change}" for change in fit_layout(whole, world)]
        self.run = Run(whole)
        refuse_idle_gpus(self.run.settings.run.device)
        self.settings, self.ranks = self.run.settings, self.run.ranks
        self.machine = Machine(self.ranks, self.run.compute_dtype)
        self.trial, left_out = trial_of(recipe, world)
        notes += [f"checked, but not run: {', '.join(left_out)}"] if left_out else []
        self.findings[-1].note = "; ".join(notes) or None
        self.comparison = Comparison(recipe, self.trial, self.machine)
        self.overrides = _overrides_for_sampling(self.run)
        if world > 1:
            self.ranks.connect()
        self._claim = ExitStack()
        self.scratch = self.ranks.on_main(lambda: _scratch_folder(parent, self._claim))
        self.folder = self.scratch / "run"
        self.first, self.second = Readings(self._begin), Readings()
        self._weights_gib = 0.0  # of a weights-only save
        self._out_of_memory: Finding | None = None

    @property
    def is_sound(self) -> bool:
        return not any(finding.problem for finding in self.findings)

    @contextmanager
    def lived(self) -> Iterator[bool]:
        """Go through the stages, and yield whether this rank is the one to report on them.

        A rank that has failed cannot count on the others, which may be waiting for it. So the first
        to fail reports, and the rest must not end the job before that.
        """
        reports = self.ranks.is_main
        try:
            self._live()
            if not self.is_sound:
                reports = self._is_first_to_fail()
            if reports and self._out_of_memory:
                self._out_of_memory.advice = self.comparison.way_to_fit()
            yield reports
        finally:
            if reports:
                shutil.rmtree(self.scratch, ignore_errors=True)
            self._claim.close()
        deadline = perf_counter() + REPORT_SECONDS
        while (
            not (reports or self.is_sound) and self.scratch.exists() and perf_counter() < deadline
        ):
            sleep(0.1)

    def _is_first_to_fail(self) -> bool:
        try:
            (self.scratch / "failed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError:  # the disk is full, and it is better that several report than none
            pass
        return True

    def _live(self) -> None:
        self._attempt("text encoder", lambda: uses.text_encoder(self.run))
        self._attempt("VAE", lambda: uses.vae(self.run))
        del self.run  # with its encoders
        for name, stage in (("loading", self._train), ("resume", self._resume)):
            if self.is_sound:
                self._attempt(name, stage)
        if self.is_sound:
            self._use_the_result()

    def _use_the_result(self) -> None:
        own = self.first.step_peak_bytes, max(self.first.reserved_bytes, self.second.reserved_bytes)
        peaks, reserved = zip(*self.ranks.gather(own), strict=True)
        self.ranks.disconnect()
        if not self.ranks.is_main:
            return
        exported = self.scratch / "export"
        self._attempt("sample", lambda: uses.sample(self.folder, self.overrides))
        self._attempt("export", lambda: uses.export(self.folder, self.overrides, exported))
        self._attempt("memory", lambda: self.comparison.memory(max(peaks), max(reserved)))
        self._attempt("step time", lambda: self.comparison.step_time(self.first.step_seconds))

    def _begin(self, stage: str) -> None:
        self._end_stage()
        self.findings.append(Finding(stage))
        self._started = perf_counter()
        if os.environ.get("RANK", "0") == "0":  # a job that is killed has then said where it was
            print(f"doctor: {stage}", file=sys.stderr, flush=True)

    def _end_stage(self) -> None:
        if self.findings and not self.findings[-1].figures:
            self.findings[-1].figures["seconds"] = perf_counter() - self._started

    def _attempt(self, name: str, stage: Callable[[], Finding | None]) -> None:
        """A failure counts against the stage that was last begun, which training moves on."""
        gc.collect()  # the last stage's models
        if self.machine.has_gpu:
            torch.cuda.empty_cache()
        self._begin(name)
        try:
            self.findings[-1] = stage() or self.findings[-1]
        except uses.NotApplicable as reason:
            self.findings[-1].skipped, self.findings[-1].note = True, str(reason)
        except Exception as error:
            self.findings[-1].problem = _described(error)
            if isinstance(error, torch.OutOfMemoryError) and stage in (self._train, self._resume):
                self._out_of_memory = self.findings[-1]
        self._end_stage()

    def _train(self) -> None:
        try:
            train(with_probe(self.trial, self.first), self.folder)
        except Killed:
            checkpoint = Checkpoint.at(self.folder)
            self.findings[-1].figures = {"gib": _size(checkpoint.path) / GIB}
            self._weights_gib = _size_of_weights(checkpoint) / GIB
        else:  # a signal has stopped it
            raise KeyboardInterrupt

    def _resume(self) -> None:
        first, second = self.first, self.second
        train(with_probe(self.trial, second), self.folder, resume=True)
        if first.saved_state != second.saved_state:
            raise RunError("the restored weights, optimizer state or EMA are not the saved ones")
        repeats = not self.machine.has_gpu or self.settings.run.deterministic
        for name, before in first.last_metrics.items():
            after = second.last_metrics[name]
            if not math.isclose(before, after, rel_tol=0 if repeats else ROUNDING):
                raise RunError(
                    f"{name} was {before:.9g}, and is {after:.9g} when that step is taken again. "
                    "A plugin may keep state that its state_dict leaves out"
                )
        is_exact = first.last_metrics == second.last_metrics
        self.findings[-1].note = "exact" if is_exact else "exact but for rounding"
        if not is_exact:
            self.findings[-1].advice = "for a bit-identical resume, --set run.deterministic=true"
        self._advise_on_saving(self.findings[-2])

    def _advise_on_saving(self, save: Finding) -> None:
        seconds = save.figures["seconds"] = self.second.save_seconds
        # While a new one is written, all that are kept are still there.
        needed = save.figures["gib"] * (max(1, self.settings.checkpoint.keep) + 1)
        if every := self.settings.checkpoint.weights_every:
            needed += self._weights_gib * (self.settings.run.steps // every)
        free = (shutil.disk_usage(self.scratch).free + _size(self.folder)) / GIB
        if needed > free:
            save.advice = (
                f"its checkpoints need {needed:.0f} GiB, and this disk has {free:.0f}: lower "
                "checkpoint.keep, raise checkpoint.weights_every, or choose another --output"
            )
        elif (margin := seconds + self.first.step_seconds) > SLURM_MARGIN / 2:
            save.advice = f"a step and a save are slow: set FVTRAIN_SAVE_SECONDS={2 * margin:.0f}"


def _overrides_for_sampling(run: Run) -> list[str]:
    """A stored run names neither its device, nor code that would be run unasked."""
    files = {
        name: plugin.table["plugin_file"]
        for name, plugin in run.plugins.items()
        if plugin.kind == "model" and "plugin_file" in plugin.table
    }
    named = (
        f"plugins.{n}.plugin_file={json.dumps(f, ensure_ascii=False)}" for n, f in files.items()
    )
    return [f"run.device={run.device.type}", *named]


def _scratch_folder(parent: Path, held: ExitStack) -> Path:
    """It is claimed for as long as `held` lasts. One that is not was left by a killed trial."""
    for left in make_folder(parent).glob(SCRATCH + "[0-9a-f]" * 12):
        with suppress(UsageError), claimed(left):
            shutil.rmtree(left, ignore_errors=True)
    return held.enter_context(claimed(parent.resolve() / f"{SCRATCH}{uuid.uuid4().hex[:12]}"))


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _size_of_weights(checkpoint: Checkpoint) -> int:
    whole = sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))
    files = map(checkpoint.read_shards, checkpoint.in_shards)
    return whole + sum(tensor.nbytes for file in files for tensor in file.values())


def _described(error: Exception) -> str:
    kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
    return "; ".join([f"{kind}{error}", *getattr(error, "__notes__", ())])
