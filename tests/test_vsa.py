import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from fvtrain import UsageError, train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from fvtrain_plugins.vsa import gathered
from fvtrain_plugins.vsa.attention import SparseAttention, kept_tiles
from fvtrain_plugins.vsa.op import block_sparse_attention
from fvtrain_plugins.vsa.plugin import Vsa
from fvtrain_plugins.vsa.tiles import Tiling
from fvtrain_plugins.wan.attention import BlockCausal
from helpers import assert_close_logs, build, read_log, relative_error, train
from measuring import peak_bytes
from shallow import shallow
from vsa_oracle import CASES, errors, oracle

CPU = torch.device("cpu")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4), (torch.bfloat16, 1e-2)]
)
def test_the_pytorch_path_matches_the_oracle(case, dtype, tolerance):
    assert all(error < tolerance for error in errors(case, "torch", dtype, 16))


@pytest.mark.parametrize("group", [1, 20_000, 50_000])
def test_pieces_and_groups_of_any_size_give_the_same(monkeypatch, group):
    monkeypatch.setattr(gathered, "PIECE_ELEMENTS", 10_000)
    monkeypatch.setattr(gathered, "GROUP_ELEMENTS", group)
    found = errors("partial tiles on every axis", "torch", torch.float64, 16, batch=3, heads=3)
    assert all(error < 1e-12 for error in found)


def test_wans_grid_has_the_published_tiles():
    tiling = Tiling((21, 30, 52), (4, 4, 4), CPU)
    assert tiling.tokens.shape == (624, 64) and tiling.sizes.sum() == 32_760
    assert tiling.tokens[1, :6].tolist() == [4, 5, 6, 7, 56, 57]
    assert [kept_tiles(0.8, 624), kept_tiles(0.9, 624), kept_tiles(0.95, 1440)] == [125, 63, 73]


def test_a_causal_student_attends_sparsely_within_what_each_chunk_sees():
    """Cached, block-causal or teacher-forced, a chunk gets the oracle's attention to its window."""
    sparse = ["plugins.vsa={sparsity=0.5, tile=[2, 1, 2]}", "plugins.wan.frames=10"]
    run = build(shallow("self_forcing_dmd"), *sparse, "plugins.sampler={window=6, sink=2}")
    sampler, module = sampler_of(run).sampler, run.roles["student"].module
    torch.manual_seed(0)
    for block in module.blocks:
        block.to_gate_compress.weight.data.normal_(std=0.1)
    request, expert = Request.of(run, ["a red disc moving left"], seed=0), sampler.denoiser.at(0)
    video, noise = request.latents(sampler, "F"), request.noise("noise.0")
    noisy, timesteps = torch.cat([video[:, :, :8], noise[:, :, 8:]], 2), torch.zeros(1, 10)
    timesteps[:, 8:] = 1000
    masked = noisy - expert(noisy, timesteps, request.text, causal=sampler.causal)
    assert relative_error(masked[:, :, 8:], video[:, :, 8:]) < 1e-5
    forced = expert(noise, timesteps[:, -1], request.text, causal=sampler.causal, clean=video)
    assert relative_error(noise - forced, video) < 1e-5

    q, k, v, gate = torch.randn(4, 1, 2, 40, 8).double()
    attend = BlockCausal(sampler.causal, (10, 2, 2), False, expert.extras["sparse"]((2, 2, 2), CPU))
    seen = [*range(8), *range(24, 40)]
    last = q[:, :, 32:], k[:, :, seen], v[:, :, seen], gate[:, :, 32:]
    expected, _ = oracle(*last, (2, 2, 2), (2, 1, 2), 0.5)
    assert relative_error(attend(q, k, v, gate)[:, :, 32:], expected) < 1e-12


def test_ties_go_to_the_lower_tile():
    zeros, value = torch.zeros(1, 1, 8, 4), torch.arange(8.0).view(1, 1, 8, 1).expand(1, 1, 8, 4)
    attend = SparseAttention(Tiling((1, 1, 8), (1, 1, 2), CPU), 0.5, "torch")
    assert attend(zeros, zeros, value, zeros).unique().tolist() == [1.5]


