"""`fvtrain doctor` with no recipe: runs every check on every rank, and merges their findings."""

import statistics
from collections.abc import Callable
from typing import Any

from fvtrain import UsageError
from fvtrain.config.settings import Settings
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.parallel.ranks import Ranks
from fvtrain.roles.placement import compute_dtype
from fvtrain.system.installed import entry_points
from fvtrain.system.job_environment import rank_and_world
from fvtrain_plugins.doctor.machine import Finding, Machine

STRAGGLER = 1.25  # times the median rank's time
TIMEOUT = 300  # seconds, within which a broken network should have shown


def check_machine(show: Callable[[dict[str, Any]], object]) -> bool:
    """Return whether every check passed. Rank 0 passes the report to `show`."""
    machine = this_machine()
    by_rank = machine.ranks.gather(_run_checks(machine))
    report = machine.report(_merge(by_rank, machine.has_gpu))
    if machine.ranks.is_main:
        show(report)
    machine.ranks.gather(None)  # or a rank that exits 1 could end the job before that is printed
    machine.ranks.disconnect()
    return bool(report["sound"])


def this_machine() -> Machine:
    settings = Settings.model_validate({"parallel": {"timeout": TIMEOUT}})
    rank, world = rank_and_world()
    ranks = Ranks(settings, world, rank)
    if world > 1:
        ranks.connect()
    return Machine(ranks, compute_dtype(settings.precision, ranks.device))


def _run_checks(machine: Machine) -> list[Finding]:
    findings = []
    try:
        refuse_idle_gpus("auto")
    except UsageError as error:
        findings.append(Finding("the GPU", problem=str(error)))
    for entry in sorted(entry_points(group="fvtrain.doctor"), key=lambda entry: entry.name):
        try:
            for finding in entry.load()(machine):
                findings.append(finding)
        except Exception as error:  # one broken kernel must not hide the others
            findings.append(Finding(entry.name, problem=f"it cannot run: {error!r}"))
    return findings


def _merge(by_rank: list[list[Finding]], has_gpu: bool) -> list[Finding]:
    """Keep rank 0's findings, unless another rank has failed, and name the slow GPUs."""
    by_name: dict[str, dict[int, Finding]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            by_name.setdefault(finding.name, {})[rank] = finding
    merged = []
    for results in by_name.values():
        failed = [rank for rank, result in results.items() if result.problem]
        finding = results[min(failed or results)]
        if failed and len(by_rank) > 1:
            finding.problem = f"on the ranks {failed}, {finding.problem}"
        elif has_gpu and not failed and "tflops" in finding.figures:
            times = {rank: result.figures["ms"] for rank, result in results.items()}
            limit = STRAGGLER * statistics.median(times.values())
            if slow := [rank for rank, ms in times.items() if ms > limit]:
                finding.advice = f"the ranks {slow} lag, and would hold up a job: avoid their nodes"
        merged.append(finding)
    return merged
