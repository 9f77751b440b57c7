"""The Triton kernels: run in the interpreter, compiled for real GPUs, and run on one if present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vsa_oracle import CASES, errors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3}
VARIANTS = [("bfloat16", 128), ("float16", 64)]
ALL_VARIANTS = [*VARIANTS, ("bfloat16", 64), ("float16", 128)]
TRIALS = [(case, *variant) for case in CASES for variant in VARIANTS] + [
    ("partial tiles on every axis", *variant) for variant in ALL_VARIANTS[2:]
]
INTERPRETED = """
import json, sys, torch, quick_interpreter
from vsa_oracle import errors
trials = json.loads(sys.argv[1])
print(json.dumps([errors(case, "triton", getattr(torch, t), size) for case, t, size in trials]))
"""


def python(*arguments, **environment):
    """In a new process, because Triton reads TRITON_INTERPRET when it is first imported."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_in_the_interpreter_they_match_the_oracle():
    (found,) = python("-c", INTERPRETED, json.dumps(TRIALS), TRITON_INTERPRET="1")
    wrong = {
        trial: each
        for trial, each in zip(TRIALS, found, strict=True)
        if not all(error < TOLERANCES[trial[1]] for error in each)
    }
    assert not wrong


@pytest.mark.slow
def test_they_compile_to_tensor_cores_without_spills():
    built = python("compile_kernels.py", TRITON_INTERPRET="0")
    assert len(built) == 3 * 2 * 2 * 2  # kernels, head sizes, types, architectures
    assert [each for each in built if each["spilled"]] == []
    assert all(each["tensor_cores"] and each["pipelined"] for each in built)
    assert max(each["shared"] for each in built) <= 99 * 1024  # the least of any sm_8x or sm_90


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "head_size"), ALL_VARIANTS)
def test_on_a_gpu_they_match_the_oracle(case, dtype, head_size):
    found = errors(case, "triton", getattr(torch, dtype), head_size, "cuda")
    assert all(error < TOLERANCES[dtype] for error in found), found