def test_it_is_an_operator_that_compiles_and_counts():
    tiling, torch_inputs = Tiling((2, 3, 4), (2, 2, 2), CPU), torch.randn(4, 1, 2, 24, 8)
    inputs = [x.requires_grad_() for x in torch_inputs.unbind()]
    qkv = [x.detach().transpose(1, 2).requires_grad_() for x in inputs[:3]]
    chosen = torch.rand(1, 2, 4, 4).argsort()[..., :2].int()
    arguments = (*qkv, chosen, tiling.tokens, tiling.sizes, "torch")
    torch.library.opcheck(block_sparse_attention, arguments)
    with FlopCounterMode(display=False) as counter:
        block_sparse_attention(*arguments)[0].sum().backward()
    assert counter.get_total_flops() == 3 * 4 * 24 * 24 * 16 // 2

    attend = SparseAttention(tiling, 0.5, "torch")
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    eager, traced = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (attend, compiled))
    torch.testing.assert_close(traced, eager)


@pytest.mark.slow
def test_memory_is_at_most_twice_dense_attentions():
    inputs = [torch.randn(1, 2048, 8, 128).transpose(1, 2).requires_grad_() for _ in range(4)]
    sparse = SparseAttention(Tiling((8, 16, 16), (4, 4, 4), CPU), 0.9, "torch")
    dense = torch.nn.functional.scaled_dot_product_attention
    peaks = [
        peak_bytes(lambda f=f, x=x: torch.autograd.grad(f(*x), x, inputs[0]), CPU)
        for f, x in ((sparse, inputs), (dense, inputs[:3]))
    ]
    assert peaks[0] <= 2 * peaks[1]


def velocity(run, name="student"):
    torch.manual_seed(0)
    inputs = torch.randn(2, 12, 6, 4, 4), torch.tensor([900.0, 300.0]), torch.randn(2, 2, 16)
    return run.services[f"denoiser.{name}"].at(900)(*inputs)


def test_with_no_sparsity_and_a_zero_gate_the_model_is_the_dense_one():
    run = build(shallow("dmd_vsa"), "plugins.vsa.sparsity=0", "plugins.vsa.tile=[4, 1, 2]")
    assert relative_error(velocity(run), velocity(run, "teacher")) < 1e-5


def test_a_block_gates_with_its_modulated_input():
    run, seen = build(shallow("dmd_vsa")), {}
    model = run.roles["student"].module
    block = model.blocks[0]
    torch.nn.init.normal_(block.to_gate_compress.weight)
    for name in ("to_q", "to_k", "to_v", "to_out.0"):
        block.attn1.get_submodule(name).register_forward_hook(
            lambda _, given, result, name=name: seen.update({name: (given[0], result)})
        )
    velocity(run)
    rotation = model.rotations(0, (6, 2, 2), 16, CPU)
    q, k = (
        torch.view_as_real(torch.view_as_complex(normed.view(2, 24, 4, 8, 2)) * rotation)
        for normed in (block.attn1.norm_q(seen["to_q"][1]), block.attn1.norm_k(seen["to_k"][1]))
    )
    parts = (q, k, seen["to_v"][1], block.to_gate_compress(seen["to_q"][0]))
    heads = [x.reshape(2, 24, 4, 16).transpose(1, 2).double() for x in parts]
    expected = oracle(*heads, (6, 2, 2), (1, 1, 2), 0.5)[0].transpose(1, 2).flatten(2)
    assert relative_error(seen["to_out.0"][0], expected) < 1e-5


