"""Compiles every Triton kernel ahead of time, which needs no GPU, and prints what came out."""

import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fvtrain_plugins.vsa import kernels, launch

POINTERS = {"LogSums": "*fp32", "Deltas": "*fp32"} | dict.fromkeys(
    ("Chosen", "Choosers", "Starts", "Tokens", "Sizes"), "*i32"
)


def build(name, head_size, dtype, architecture, settings):
    kernel = getattr(kernels, name)
    options = {key: value for key, value in settings.items() if key.startswith("num_")}
    constants = {"D": head_size, "WIDEN": False}
    constants |= {key: value for key, value in settings.items() if key not in options}
    types = POINTERS | {"scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    signature = {
        argument: types.get(argument, f"*{dtype}" if argument[0].isupper() else "i32")
        for argument in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constexprs=constants, attrs=aligned),
        target=GPUTarget("cuda", architecture, 32),
        options=options,
    )
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    usage = {key: int(size) for key, size in re.findall(r"(\w+):(\d+)", report.stdout)}
    return {
        "kernel": f"{name} {head_size} {dtype} sm_{architecture}",
        "tensor_cores": ("wgmma.mma_async" if architecture == 90 else "mma.sync") in ptx,
        "pipelined": "cp.async" in ptx,
        "registers": usage["REG"],
        "spilled": usage["STACK"] + usage["LOCAL"],
        "shared": compiled.metadata.shared,
    }


if __name__ == "__main__":
    for (name, size), dtype, arch in itertools.product(launch.SETTINGS, ("bf16", "fp16"), (80, 90)):
        print(json.dumps(build(name, size, dtype, arch, launch.SETTINGS[name, size])), flush=True)
