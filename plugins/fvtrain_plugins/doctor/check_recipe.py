"""`fvtrain doctor RECIPE`: tries each stage of a recipe, from its encoders to an export."""

import gc
import json
import math
import shutil
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import torch

from fvtrain import Checkpoint, Recipe, Run, RunError, UsageError, train
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.system.job_environment import rank_and_world
from fvtrain.system.outputs import claimed, make_folder
from fvtrain_plugins.doctor import stages
from fvtrain_plugins.doctor.machine import Finding, Machine
from fvtrain_plugins.doctor.plan_comparison import PlanComparison
from fvtrain_plugins.doctor.trial_run import Measurements, Preempted, trial_recipe, with_probe
from fvtrain_plugins.launch.slurm import SAVE_SECONDS
from fvtrain_plugins.planning.layout import fit_layout
from fvtrain_plugins.planning.memory import GIB

# How far the step after a resume may differ, where a GPU's kernels do not repeat their rounding.
ROUNDING = 0.05
SCRATCH = "fvtrain-doctor-"
REPORT_SECONDS = 600  # how long a failed rank waits for another rank's report


class RecipeCheck:
    """All ranks train. Rank 0 alone goes on to sample, export and plan, as a user would."""

    def __init__(self, recipe: Recipe, parent: Path) -> None:
        """Raise `UsageError` for a mistake in the recipe or its data. Files go under `parent`."""
        self.findings: list[Finding] = []
        self.recipe_name = recipe.name
        self._begin_stage("recipe")
        _, world = rank_and_world()
        fitted = deepcopy(recipe)
        notes = [f"for {world} ranks: {change}" for change in fit_layout(fitted, world)]
        run = self._checked_run = Run(fitted)
        refuse_idle_gpus(run.settings.run.device)
        self.settings, self.ranks = run.settings, run.ranks
        self.machine = Machine(run.ranks, run.compute_dtype)
        self.trial, left_out = trial_recipe(recipe, world)
        notes += [f"checked, but not run: {', '.join(left_out)}"] if left_out else []
        self.findings[-1].note = "; ".join(notes) or None
        self.comparison = PlanComparison(recipe, self.trial, self.machine)
        self.overrides = _overrides_for_sampling(run)
        if world > 1:
            self.ranks.connect()
        self._claim = ExitStack()
        self.scratch = self.ranks.on_main(lambda: _scratch_folder(parent, self._claim))
        self.folder = self.scratch / "run"
        self.first, self.resumed = Measurements(self._begin_stage), Measurements()
        self._weights_gib = 0.0  # of a weights-only save
        self._out_of_memory: Finding | None = None

    @property
    def passed(self) -> bool:
        return not any(finding.problem for finding in self.findings)

    def run(self, show: Callable[[dict[str, Any]], object]) -> bool:
        """Run the stages, and return whether all passed. One rank passes the report to `show`.

        A failed rank cannot rely on the others, which may be waiting for it. So the first to fail
        reports, and the others must not end the job before it has.
        """
        is_reporter = self.ranks.is_main
        try:
            self._run_stages()
            if not self.passed:
                is_reporter = self._is_first_to_fail()
            if is_reporter and self._out_of_memory:
                self._out_of_memory.advice = self.comparison.advice_to_fit()
            if is_reporter:
                show(self.machine.report(self.findings) | {"recipe": self.recipe_name})
        finally:
            if is_reporter:
                shutil.rmtree(self.scratch, ignore_errors=True)
            self._claim.close()
        if not (is_reporter or self.passed):
            deadline = perf_counter() + REPORT_SECONDS
            while self.scratch.exists() and perf_counter() < deadline:
                sleep(0.1)
        return self.passed

    def _is_first_to_fail(self) -> bool:
        try:
            (self.scratch / "failed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError:  # the disk is full, and it is better that several report than none
            pass
        return True

    def _run_stages(self) -> None:
        self._run_stage("text encoder", lambda: stages.text_encoder(self._checked_run))
        self._run_stage("VAE", lambda: stages.vae(self._checked_run))
        del self._checked_run  # to free its encoders
        for name, stage in (("loading", self._train), ("resume", self._resume)):
            if self.passed:
                self._run_stage(name, stage)
        if self.passed:
            self._run_final_stages()

    def _run_final_stages(self) -> None:
        reserved_here = max(self.first.reserved_bytes, self.resumed.reserved_bytes)
        memory = self.first.step_peak_bytes, reserved_here
        peaks, reserved = zip(*self.ranks.gather(memory), strict=True)
        self.ranks.disconnect()
        if not self.ranks.is_main:
            return
        exported = self.scratch / "export"
        self._run_stage("sample", lambda: stages.sample(self.folder, self.overrides))
        self._run_stage("export", lambda: stages.export(self.folder, self.overrides, exported))
        self._run_stage("memory", lambda: self.comparison.memory(max(peaks), max(reserved)))
        self._run_stage("step time", lambda: self.comparison.step_time(self.first.step_seconds))

    def _begin_stage(self, stage: str) -> None:
        self._end_stage()
        self.findings.append(Finding(stage))
        self._started = perf_counter()
        rank, _ = rank_and_world()
        if rank == 0:  # so that the log of a killed job names the stage
            print(f"doctor: {stage}", file=sys.stderr, flush=True)

    def _end_stage(self) -> None:
        if self.findings and not self.findings[-1].figures:
            self.findings[-1].figures["seconds"] = perf_counter() - self._started

    def _run_stage(self, name: str, stage: Callable[[], Finding | None]) -> None:
        """Run a stage. Training begins further stages, and a failure counts against the last."""
        gc.collect()  # free the last stage's models
        if self.machine.has_gpu:
            torch.cuda.empty_cache()
        self._begin_stage(name)
        try:
            self.findings[-1] = stage() or self.findings[-1]
        except stages.NotApplicable as reason:
            self.findings[-1].skipped, self.findings[-1].note = True, str(reason)
        except Exception as error:
            self.findings[-1].problem = _error_text(error)
            if isinstance(error, torch.OutOfMemoryError) and stage in (self._train, self._resume):
                self._out_of_memory = self.findings[-1]
        self._end_stage()

    def _train(self) -> None:
        try:
            train(with_probe(self.trial, self.first), self.folder)
        except Preempted:
            checkpoint = Checkpoint.at(self.folder)
            self.findings[-1].figures = {"gib": _folder_bytes(checkpoint.path) / GIB}
            self._weights_gib = _weight_bytes(checkpoint) / GIB
        else:  # a signal has stopped it
            raise KeyboardInterrupt

    def _resume(self) -> None:
        first, second = self.first, self.resumed
        train(with_probe(self.trial, second), self.folder, resume=True)
        if first.saved_state != second.saved_state:
            raise RunError("the restored weights, optimizer state or EMA are not the saved ones")
        is_deterministic = not self.machine.has_gpu or self.settings.run.deterministic
        for name, before in first.last_metrics.items():
            after = second.last_metrics[name]
            if not math.isclose(before, after, rel_tol=0 if is_deterministic else ROUNDING):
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
        seconds = save.figures["seconds"] = self.resumed.save_seconds
        # A new checkpoint is written before an old one is removed.
        needed = save.figures["gib"] * (max(1, self.settings.checkpoint.keep) + 1)
        if every := self.settings.checkpoint.weights_every:
            needed += self._weights_gib * (self.settings.run.steps // every)
        # Only the checkpoints are measured: rank 0 may still be removing the folder's lock.
        taken_by_trial = sum(map(_folder_bytes, Checkpoint.all_in(self.folder)))
        free = (shutil.disk_usage(self.scratch).free + taken_by_trial) / GIB
        if needed > free:
            save.advice = (
                f"its checkpoints need {needed:.0f} GiB, and this disk has {free:.0f}: lower "
                "checkpoint.keep, raise checkpoint.weights_every, or choose another --output"
            )
        elif (margin := seconds + self.first.step_seconds) > SAVE_SECONDS / 2:
            save.advice = f"a step and a save are slow: set FVTRAIN_SAVE_SECONDS={2 * margin:.0f}"


def _overrides_for_sampling(run: Run) -> list[str]:
    """Repeat the device and the models' plugin files, which a stored run does not load unasked."""
    overrides = [f"run.device={run.device.type}"]
    for name, plugin in run.plugins.items():
        if plugin.kind == "model" and "plugin_file" in plugin.table:
            file = json.dumps(plugin.table["plugin_file"], ensure_ascii=False)
            overrides.append(f"plugins.{name}.plugin_file={file}")
    return overrides


def _scratch_folder(parent: Path, claim: ExitStack) -> Path:
    """Claim a new folder until `claim` closes, and remove those that killed trials have left."""
    for folder in make_folder(parent).glob(SCRATCH + "[0-9a-f]" * 12):
        with suppress(UsageError), claimed(folder):
            shutil.rmtree(folder, ignore_errors=True)
    return claim.enter_context(claimed(parent.resolve() / f"{SCRATCH}{uuid.uuid4().hex[:12]}"))


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _weight_bytes(checkpoint: Checkpoint) -> int:
    unsharded = sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))
    files = map(checkpoint.read_shards, checkpoint.in_shards)
    return unsharded + sum(tensor.nbytes for file in files for tensor in file.values())


def _error_text(error: Exception) -> str:
    kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
    return "; ".join([f"{kind}{error}", *getattr(error, "__notes__", ())])
