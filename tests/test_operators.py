"""The three forms of a block's operators, and the choice of attention."""

import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from fvtrain import UsageError
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.operators.attention import Gpu, GpuAttention, first_that_loads
from fvtrain_plugins.operators.fused import Fused
from fvtrain_plugins.operators.on_cpu import OnCpu
from fvtrain_plugins.operators.plain import PLAIN, in_force
from helpers import MAIN, assert_close_logs, build, relative_error, train
from operator_oracle import SIZES, errors
from shallow import shallow
from test_vsa_kernels import python

TOLERANCES = {"float32": 2e-6, "bfloat16": 8e-3}
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("form", [PLAIN, OnCpu()], ids=["plain", "cpu"])
def test_pytorchs_forms_match_the_oracle(form, size):
    found = errors(form, size, torch.float32)
    assert all(error < TOLERANCES["float32"] for error in found.values()), found


@needs_triton
@pytest.mark.slow
def test_the_triton_form_in_the_interpreter():
    """One process for all of it, as the interpreter must be chosen before Triton's import."""
    (found,) = python("in_the_interpreter.py", TRITON_INTERPRET="1")
    for size, dtype, by_operator in found["errors"]:
        assert all(error < TOLERANCES[dtype] for error in by_operator.values()), (size, by_operator)
    assert found["unsound"] == []
    plain, fused = found["logs"]
    assert fused == pytest.approx(plain, rel=1e-4) and fused != plain
    assert min(fused[f"{role}_grad_norm"] for role in ("student", "critic", "predictor")) > 0
    assert "add_gated by 0.01; --set plugins.wan.operators=plain" in found["refusal"]


@needs_triton
@pytest.mark.slow
def test_the_triton_form_compiles_without_spills():
    built = python("compile_kernels.py", "operators", TRITON_INTERPRET="0")
    assert len(built) == 6 * 2 * 2  # kernels, widths, architectures
    assert [each for each in built if each["spilled"] or not each["wide_loads"]] == []


@pytest.mark.gpu
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_on_a_gpu_the_triton_form_matches_the_oracle(size, dtype):
    found = errors(Fused(), size, getattr(torch, dtype), "cuda")
    assert all(error < 2 * TOLERANCES[dtype] for error in found.values()), found


@pytest.mark.gpu
def test_on_a_gpu_the_main_job_is_the_same_on_either_path():
    for operators in ("plain", "triton"):
        exact = "precision={compute='float32', tf32=false}"
        train(MAIN, operators, exact, f"plugins.wan.operators={operators}")
    assert_close_logs("plain", "triton", 1e-3)