@pytest.mark.parametrize("shared", [False, True])
def test_only_the_student_is_sparse_and_its_gate_learns(shared, capsys):
    lora = ["plugins.lora.roles=['student', 'critic']", "plugins.lora.share_base=true"]
    run = build(shallow("dmd_vsa"), *lora * shared)
    assert "torch back end" in capsys.readouterr().err
    dense = velocity(build(shallow("dmd")))
    assert torch.equal(velocity(run, "critic"), dense) and torch.equal(
        velocity(run, "teacher"), dense
    )
    assert not torch.allclose(velocity(run), dense, atol=1e-5)
    train_step(run)
    assert run.roles["student"].parameters["blocks.1.to_gate_compress.weight"].any()
    assert torch.equal(velocity(run, "teacher"), dense)


def test_the_recipe_can_make_the_critic_sparse():
    run = build(shallow("dmd_vsa"), "plugins.vsa.roles=['student', 'critic']")
    assert torch.equal(velocity(run, "critic"), velocity(run))


def test_it_trains_experts_alike_with_recomputation():
    common = ["plugins.moe_boundary.boundary=0.875", "plugins.vsa.interval=1", "run.steps=4"]
    common.append("checkpoint.enabled=false")
    train(shallow("finetune_vsa"), "plain", *common)
    for keep in ("true", "false"):
        recompute = f"roles.student={{recompute_every=1, keep_attention={keep}}}"
        train(shallow("finetune_vsa"), f"keep_{keep}", *common, recompute)
        assert_close_logs("plain", f"keep_{keep}", 1e-5)
    assert [entry["vsa_sparsity"] for entry in read_log("plain")] == [0.1, 0.2, 0.3, 0.4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {1: 0.9, 500: 0.9}),
        ({"rate": 0.1}, {1: 0.1, 3: 0.3, 8: 0.8, 9: 0.9, 99: 0.9}),
        ({"rate": 0.03, "interval": 50}, {49: 0, 50: 0.03, 1499: 0.87, 1500: 0.9}),
        ({"rate": 0.4}, {2: 0.8, 3: 0.9}),
        ({"linear_steps": 10}, {5: 0.45, 10: 0.9, 11: 0.9}),
    ],
)
def test_a_ramp_reaches_its_target_exactly(options, expected):
    plugin = Vsa(Vsa.Options(**options))
    assert {step: plugin.sparsity_at(step) for step in expected} == expected


@pytest.mark.parametrize("flags", [[], ["--adapter"]])
def test_checkpoints_and_exports_sample_as_they_trained(cli, flags):
    lora = ["plugins.lora.rank=2"] * len(flags)
    settings = ["plugins.vsa.interval=1", "plugins.sampler.steps=2", "roles.student.lr=0.1", *lora]
    run = train(shallow("finetune_vsa"), "run", *settings)
    cli("export", "run", "--output", "export", *flags)
    stored = load_file("export/transformer/diffusion_pytorch_model.safetensors")
    assert stored["blocks.0.to_gate_compress.bias"].any()
    assert json.loads(Path("export/fvtrain.json").read_text())["plugins"]["vsa"]["sparsity"] == 0.3

    def sample(source):
        return Request.of(source, ["a red disc moving up"], 0).latents(
            sampler_of(source).sampler, "FF"
        )

    for source in ("run", "export"):
        loaded = open_source(source)
        loaded.call("setup")
        torch.testing.assert_close(sample(loaded), sample(run))
    with pytest.raises(UsageError, match="to_gate_compress"):
        build("finetune", "plugins.wan.model=./export")


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("self_forcing_dmd", "plugins={vsa={}, sampler={window=5}}", "must be whole chunks"),
        ("finetune_vsa", "plugins.vsa.backend=triton", "tiles of 64 tokens"),
        ("finetune_vsa", "plugins.vsa.linear_steps=5", "two ramps"),
        ("finetune_vsa", "plugins.vsa.sparsity=1", "less than 1"),
        ("dmd_vsa", "plugins.vsa.roles=['critc']", "Did you mean 'critic'"),
    ],
)
def test_what_cannot_work_is_refused(recipe, override, message):
    with pytest.raises(UsageError, match=message):
        build(recipe, override)
