"""Turns what a job needs into an `sbatch` command line, within what the cluster's nodes have."""

import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from fvtrain import RunError, UsageError

CPUS_PER_GPU = 8
UNPLANNED_GIB_PER_GPU = 48
GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
CPU_OPTIONS = ("--cpus-per-gpu", "--cpus-per-task", "-c", "--exclusive")
MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_GPUS = re.compile(r"gpu(?::([^:,(]+))?:(\d+)")


def script() -> Path:
    """`scripts/slurm.sh`, which a wheel holds beside this file."""
    here = Path(__file__).resolve()
    packaged = here.with_name("slurm.sh")
    return packaged if packaged.is_file() else here.parents[3] / "scripts" / "slurm.sh"


def value_of(options: list[str], *names: str) -> str | None:
    """The last value given for any of `names` among sbatch's options: "" for a bare flag."""
    found = None
    for option, following in zip(options, [*options[1:], ""], strict=False):
        name, equals, value = option.partition("=")
        if not option.startswith("--"):
            name, value = option[:2], option[2:]
        if name in names:
            found = value if value or equals else following
    return found


@dataclass(frozen=True)
class Nodes:
    """What the nodes on offer have."""

    cpus: int  # the least
    mib: frozenset[int]
    gpu_types: frozenset[str]

    @classmethod
    def with_gpus(cls, gpus: int, options: list[str]) -> "Nodes | None":
        """None where Slurm cannot be asked, as on a laptop."""
        if shutil.which("sinfo") is None:
            return None
        command = ["sinfo", "--noheader", "--exact", "--format=%c %m %G %P"]
        partition = value_of(options, "--partition", "-p") or os.environ.get("SBATCH_PARTITION")
        if partition:
            command.append(f"--partition={partition}")
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        rows = re.findall(r"^(\d+)\+? (\d+)\+? (\S+) ?(.*)$", answer.stdout, re.MULTILINE)
        if not rows:
            return None
        # sinfo lists every partition, and marks the one that sbatch takes if none is named.
        if not partition and (default := [row for row in rows if row[3].endswith("*")]):
            rows, partition = default, f"the default partition, {default[0][3][:-1]},"
        wanted = _gpu_type(options)
        able = []
        for cpus, mib, resources, _ in rows:
            offered = [each for each in _GPUS.findall(resources) if wanted in ("", each[0])]
            if sum(int(count) for _, count in offered) >= gpus:
                able.append((int(cpus), int(mib), [kind for kind, _ in offered]))
        if not able:
            what = f"{gpus} {wanted} GPUs" if wanted else f"{gpus} GPUs"
            raise UsageError(
                f"no node of {partition or 'this cluster'} has {what}; "
                "name another partition with: -- --partition NAME"
            )
        return cls(
            cpus=min(cpus for cpus, _, _ in able),
            mib=frozenset(mib for _, mib, _ in able),
            gpu_types=frozenset(kind for _, _, kinds in able for kind in kinds),
        )


def _gpu_type(options: list[str]) -> str:
    """The one that sbatch's options ask for, if they do."""
    gres, count = value_of(options, "--gres") or "", value_of(options, *GPU_OPTIONS) or ""
    asked = _GPUS.search(f"{gres},gpu:{count}")
    return (asked[1] or "") if asked else ""


@dataclass
class Job:
    name: str
    nodes: int
    gpus_per_node: int
    options: list[str]  # the user's own, for sbatch
    folder: Path  # the run's
    arguments: list[str]  # fvtrain's

    def __post_init__(self) -> None:
        if value_of(self.options, "--nodes", "-N") is not None:
            raise UsageError("give --nodes before the --, so that the layout can follow it")

    @property
    def logs(self) -> Path:
        return self.folder / "slurm"

    def command(self, host_gib_per_gpu: float | None, nodes: Nodes | None) -> list[str]:
        from huggingface_hub.constants import HF_HUB_CACHE

        output = str(self.logs).replace("%", "%%") + "/%j.out"
        own = [f"--job-name={self.name}", f"--nodes={self.nodes}", f"--output={output}"]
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
            *own,
            *self._resources(host_gib_per_gpu, nodes),
            *self.options,
            str(script()),
            *(f"{name}={value}" for name, value in settings.items()),
            *self.arguments,
        ]

    def _resources(self, host_gib_per_gpu: float | None, nodes: Nodes | None) -> list[str]:
        """Each is left to the user's own option, if there is one."""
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


def submit(command: list[str]) -> str:
    """The job's id."""
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise UsageError(f"Slurm did not take the job: {answer.stderr.strip()}")
    print(answer.stderr, end="", file=sys.stderr)
    if number := re.search(r"\b\d+\b", answer.stdout):
        return number[0]
    raise RunError(f"sbatch named no job: {answer.stdout.strip() or 'it printed nothing'}")
