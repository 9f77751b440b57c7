"""The checks that need no model. Every rank runs them all."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fvtrain_plugins.doctor.machine import Finding, Machine, compared
from fvtrain_plugins.operators import checking
from fvtrain_plugins.operators.attention import Attention, Gpu, activated
from fvtrain_plugins.operators.fused import Fused
from fvtrain_plugins.operators.on_cpu import OnCpu
from fvtrain_plugins.operators.plain import PLAIN, Operators

HEADS, HEAD_SIZE = 12, 128  # of Wan 1.3B
SLOW_PRODUCTS = 0.5  # of the peak rate
WORTH_A_CHANGE = 1.1  # a ratio of times


def products(machine: Machine) -> Iterator[Finding]:
    def timed(dtype: torch.dtype, size: int) -> Finding:
        matrix = torch.randn(size, size, device=machine.device, dtype=dtype)
        figures = machine.rate(2 * size**3, machine.seconds(lambda: matrix @ matrix))
        return Finding(f"products in {str(dtype).removeprefix('torch.')}", figures)

    default = timed(machine.dtype, 8192 if machine.has_gpu else 1024)
    if default.figures.get("share_of_peak", 1) < SLOW_PRODUCTS:
        default.advice = (
            "this GPU is shared, throttled or a slower board: see plugins.perf.peak_tflops"
        )
    yield default
    if not machine.has_gpu:
        bf16 = timed(torch.bfloat16, 384)  # small, as most CPUs only emulate it
        if bf16.figures["tflops"] > 1.5 * default.figures["tflops"]:
            bf16.advice = "--set precision.compute=bfloat16 may speed up a wide model here"
        yield bf16


def operators(machine: Machine) -> Iterator[Finding]:
    implementations: list[Operators] = [Fused()] if machine.has_gpu else [OnCpu()]
    if not machine.has_gpu and os.environ.get("TRITON_INTERPRET") == "1":
        implementations.append(Fused())
    tolerance, remedy = checking.TOLERANCE[machine.dtype], "--set plugins.wan.operators=plain"
    for implementation in implementations:
        errors = checking.errors(implementation, HEADS, HEAD_SIZE, machine.dtype, machine.device)
        for name, error in errors.items():
            yield compared(f"{implementation.name} {name}", error, tolerance, remedy)


def attention(machine: Machine) -> Iterator[Finding]:
    if not machine.has_gpu:
        yield _check_backend(machine, "PyTorch's", lambda: PLAIN.attend)
        return
    gpu = Gpu.at(machine.device)
    findings = {
        backend: _check_backend(machine, backend, partial(activated, backend, gpu))
        for backend in gpu.usable(machine.dtype, HEAD_SIZE)
    }
    times = {
        backend: finding.figures["ms"]
        for backend, finding in findings.items()
        if not finding.problem
    }
    automatic = next(iter(findings))
    if times:
        fastest = min(times, key=times.__getitem__)
        if times.get(automatic, float("inf")) > WORTH_A_CHANGE * times[fastest]:
            findings[automatic].advice = f"--set plugins.wan.attention={fastest}"
        activated(fastest, gpu)
    yield from findings.values()


def _check_backend(machine: Machine, name: str, load_backend: Callable[[], Attention]) -> Finding:
    """Check an attention back end, and time both passes on a middle chunk of a 480p video."""
    name, tolerance = f"{name} attention", checking.TOLERANCE[torch.bfloat16]
    queries, keys = (4680, 18720) if machine.has_gpu else (256, 1024)
    try:
        attend = load_backend()
        error = max(
            checking.attention_error(attend, HEAD_SIZE, machine.dtype, machine.device, count)
            for count in checking.KEY_COUNTS
        )
        inputs = [_random_heads(machine, tokens) for tokens in (queries, keys, keys)]
        seconds = machine.seconds(lambda: torch.autograd.grad(attend(*inputs), inputs, inputs[0]))
    except Exception as failure:  # one broken back end must not hide the others
        return Finding(name, problem=f"it cannot run: {failure!r}")
    finding = compared(name, error, tolerance, "choose another plugins.wan.attention")
    finding.figures |= machine.rate(3 * 4 * queries * keys * HEADS * HEAD_SIZE, seconds)
    return finding


def _random_heads(machine: Machine, tokens: int) -> Tensor:
    values = torch.randn(1, tokens, HEADS, HEAD_SIZE, device=machine.device, dtype=machine.dtype)
    return values.transpose(1, 2).requires_grad_()


def collectives(machine: Machine) -> Iterator[Finding]:
    """Check and time each collective, on about as much data as FSDP moves for one block."""
    world, rank = machine.ranks.world, machine.ranks.rank
    if world == 1:
        return
    size = (2**25 if machine.has_gpu else 2**21) // world
    numbers = torch.arange(world, device=machine.device, dtype=torch.float32)
    by_rank = numbers.repeat_interleave(size)  # each part holds the number of its rank
    local = torch.full_like(by_rank, rank)
    full, part = torch.empty_like(by_rank), torch.empty_like(by_rank[:size])
    cases: dict[str, tuple[Callable[[], object], Tensor, Tensor]] = {
        "all-gather": (lambda: dist.all_gather_into_tensor(full, local[:size]), full, by_rank),
        "reduce-scatter": (lambda: dist.reduce_scatter_tensor(part, local), part, numbers.sum()),
        "all-reduce": (lambda: dist.all_reduce(full.copy_(local)), full, numbers.sum()),
        "all-to-all": (lambda: dist.all_to_all_single(full, local), full, by_rank),
    }
    for name, (work, result, expected) in cases.items():
        # torch 2.13 has new names for the first two, which 2.11 lacks.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            seconds = machine.seconds(work)
        finding = Finding(name, {"ms": 1000 * seconds, "gb_per_s": full.nbytes / seconds / 1e9})
        if not (result == expected).all():
            finding.problem = "it gave wrong values"
        if machine.has_gpu and name == "all-gather" and finding.figures["gb_per_s"] < 20:
            finding.advice = (
                "gathers are slow: shard within a node (parallel.replicate = the number of nodes), "
                "set roles.student.keep_gathered, and see what NCCL_DEBUG=INFO says of the network"
            )
        yield finding
