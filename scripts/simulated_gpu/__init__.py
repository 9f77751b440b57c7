"""Two simulated H100s for a CPU build of PyTorch, so that the CUDA branches can run with no GPU.

Tensors hold real values. It fails on mixed devices, on a Triton launch from the wrong current
device, and on an update that waits for the device more than once. It says nothing about speed,
real kernels, races between streams or NCCL.
"""

import ctypes
import sys
from pathlib import Path

from simulated_gpu.building import Unavailable, build

__all__ = ["SITE", "Unavailable", "build", "start"]

# On PYTHONPATH, this folder gives the devices to every Python process.
SITE = str(Path(__file__).with_name("site"))


def start() -> None:
    """Give this process the devices."""
    if "torch" in sys.modules:
        raise RuntimeError("the simulated GPU must start before torch is imported")
    library = ctypes.CDLL(str(build()))

    from simulated_gpu import attention, products, runtime, triton_kernels, waits

    runtime.install(library)
    attention.install()
    products.install()
    triton_kernels.install()
    waits.install()
