"""Published figures of GPUs."""

import re
from typing import NamedTuple

from fvtrain.errors import UsageError, suggest

ASSUMED_DEVICE, ASSUMED_MFU = "H100", 0.4  # in a plan, unless the user gives others
PCIE_4, PCIE_5, NVLINK_C2C = 25e9, 50e9, 180e9  # four fifths of their nominal rates


class Device(NamedTuple):
    tflops: float  # dense bf16
    gib: float  # as the driver reports it
    bus: float = PCIE_4  # bytes a second between pinned host memory and the GPU


DEVICES = {
    "GB200": Device(2500, 184, NVLINK_C2C),
    "B200": Device(2250, 178, PCIE_5),
    "H200": Device(989.5, 139, PCIE_5),
    "H100": Device(989.5, 79, PCIE_5),
    "L40S": Device(362.05, 44),
    "A100": Device(312, 79),
    "A100-40GB": Device(312, 39),
    "A40": Device(149.7, 44),
    "RTXPRO6000": Device(503.8, 94.9, PCIE_5),
    "RTXA6000": Device(154.8, 47.4),
    "RTX5090": Device(209.5, 31.3, PCIE_5),
    "RTX5080": Device(112.6, 15.4, PCIE_5),
    "RTX4090": Device(165.2, 23.5),
    "RTX4080": Device(97.5, 15.5),
    "RTX3090": Device(71, 23.5),
}
# Dense bf16 TFLOPS of the boards that are slower than their SXM namesakes.
SLOWER_BOARDS = {("H100", "PCIE"): 756.5, ("H100", "NVL"): 835.5, ("H200", "NVL"): 835.5}


def look_up_device(name: str, gib: float | None = None) -> tuple[str, Device]:
    """Return the key and the figures for `--device NAME --memory GIB`."""
    key = _joined(name)
    if key not in DEVICES:
        raise UsageError(f"--device: '{name}' is unknown. {suggest(key, DEVICES)}")
    if gib is not None and not 0 < gib < 1e6:
        raise UsageError(f"--memory must be a number of GiB above 0, not {gib}")
    return key, DEVICES[key]._replace(gib=gib or DEVICES[key].gib)


def device_named(name: str) -> str | None:
    """Match a driver's or a cluster's name for a GPU by whole words, so an A4000 is no A40."""
    words = re.findall("[A-Z0-9]+", _joined(name))
    if {"A100", "40GB"} <= {*words}:
        return "A100-40GB"
    return next((key for key in DEVICES if key in words), None)


def _joined(name: str) -> str:
    return re.sub(r"RTX[ _-](?:(PRO)[ _-])?", r"RTX\1", name.upper())


def peak_tflops(name: str) -> float | None:
    key = device_named(name)
    for (chip, board), tflops in SLOWER_BOARDS.items():
        if chip == key and board in name.upper():
            return tflops
    return DEVICES[key].tflops if key else None
