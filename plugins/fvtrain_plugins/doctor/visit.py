"""Runs every examination on every rank, and puts their findings together."""

import os
import statistics
from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Any

import torch

from fvtrain import UsageError
from fvtrain.config.settings import Settings
from fvtrain.parallel.devices import refuse_idle_gpus
from fvtrain.parallel.ranks import Ranks
from fvtrain.roles.placement import compute_dtype
from fvtrain_plugins.doctor.machine import Finding, Machine

STRAGGLER = 1.25  # times the median rank's time
TIMEOUT = 300  # seconds, in which a broken network should have shown


def this_machine() -> Machine:
    settings = Settings.model_validate({"parallel": {"timeout": TIMEOUT}})
    world, rank = int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
    ranks = Ranks(settings, world, rank)
    if world > 1:
        ranks.connect()
    return Machine(ranks, compute_dtype(settings.precision, ranks.device))


def examine(machine: Machine) -> dict[str, Any]:
    """All ranks get the same report."""
    by_rank = machine.ranks.gather(_own_findings(machine))
    return report_of(machine, _merged(by_rank, machine.has_gpu))


def report_of(machine: Machine, findings: list[Finding]) -> dict[str, Any]:
    return {
        "device": machine.name,
        "ranks": machine.ranks.world,
        "torch": torch.__version__,
        "sound": not any(finding.problem for finding in findings),
        "findings": [asdict(finding) for finding in findings],
    }


def _own_findings(machine: Machine) -> list[Finding]:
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


def _merged(by_rank: list[list[Finding]], has_gpu: bool) -> list[Finding]:
    """Rank 0's figures, with any rank's problem, and a word on GPUs that lag."""
    by_name: dict[str, dict[int, Finding]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            by_name.setdefault(finding.name, {})[rank] = finding
    merged = []
    for each in by_name.values():
        failed = [rank for rank, finding in each.items() if finding.problem]
        finding = each[min(failed or each)]
        if failed and len(by_rank) > 1:
            finding.problem = f"on the ranks {failed}, {finding.problem}"
        elif has_gpu and not failed and "tflops" in finding.figures:
            usual = statistics.median(own.figures["ms"] for own in each.values())
            if slow := [r for r, own in each.items() if own.figures["ms"] > STRAGGLER * usual]:
                finding.advice = f"the ranks {slow} lag, and would hold up a job: avoid their nodes"
        merged.append(finding)
    return merged
