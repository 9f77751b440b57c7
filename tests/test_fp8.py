"""Frozen weights, the text encoder and exports in fp8, against the format's own arithmetic."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cosine_similarity, linear

from fp8_gradient import cosines
from fvtrain import Location, UsageError
from fvtrain.roles import fp8
from fvtrain.roles.fp8 import FP8, Fp8Linear, store_in_fp8, to_fp8
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.keys import to_original
from fvtrain_plugins.wan.sources import ModelFolder
from helpers import build, identical, malloc_bytes, relative_error, train
from shallow import one_block, shallow
from simulated import on_any_gpu
from tiny_pipeline import save_pipeline

IN_FP8, LORA = "precision.frozen=float8", "plugins.lora.rank=2"
HALF_STEP = 2**-4  # of a value, with three bits of mantissa
SUBNORMAL_HALF_STEP = 2**-10


def nearest_fp8(values):
    """By search in the format's table, which is made from its bits' definition."""
    table = [(m / 8 + bool(e)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1]
    table = torch.tensor(table)
    return table[(values.abs()[..., None] - table).abs().argmin(-1)] * values.sign()


def test_a_layer_computes_and_differentiates_as_its_rounded_weight_does():
    torch.manual_seed(0)
    layer = nn.Linear(24, 6).requires_grad_(False)
    weight = layer.weight * torch.tensor([1e-4, 1, 50, 0, 3, 1e4])[:, None]
    for name, value in store_in_fp8({"": layer}, {".weight": weight}, torch.float32).items():
        setattr(layer, name[1:], nn.Parameter(value[:], requires_grad=False))
    scale = 2 ** (weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / 448).log2().ceil()
    rounded = nearest_fp8(weight / scale) * scale
    assert layer.codes.dtype == FP8 and torch.equal(layer.weight, rounded)

    x, tangent = torch.randn(3, 24, requires_grad=True), torch.randn(3, 24)
    results = []
    for function in (layer, lambda x: linear(x, rounded, layer.bias)):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x)
        results.append((function(x), gradient, torch.func.jvp(function, (x,), (tangent,))[1]))
    torch.testing.assert_close(*results)
    assert all(
        saved.itemsize == 1 or saved.shape[1] == 1 for saved in layer(x).grad_fn.saved_tensors
    )


def test_only_the_frozen_linear_layers_of_blocks_are_rounded_and_sharers_share_them():
    run = build(shallow("dmd_lora"), IN_FP8)
    assert len({role.module for role in run.roles.values()}) == 1
    model = run.roles["student"].module
    rounded = [path for path, layer in model.named_modules() if isinstance(layer, Fp8Linear)]
    assert len(rounded) == 20 and all(path.startswith("blocks.") for path in rounded)
    assert {p.dtype for name, p in model.named_parameters() if "lora_" in name} == {torch.float32}


def test_a_teacher_that_is_rounded_alone_gets_a_warning(capsys):
    build(one_block("dmd_lora"), IN_FP8)
    assert "warning" not in "".join(capsys.readouterr())
    build(one_block("dmd"), IN_FP8)
    assert "roles.teacher.stream" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_dmds_gradient_on_a_shared_fp8_base_points_where_bf16s_does():
    found = cosines("dmd_lora", ["run={global_batch=8, critic_updates=1}"], [4], batches=1)
    assert 0.95 <= found["step 4, fp8"][0] < found["step 4, fp32"][0]


@pytest.mark.slow
def test_loading_never_holds_the_model_in_a_wider_type(monkeypatch):
    shape = {"num_layers": 24, "attention_head_dim": 128, "ffn_dim": 1024}
    model = save_pipeline(Path("model").resolve(), transformer=shape)
    in_bf16 = sum(path.stat().st_size for path in model.glob("transformer/*")) / 2
    settings = [f"plugins.wan={{model='{model}', frames=5}}", "plugins.nano.enabled=false"]
    settings += ["plugins.lora.rank=1", "plugins.prompts.cache=true", IN_FP8]
    build(one_block("dmd_lora"), IN_FP8)  # for its imports
    levels = []
    monkeypatch.setattr(fp8, "to_fp8", lambda *x: levels.append(malloc_bytes()) or to_fp8(*x))
    gc.collect()
    before = malloc_bytes()
    build("dmd_lora", *settings)
    assert len(levels) == 24 * 10 and 0.5 < (max(levels) - before) / in_bf16 < 0.75


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    from fvtrain.cli import main

    folder = tmp_path_factory.mktemp("fp8")
    run = train(shallow("finetune"), folder / "run", LORA, "roles.student.lr=0.01").directory
    for name, flags in (("small", ["--dtype", "fp8"]), ("whole", ["--format", "comfy"])):
        assert main(["export", str(run), "--output", str(folder / name), *flags]) == 0
    return folder


@pytest.mark.slow
def test_an_export_read_by_comfyuis_rule_is_within_rounding_of_the_student(exported):
    file, student = (
        exported / "small/small.safetensors",
        load_file(exported / "whole/whole.safetensors"),
    )
    stored = load_file(file)
    with safe_open(file, "pt") as opened:
        listing = json.loads(opened.metadata()["_quantization_metadata"])
    assert listing["format_version"] == "1.0" and len(listing["layers"]) == 20
    for layer, entry in listing["layers"].items():
        codes, scale = stored.pop(f"{layer}.weight"), stored.pop(f"{layer}.weight_scale")
        assert (entry["format"], codes.dtype) == ("float8_e4m3fn", FP8)
        assert (scale.shape, scale.dtype) == ((), torch.float32)
        weight = student.pop(f"{layer}.weight").float()
        assert codes.float().abs().max() == 448
        bound = (weight.abs() * HALF_STEP).clamp(min=scale * SUBNORMAL_HALF_STEP)
        assert ((codes.float() * scale - weight).abs() <= bound * 1.0001).all()
    assert identical(stored, {name: tensor.bfloat16() for name, tensor in student.items()})
    card = (exported / "small/README.md").read_text()
    assert "### ComfyUI" in card and "### diffusers" not in card


@pytest.mark.slow
def test_a_base_from_an_fp8_file_keeps_that_files_codes(exported):
    file = exported / "small/small.safetensors"
    run = build(shallow("finetune"), LORA, IN_FP8, f"plugins.wan.roles.student.weights={file}")
    stored, compared = load_file(file), 0
    for path, layer in run.roles["student"].module.named_modules():
        if isinstance(layer, Fp8Linear):
            name = to_original(f"{path.removesuffix('.base_layer')}.weight")
            assert torch.equal(layer.weight, stored[name].float() * stored[f"{name}_scale"])
            compared += 1
    assert compared == 20


@pytest.mark.slow
def test_a_lora_is_not_merged_back_into_the_fp8_file_that_it_learned_on(exported, cli):
    base = f"plugins.wan.roles.student.weights={exported}/small/small.safetensors"
    train(shallow("finetune"), "run", LORA, base, "run.steps=1")
    said = cli("export", "run", "--dtype", "fp8", "--output", "again", status=2).err
    assert "erases a LoRA" in said


@pytest.mark.slow
def test_a_merged_pipeline_is_not_rounded_again_and_fp8_needs_the_comfy_format(cli):
    train(one_block("finetune"), "run", LORA, IN_FP8, "run.steps=1")
    for name, flags, frozen in (("merged", [], None), ("apart", ["--adapter"], "float8")):
        cli("export", "run", "--output", name, *flags)
        recipe = json.loads(next(Path(name).glob("fvtrain*.json")).read_text())
        assert recipe["precision"].get("frozen") == frozen
    for flags in (["--adapter"], ["--format", "diffusers"]):
        said = cli("export", "run", "--output", "x", "--dtype", "fp8", *flags, status=2).err
        assert "a whole model in the comfy format" in said


def embeddings(folder, device="cpu", *options):
    codec = WanCodec(ModelFolder(Location(folder)), torch.device(device), *options)
    return codec.encode_text(["a red cat", "b"]).cpu()


def with_text_weights(pipeline, change):
    shutil.copytree(pipeline, "changed")
    file = Path("changed/text_encoder/model.safetensors")
    save_file(change(load_file(file)), file, {"format": "pt"})
    return Path("changed").resolve()


def is_block_matrix(name, tensor):
    return ".block." in name and tensor.ndim == 2 and "relative_attention_bias" not in name


def test_the_text_encoder_streamed_or_in_fp8_is_transformers_with_those_weights(pipeline):
    assert torch.equal(embeddings(pipeline, "cpu", "streamed"), embeddings(pipeline))

    def rounded(weights):
        for name, weight in weights.items():
            if is_block_matrix(name, weight):
                scale = 2 ** (weight.abs().amax(1, keepdim=True) / 448).log2().ceil()
                weights[name] = nearest_fp8(weight / scale) * scale
        return weights

    expected = embeddings(with_text_weights(pipeline, rounded))
    assert not torch.equal(expected, embeddings(pipeline))
    for place in ("device", "streamed"):
        torch.testing.assert_close(embeddings(pipeline, "cpu", place, True), expected)


def test_a_text_encoder_is_read_from_an_fp8_file_with_its_scales(pipeline):
    def scaled(weights):
        for name, weight in dict(weights).items():
            if is_block_matrix(name, weight):
                weights[f"{name}_scale"] = scale = weight.abs().max() / 448
                weights[name] = (weight / scale).to(FP8)
        return weights

    folder = with_text_weights(pipeline, scaled)
    wide = embeddings(folder)
    assert 0 < relative_error(wide, embeddings(pipeline)) < 0.1
    torch.testing.assert_close(embeddings(folder, "cpu", "device", True), wide)


def test_a_text_encoder_that_lacks_a_weight_is_refused(pipeline):
    folder = with_text_weights(pipeline, lambda x: {n: t for n, t in x.items() if "wo" not in n})
    with pytest.raises(UsageError, match=r"1 missing .*wo"):
        embeddings(folder, "cpu", "streamed")


@on_any_gpu
def test_a_streamed_text_encoder_gives_a_resident_ones_embeddings_on_a_gpu(pipeline):
    resident, streamed = (embeddings(pipeline, "cuda", x) for x in ("device", "streamed"))
    assert cosine_similarity(resident.flatten(), streamed.flatten(), dim=0) > 0.9999
