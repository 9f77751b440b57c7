"""Published figures of GPUs. PCIe and NVL boards are slower than these."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    tflops: float  # dense bf16
    gib: float  # as the driver reports it


DEVICES = {
    "GB200": Device(2500, 184),
    "B200": Device(2250, 178),
    "H200": Device(989.5, 139),
    "H100": Device(989.5, 79),
    "L40S": Device(362.05, 44),
    "A100": Device(312, 79),
    "A100-40GB": Device(312, 39),
    "A40": Device(149.7, 44),
}


def peak_tflops(name: str) -> float | None:
    """By whole words of a device's name, so that an A4000 is no A40."""
    words = re.findall("[A-Z0-9]+", name.upper())
    return next((device.tflops for key, device in DEVICES.items() if key in words), None)