def test_a_block_of_triton_operators_compiles_as_one_graph():
    from torch._subclasses import FakeTensorMode

    from fvtrain_plugins.wan.block import Block, Call
    from fvtrain_plugins.wan.doctor import CONFIG
    from fvtrain_plugins.wan.sequence import TokenSplit

    graphs = []
    with FakeTensorMode():
        block, x = Block(CONFIG), torch.empty(1, 6, 1536, requires_grad=True)
        rotation = torch.empty(6, 1, 64, dtype=torch.complex64)
        call = Call(rotation, TokenSplit(6, None), operators=Fused())
        compiled = torch.compile(block, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        compiled(x, torch.empty(1, 1, 6, 1536), torch.empty(1, 2, 1536), call)[0].sum().backward()
    (graph,) = graphs
    assert graph.code.count("torch.ops.fvtrain.") == 9 and x.grad.shape == x.shape


@pytest.mark.slow
def test_the_cpu_form_trains_as_the_plain_one(capsys):
    for operators in ("plain", "auto"):
        small = "run={global_batch=2, critic_updates=1}", "checkpoint.enabled=false"
        train(shallow(MAIN), operators, *small, f"plugins.wan.operators={operators}")
    assert_close_logs("plain", "auto")
    said = capsys.readouterr().err
    assert said.index("plain operators, PyTorch's attention") < said.index("cpu operators")


def test_forward_mode_derivatives_take_the_plain_form():
    student = sampler_of(build(shallow("finetune"))).student.at(500)
    x, direction, text = (
        torch.randn(1, 12, 6, 4, 4),
        torch.randn(1, 12, 6, 4, 4),
        torch.ones(1, 2, 16),
    )

    def velocity(x):
        return student(x, torch.full((1,), 500.0), text)

    with sdpa_kernel(SDPBackend.MATH):
        _, slope = torch.func.jvp(velocity, (x,), (direction,))
    expected = (velocity(x + 1e-3 * direction) - velocity(x - 1e-3 * direction)) / 2e-3
    assert relative_error(slope, expected) < 1e-2


def test_no_fast_form_is_taken_in_forward_mode_whatever_the_attention():
    fused = Fused()
    with forward_ad.dual_level():
        assert in_force(fused) is PLAIN
    assert in_force(fused) is fused


@pytest.mark.parametrize(
    "operator", [OnCpu().gelu, lambda x: OnCpu().rms_rope(x, torch.ones(4), None, 1e-6)]
)
def test_the_cpu_form_refuses_second_derivatives(operator):
    x = torch.randn(1, 2, 4, requires_grad=True)
    with pytest.raises(UsageError, match="create_graph needs the plain operators"):
        torch.autograd.grad(operator(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize("setting", ["operators=triton", "attention=cudnn"])
def test_what_needs_a_gpu_is_refused_on_a_cpu_but_passes_the_check(cli, setting):
    cli("check", "finetune", "--set", f"plugins.wan.{setting}")
    with pytest.raises(UsageError, match=rf"{setting.split('=')[0]}: '\w+' needs a GPU"):
        build("finetune", f"plugins.wan.{setting}")


@pytest.mark.parametrize(
    ("generation", "cudnn", "packages", "dtype", "head_size", "expected"),
    [
        (9, 91900, {"flash3", "flash4"}, torch.bfloat16, 128, "flash3"),
        (9, 91900, {"flash4"}, torch.bfloat16, 128, "cudnn"),
        (9, 91000, set(), torch.bfloat16, 128, "flash2"),
        (9, 91900, {"flash3"}, torch.bfloat16, 16, "flash2"),
        (9, 91900, {"flash3"}, torch.float32, 128, "efficient"),
        (10, 91900, {"flash3", "flash4"}, torch.bfloat16, 128, "flash4"),
        (10, 91900, {"flash3"}, torch.bfloat16, 128, "cudnn"),
        (8, 91900, {"flash3"}, torch.bfloat16, 128, "flash2"),
        (7, 91900, set(), torch.float16, 128, "efficient"),
    ],
)
def test_the_fastest_attention_that_is_there(
    generation, cudnn, packages, dtype, head_size, expected
):
    assert Gpu(generation, cudnn, frozenset(packages)).usable(dtype, head_size)[0] == expected


def test_a_package_that_does_not_load_is_passed_over_with_a_note(tmp_path, monkeypatch):
    (tmp_path / "flash_attn_interface.py").write_text("import a_module_that_is_absent")
    monkeypatch.syspath_prepend(tmp_path)
    gpu, notes = Gpu(9, 91900, frozenset({"flash3"})), []
    assert first_that_loads(gpu.usable(torch.bfloat16, 128), gpu, notes.append).backend == "cudnn"
    assert len(notes) == 1 and "flash3" in notes[0] and "a_module_that_is_absent" in notes[0]


def test_cudnn_is_kept_from_the_lengths_at_which_its_backward_fails():
    hopper, unsafe = GpuAttention("cudnn", 9), 20 * 28 * 52  # 77 frames of 448×832
    assert hopper.backend_for(unsafe, with_gradient=True) == "flash2"
    assert hopper.backend_for(unsafe, with_gradient=False) == "cudnn"
    assert hopper.backend_for(21 * 30 * 52, with_gradient=True) == "cudnn"
    assert GpuAttention("cudnn", 10).backend_for(unsafe, with_gradient=True) == "cudnn"
