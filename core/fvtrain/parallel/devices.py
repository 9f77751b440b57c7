"""Chooses and prepares a rank's device, and refuses to leave GPUs idle without being told to."""

import os
import resource
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fvtrain.errors import UsageError

SLURM_GPU_VARIABLES = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
DEVICE_FILES = Path("/dev")
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def choose_device(setting: str) -> torch.device:
    """This rank's device. A GPU is also made current, as Triton launches its kernels there."""
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UsageError(
            f"local rank {index} needs a GPU, but {count} are visible; "
            "start fewer ranks or set run.device=cpu"
        )
    if not any(os.environ.get(name) for name in ALLOCATOR_VARIABLES):
        # A rollout's shapes vary, so segments of a fixed size would fragment.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Make PyTorch use deterministic kernels, and refuse an operator that has none."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    flags: Any = torch.utils.deterministic
    # By default that mode also fills every new tensor, at the cost of a kernel each.
    filled, flags.fill_uninitialized_memory = flags.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        flags.fill_uninitialized_memory = filled


def host_peak_bytes() -> int:
    """The most memory that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def refuse_idle_gpus(setting: str) -> None:
    """`auto` means the CPU only where there is no GPU, not where PyTorch cannot use one."""
    if setting != "auto" or torch.cuda.is_available():
        return
    if sign := _sign_of_gpus():
        raise UsageError(
            f"{sign}, but PyTorch cannot use a GPU: {_why_unusable()}. Install a build of torch "
            "that fits the driver, or pass --set run.device=cpu"
        )


def _sign_of_gpus() -> str | None:
    for name in SLURM_GPU_VARIABLES:
        value = os.environ.get(name, "")
        if value and (name, value) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"this job was granted GPUs ({name}={value})"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles"):  # hidden on purpose
        return None
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return "this machine has a GPU"
    return f"CUDA_VISIBLE_DEVICES is {visible}" if visible else None


def _why_unusable() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        return str(error).rstrip(".")
    return "CUDA finds no device"
