"""Turns what a job needs into an `sbatch` command line, within what the cluster's nodes have."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fvtrain import RunError, UsageError

SAVE_SECONDS = 600  # how long before the time limit the batch script asks for a save
CPUS_PER_GPU = 8
UNPLANNED_GIB_PER_GPU = 48
GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
CPU_OPTIONS = ("--cpus-per-gpu", "--cpus-per-task", "-c", "--exclusive")
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_GPUS = re.compile(r"gpu(?::([^:,(]+))?:(\d+)")


def script() -> Path:
    """Return `scripts/slurm.sh`, which a wheel holds beside this file."""
    here = Path(__file__).resolve()
    packaged = here.with_name("slurm.sh")
    return packaged if packaged.is_file() else here.parents[3] / "scripts" / "slurm.sh"


def value_of(options: Sequence[str], *names: str) -> str | None:
    """Return the last value of any of `names` among sbatch's options, or "" for a bare flag."""
    last_value = None
    for option, following in zip(options, [*options[1:], ""], strict=False):
        name, equals, value = option.partition("=")
        if not option.startswith("--"):
            name, value = option[:2], option[2:]
        if name in names:
            last_value = value if value or equals else following
    return last_value


def has_dependency(options: Sequence[str]) -> bool:
    return value_of(options, "--dependency", "-d") is not None


@dataclass(frozen=True)
class Nodes:
    """The resources of the nodes that a job could get."""

    cpus: int  # of the node that has the fewest
    mib: frozenset[int]
    gpu_types: frozenset[str]

    @classmethod
    def with_gpus(cls, gpus: int, options: Sequence[str]) -> "Nodes | None":
        """Ask Slurm for the nodes with `gpus` GPUs. Return None if there is no Slurm to ask."""
        if shutil.which("sinfo") is None:
            return None
        command = ["sinfo", "--noheader", "--exact", "--format=%c %m %G %P"]
        partition = value_of(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
        if partition:
            command.append(f"--partition={partition}")
        sinfo = subprocess.run(command, capture_output=True, text=True, check=False)
        rows = re.findall(r"^(\d+)\+? (\d+)\+? (\S+) ?(.*)$", sinfo.stdout, re.MULTILINE)
        if not rows:
            return None
        # sinfo lists every partition, and marks the one that sbatch takes if none is named.
        if not partition and (default := [row for row in rows if row[3].endswith("*")]):
            rows, partition = default, f"the default partition, {default[0][3][:-1]},"
        gpu_type = _gpu_type(options)
        suitable = []
        for cpus, mib, resources, _ in rows:
            offered = [gres for gres in _GPUS.findall(resources) if gpu_type in ("", gres[0])]
            if sum(int(count) for _, count in offered) >= gpus:
                suitable.append((int(cpus), int(mib), [kind for kind, _ in offered]))
        if not suitable:
            request = f"{gpus} {gpu_type} GPUs" if gpu_type else f"{gpus} GPUs"
            raise UsageError(
                f"no node of {partition or 'this cluster'} has {request}; "
                "name another partition with: -- --partition NAME"
            )
        return cls(
            cpus=min(cpus for cpus, _, _ in suitable),
            mib=frozenset(mib for _, mib, _ in suitable),
            gpu_types=frozenset(kind for _, _, kinds in suitable for kind in kinds),
        )


def _gpu_type(options: Sequence[str]) -> str:
    """Return the type of GPU that sbatch's options ask for, or ""."""
    gres, count = value_of(options, "--gres") or "", value_of(options, *GPU_OPTIONS) or ""
    match = _GPUS.search(f"{gres},gpu:{count}")
    return (match[1] or "") if match else ""


@dataclass
class Job:
    name: str
    nodes: int
    gpus_per_node: int
    options: Sequence[str]  # the user's options for sbatch
    folder: Path  # the run folder
    arguments: list[str] = field(default_factory=list)  # for fvtrain

    def __post_init__(self) -> None:
        if value_of(self.options, "--nodes", "-N") is not None:
            raise UsageError("give --nodes before the --, so that the layout can follow it")

    @property
    def logs(self) -> Path:
        return self.folder / "slurm"

    def command(self, host_gib_per_gpu: float | None, nodes: Nodes | None) -> list[str]:
        from huggingface_hub.constants import HF_HUB_CACHE

        output = str(self.logs).replace("%", "%%") + "/%j.out"
        job_options = [f"--job-name={self.name}", f"--nodes={self.nodes}", f"--output={output}"]
        # As arguments, these reach the job also where the environment is not exported.
        settings = {
            "FVTRAIN_PYTHON": sys.executable,
            "FVTRAIN_RANKS_PER_NODE": self.gpus_per_node,
            "FVTRAIN_LOGS": os.environ.get("FVTRAIN_LOGS", self.logs),
            "HF_HUB_CACHE": HF_HUB_CACHE,
            "HF_HUB_OFFLINE": 1,
        }
        return [
            "sbatch",
            "--parsable",
            *job_options,
            *self._resources(host_gib_per_gpu, nodes),
            *self.options,
            str(script()),
            *(f"{name}={value}" for name, value in settings.items()),
            *self.arguments,
        ]

    def _resources(self, host_gib_per_gpu: float | None, nodes: Nodes | None) -> list[str]:
        """Ask for GPUs, CPUs and memory, except where the user's options already do."""
        cpus = CPUS_PER_GPU
        if nodes:
            cpus = max(1, min(cpus, nodes.cpus // self.gpus_per_node))
        resources = []
        gres = value_of(self.options, "--gres") or ""
        if value_of(self.options, *GPU_OPTIONS) is None and "gpu" not in gres:
            resources.append(f"--gpus-per-node={self.gpus_per_node}")
        if value_of(self.options, *CPU_OPTIONS) is None:
            resources.append(f"--cpus-per-gpu={cpus}")
        if value_of(self.options, *MEMORY_OPTIONS) is None:
            resources.append(f"--mem={self._mib(host_gib_per_gpu, nodes)}M")
        return resources

    def _mib(self, host_gib_per_gpu: float | None, nodes: Nodes | None) -> int:
        mib = math.ceil((host_gib_per_gpu or UNPLANNED_GIB_PER_GPU) * self.gpus_per_node) * 1024
        if nodes and host_gib_per_gpu is None:
            return min(mib, *nodes.mib)
        if nodes and mib > max(nodes.mib):
            raise UsageError(
                f"the job needs {mib // 1024} GiB of a node's memory, and the largest has "
                f"{max(nodes.mib) / 1024:.0f}. Use fewer GPUs on each node, or try it all the "
                "same with: -- --mem=0"
            )
        return mib


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise UsageError("sbatch is not on the PATH; --dry-run shows what would be submitted")


def sbatch(command: list[str]) -> str:
    """Queue the job, and return its id."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise UsageError(f"Slurm did not take the job: {result.stderr.strip()}")
    print(result.stderr, end="", file=sys.stderr)
    if job_id := re.search(r"\b\d+\b", result.stdout):
        return job_id[0]
    raise RunError(f"sbatch named no job: {result.stdout.strip() or 'it printed nothing'}")
