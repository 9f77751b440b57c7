"""Checks sparse attention on this machine, for `fvtrain doctor`."""

from collections.abc import Iterator

from fvtrain_plugins.doctor.machine import Finding, Machine, compared
from fvtrain_plugins.operators.checking import TOLERANCE
from fvtrain_plugins.vsa.checking import REMEDY, sparse_error

HEAD_SIZE = 128


def sparse_attention(machine: Machine) -> Iterator[Finding]:
    backend = "triton" if machine.has_gpu else "torch"
    error = sparse_error(backend, HEAD_SIZE, machine.dtype, machine.device)
    yield compared(f"{backend} sparse attention", error, TOLERANCE[machine.dtype], REMEDY)
