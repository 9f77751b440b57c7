"""Run with TRITON_INTERPRET=1. It prints what `test_operators.py` asserts, as one JSON object."""

import json
from contextlib import redirect_stdout
from sys import stderr
from tempfile import TemporaryDirectory

import torch

import quick_interpreter  # noqa: F401
from fvtrain import RunError
from fvtrain_plugins.operators import choice, launch
from fvtrain_plugins.operators.fused import Fused
from helpers import MAIN, build, read_log, train
from operator_oracle import SIZES, errors
from shallow import shallow

STEP = [
    "run={steps=1, global_batch=1, critic_updates=1}",
    "plugins.wan.frames=4",
    "plugins.rollout.exit_step=1",
    "roles.student.recompute_every=1",
    "checkpoint.enabled=false",
]


def logged(operators):
    with TemporaryDirectory() as folder:
        train(shallow(MAIN), folder, *STEP, f"plugins.wan.operators={operators}")
        line = read_log(folder)[0]
    return {key: value for key, value in line.items() if not isinstance(value, str)}


def refusal_of_a_wrong_kernel():
    right = launch.add_gated_backward
    launch.add_gated_backward = lambda *inputs: (right(*inputs)[0] * 1.01, right(*inputs)[1])
    choice._fused_errors.cache_clear()
    try:
        build(shallow(MAIN), "plugins.wan.operators=triton")
    except RunError as error:
        return str(error)


def unsound_operators():
    x, weight = torch.randn(1, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    gate = torch.randn(1, 1, 8, requires_grad=True)
    for name, arguments in {
        "norm": (x, gate, gate, 1.0, 1e-6),
        "rms_rope": (x, weight, torch.randn(3, 4), 1e-6),
        "add_gated": (x, torch.randn_like(x, requires_grad=True), gate),
    }.items():
        found = torch.library.opcheck(
            getattr(torch.ops.fvtrain, name), arguments, raise_exception=False
        )
        yield from (
            f"{name}: {check}: {result}" for check, result in found.items() if result != "SUCCESS"
        )


with redirect_stdout(stderr):
    trials = [(size, "float32") for size in SIZES] + [("one group", "bfloat16")]
    found = {
        "errors": [
            (*trial, errors(Fused(), trial[0], getattr(torch, trial[1]))) for trial in trials
        ],
        "unsound": list(unsound_operators()),
        "logs": [logged("plain"), logged("triton")],
        "refusal": refusal_of_a_wrong_kernel(),
    }
print(json.dumps(found))
