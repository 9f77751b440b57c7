"""Compiles every Triton kernel ahead of time, which needs no GPU, and prints what came out."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fvtrain_plugins.operators import kernels as operator_kernels
from fvtrain_plugins.operators import launch as operator_launch
from fvtrain_plugins.vsa import kernels, launch

POINTERS = {"LogSums": "*fp32", "Deltas": "*fp32"} | dict.fromkeys(
    ("Chosen", "Choosers", "Starts", "Tokens", "Sizes"), "*i32"
)


def build(name, head_size, dtype, architecture, settings):
    kernel = getattr(kernels, name)
    options = {key: value for key, value in settings.items() if key.startswith("num_")}
    constants = {"D": head_size, "WIDEN": False}
    constants |= {key: value for key, value in settings.items() if key not in options}
    label = f"{name} {head_size} {dtype} sm_{architecture}"
    return compiled_for(architecture, label, kernel, dtype, POINTERS, constants, options)


def build_operator(name, width, dtype, architecture):
    kernel, constants = getattr(operator_kernels, name), operator_launch.settings(width)
    options = {"num_warps": constants.pop("num_warps")}
    constants |= {"WIDEN": False, "HEAD": 128, "ROWS": operator_launch.ROWS}
    constants = {key: value for key, value in constants.items() if key in kernel.arg_names}
    wide = dict.fromkeys(("Shift", "Scale", "Gate", "Rotation", "Sums"), "*fp32")
    label = f"{name} {width} {dtype} sm_{architecture}"
    return compiled_for(architecture, label, kernel, dtype, wide, constants, options)


def compiled_for(architecture, label, kernel, dtype, pointers, constants, options):
    numbers = dict.fromkeys(("scale", "offset", "eps"), "fp32")
    types = pointers | numbers | dict.fromkeys(constants, "constexpr")
    signature = {
        argument: types.get(argument, f"*{dtype}" if argument[0].isupper() else "i32")
        for argument in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (argument, kind) in enumerate(signature.items())
        if kind.startswith("*") or argument == "stride"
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
        "kernel": label,
        "wide_loads": "ld.global.v4" in ptx,
        "tensor_cores": ("wgmma.mma_async" if architecture == 90 else "mma.sync") in ptx,
        "pipelined": "cp.async" in ptx,
        "registers": usage["REG"],
        "spilled": usage["STACK"] + usage["LOCAL"],
        "shared": compiled.metadata.shared,
    }


if __name__ == "__main__" and sys.argv[1:] == ["operators"]:
    names = [
        f"{op}_{way}" for op in ("norm", "rms_rope", "add_gated") for way in ("forward", "backward")
    ]
    for trial in itertools.product(names, (1536, 5120), ["bf16"], (80, 90)):
        print(json.dumps(build_operator(*trial)), flush=True)
elif __name__ == "__main__":
    for (name, size), dtype, arch in itertools.product(launch.SETTINGS, ("bf16", "fp16"), (80, 90)):
        print(json.dumps(build(name, size, dtype, arch, launch.SETTINGS[name, size])), flush=True)
