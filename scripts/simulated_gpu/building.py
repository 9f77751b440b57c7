"""Compiles `device.cpp` against the installed torch, whose internal headers it uses."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")


class Unavailable(Exception):
    """This machine cannot build the simulated GPU."""


def build() -> Path:
    """Return the library, compiled once for each source and torch. A failed compile raises."""
    spec = find_spec("torch")
    assert spec and spec.origin
    torch, compiler = Path(spec.origin).parent, shutil.which("g++")
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    if any((torch / "lib").glob("libc10_[ch]*")):  # cuda or hip
        raise Unavailable(f"it needs a CPU build of torch, and {version('torch')} is for GPUs")
    if compiler is None:
        raise Unavailable("it needs g++")
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {version('torch')}".encode()).hexdigest()
    library = SOURCE.parent / "__pycache__" / f"device-{key[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".part")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", f"{torch}/include"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([compiler, *flags, SOURCE, *linked, "-o", draft], check=True)
            draft.replace(library)
    return library
