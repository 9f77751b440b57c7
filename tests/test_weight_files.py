"""Every kind of weight file gives the model that it stands for, or a refusal that says why."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from fvtrain import UsageError, write_tensors
from fvtrain.tensors.lazy import LazyTensor
from fvtrain_plugins.sampling.source import sampling_run
from fvtrain_plugins.wan.keys import to_original
from helpers import flags, identical, relative_error, train
from shallow import shallow
from tiny_pipeline import stock_transformer

BASE = stock_transformer(1).state_dict()  # the pipeline's
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
QUERY, FFN = "blocks.0.attn1.to_q", "blocks.2.ffn.net.2"
LAYERS = [
    name.removesuffix(".weight")
    for name, weight in BASE.items()
    if name.startswith("blocks.") and weight.ndim == 2
]


def opened(pipeline, *overrides):
    run = sampling_run({"wan": {"model": str(pipeline)}, "sampler": {}}, Path.cwd(), overrides)
    run.call("setup")
    return run


def loaded(pipeline, *overrides):
    return opened(pipeline, *overrides).roles["student"].module.state_dict()


def as_weights(file, strict=True):
    return f"plugins.wan.roles.student={{weights='./{file}', strict={str(strict).lower()}}}"


def as_stored(file):
    return f"plugins.stored_weights.roles.student=./{file}"


def output(run):
    inputs = torch.randn(1, 4, 2, 4, 4, generator=torch.manual_seed(0)), torch.tensor([500.0])
    with torch.no_grad():
        return run.services["sampler"].student.at(500)(*inputs, torch.ones(1, 3, 16))


def stock_output(model):
    inputs = torch.randn(1, 4, 2, 4, 4, generator=torch.manual_seed(0)), torch.tensor([500.0])
    with torch.no_grad():
        return model(*inputs, torch.ones(1, 3, 16)).sample


def factors(layer, rank=3):
    outputs, inputs = BASE[f"{layer}.weight"].shape
    generator = torch.Generator().manual_seed(len(layer) + outputs)
    return (torch.randn(*s, generator=generator) / 4 for s in ((rank, inputs), (outputs, rank)))


def lora_file(style, layers=LAYERS, alpha=1.5):
    tensors = {}
    for layer in layers:
        (down, up), original = factors(layer), to_original(layer)
        name, first, second = {
            "comfy": (f"diffusion_model.{original}", "lora_A", "lora_B"),
            "comfy_down": (f"diffusion_model.{original}", "lora_down", "lora_up"),
            "comfy_named": (f"diffusion_model.{original}", "lora_A.default", "lora_B.default"),
            "kohya": (f"lora_unet_{original.replace('.', '_')}", "lora_down", "lora_up"),
            "wan_fun": (f"lora_unet__{original.replace('.', '_')}", "lora_down", "lora_up"),
            "diffusers": (f"transformer.{layer}", "lora_A", "lora_B"),
        }[style]
        tensors |= {f"{name}.{first}.weight": down, f"{name}.{second}.weight": up}
        if alpha:
            tensors[f"{name}.alpha"] = torch.tensor(alpha)
    return tensors


def merged_by_hand(layers, scale):
    changes = {f"{layer}.weight": tuple(factors(layer)) for layer in layers}
    return BASE | {n: BASE[n] + scale * up @ down for n, (down, up) in changes.items()}


@pytest.mark.parametrize("alpha", [1.5, None])
@pytest.mark.parametrize(
    "style", ["comfy", "comfy_down", "comfy_named", "kohya", "wan_fun", "diffusers"]
)
def test_a_lora_is_merged_at_its_own_alpha(pipeline, style, alpha):
    save_file(lora_file(style, alpha=alpha), "lora.safetensors")
    expected = merged_by_hand(LAYERS, alpha / 3 if alpha else 1)
    for naming in (as_stored, as_weights):
        torch.testing.assert_close(loaded(pipeline, naming("lora.safetensors")), expected)


@pytest.mark.parametrize("style", ["comfy", "kohya"])
@pytest.mark.parametrize("ours", ["{rank=8, alpha=2}", "{rank=2}", "{enabled=false}"])
def test_with_any_adapter_of_ours_it_is_the_model_that_diffusers_makes(pipeline, style, ours):
    """At rank 8 our adapter goes on with it, if it has all the layers. Otherwise it is merged."""
    save_file(lora_file(style), "lora.safetensors")
    stock = WanPipeline.from_pretrained(pipeline)
    stock.load_lora_weights(".", weight_name="lora.safetensors")
    every = (
        "plugins.lora.targets=['to_q', 'to_k', 'to_v', 'to_out.0', 'ffn.net.0.proj', 'ffn.net.2']"
    )
    run = opened(pipeline, as_stored("lora.safetensors"), f"plugins.lora={ours}", every)
    assert relative_error(output(run), stock_output(stock.transformer)) < 1e-5
    base = run.roles["student"].module.state_dict().get(f"{QUERY}.base_layer.weight")
    assert (base is not None and torch.equal(base, BASE[f"{QUERY}.weight"])) == ("8" in ours)


@pytest.mark.parametrize(
    "config",
    [
        {"lora_alpha": 12},
        {"lora_alpha": 12, "use_rslora": True},
        {"lora_alpha": 1, "alpha_pattern": {"attn2.to_q": 9}, "rank_pattern": {"to_v": 2}},
        {"lora_alpha": 2, "lora_bias": True},
    ],
    ids=str,
)
def test_a_peft_adapter_is_the_model_that_peft_makes(pipeline, config):
    options = LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False, **config)
    model = get_peft_model(stock_transformer(1), options)
    model.save_pretrained("peft")
    for name in ("peft", "peft/adapter_model.safetensors"):
        assert relative_error(output(opened(pipeline, as_stored(name))), stock_output(model)) < 1e-5


def test_a_peft_adapter_without_its_config_is_refused(pipeline):
    get_peft_model(stock_transformer(1), LoraConfig(target_modules=["to_q"])).save_pretrained(
        "peft"
    )
    Path("peft/adapter_model.safetensors").rename("blob")
    Path("peft/adapter_model.safetensors").symlink_to("../blob")  # as in the Hub's cache
    loaded(pipeline, as_stored("peft"))
    with pytest.raises(UsageError, match="name the folder that holds both"):
        loaded(pipeline, as_stored("peft/adapter_model.safetensors"))


def test_comfys_differences_are_added(pipeline):
    changes = {
        "blocks.1.modulation.diff": "blocks.1.scale_shift_table",
        "blocks.0.norm3.diff": "blocks.0.norm2.weight",
        "patch_embedding.diff": "patch_embedding.weight",
        "head.head.diff_b": "proj_out.bias",
    }
    extra = {f"diffusion_model.{key}": torch.ones_like(BASE[name]) for key, name in changes.items()}
    save_file(lora_file("comfy", [QUERY], None) | extra, "lora.safetensors")
    expected = merged_by_hand([QUERY], 1) | {name: BASE[name] + 1 for name in changes.values()}
    torch.testing.assert_close(loaded(pipeline, as_stored("lora.safetensors")), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"blocks.0.self_attn.q.dora_scale": (24, 1)}, "no place for .*q.dora_scale"),
        ({"blocks.0.cross_attn.k_img.lora_A.weight": (3, 24)}, "no place for .*k_img.lora_A"),
        ({"blocks.9.self_attn.q.lora_A.weight": (3, 24)}, "no place for .*blocks.9"),
        ({"blocks.1.self_attn.q.lora_A.weight": (3, 24)}, "blocks.1.attn1.to_q lacks one of"),
        ({"blocks.0.self_attn.q.lora_down.weight": (3, 24)}, "a second value"),
        ({"blocks.0.self_attn.q.lora_B.weight": (48, 3)}, "is for another model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_lora_tensor_with_no_place_is_named(pipeline, extra, message, strict):
    extra = {f"diffusion_model.{name}": torch.ones(shape) for name, shape in extra.items()}
    save_file(lora_file("comfy", [QUERY]) | extra, "lora.safetensors")
    with pytest.raises(UsageError, match=message):
        loaded(pipeline, as_weights("lora.safetensors", strict))


def quantised(scale_name, scale_of):
    """A single file in Wan's names, and the values that it stands for."""
    stored, true = {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}, dict(BASE)
    for name, weight in BASE.items():
        key = f"model.diffusion_model.{to_original(name)}"
        stored[key] = weight
        if name.removesuffix(".weight") in LAYERS:
            scale = scale_of(weight)
            pieces = weight.unflatten(1, (scale.shape[1] if scale.ndim == 3 else 1, -1))
            spread = scale.reshape(len(scale), -1, 1) if scale.ndim else scale
            low = (pieces / spread).to(torch.float8_e4m3fn)
            true[name] = (low.float() * spread).flatten(1)
            layer = key.removesuffix("weight")
            stored |= {key: low.flatten(1), layer + scale_name: scale}
            stored[layer + "scale_input"] = torch.ones(())
    return stored, true


@pytest.mark.parametrize(
    ("scale_name", "scale_of"),
    [
        ("scale_weight", lambda w: w.abs().max() / 448),
        ("weight_scale", lambda w: w.abs().amax(1, keepdim=True) / 448),
        ("scale_weight", lambda w: w.unflatten(1, (2, -1)).abs().amax(2, keepdim=True) / 448),
    ],
    ids=["tensor", "row", "piece"],
)
def test_fp8_weights_are_scaled(pipeline, scale_name, scale_of):
    stored, true = quantised(scale_name, scale_of)
    assert 0 < relative_error(true[f"{FFN}.weight"], BASE[f"{FFN}.weight"]) < 0.05
    save_file(stored, "fp8.safetensors")
    for naming in (as_weights("fp8.safetensors"), as_weights("fp8.safetensors", strict=False)):
        assert identical(loaded(pipeline, naming), true)
    assert identical(loaded(pipeline, as_stored("fp8.safetensors")), true)


def test_other_quantised_weights_are_refused_even_with_strictness_off(pipeline):
    unknown = quantised("mystery", lambda w: w.abs().max() / 448)[0]
    partly = quantised("scale_weight", lambda w: w.abs().max() / 448)[0]
    del partly["model.diffusion_model.blocks.1.ffn.0.scale_weight"]
    packed = BASE | {f"{QUERY}.weight": torch.ones(24, 24, dtype=torch.int8)}
    files = {r"unknown way: .*mystery": unknown, r"but not .*1.ffn.0": partly, "int8": packed}
    for message, tensors in files.items():
        save_file(tensors, "low.safetensors")
        with pytest.raises(UsageError, match=message):
            loaded(pipeline, as_weights("low.safetensors", strict=False))


def test_with_strictness_off_what_is_left_out_is_named(pipeline, capsys):
    save_file({"proj_out.bias": torch.ones(16), "extra": torch.ones(1)}, "some.safetensors")
    loaded(pipeline, as_weights("some.safetensors", strict=False))
    said = capsys.readouterr().err
    assert "1 tensors dropped: extra" in said and f"{len(BASE) - 1} tensors from the model" in said
    save_file({"extra": torch.ones(1)}, "none.safetensors")
    with pytest.raises(UsageError, match="holds no tensor of the model"):
        loaded(pipeline, as_weights("none.safetensors", strict=False))
    save_file(BASE | {"head.head.bias": torch.ones(16)}, "twice.safetensors")
    with pytest.raises(UsageError, match="two values for one tensor"):
        loaded(pipeline, as_weights("twice.safetensors"))


@pytest.mark.parametrize(
    "config", ['{"transformer": {"causal_ar": true}}', '{"dim": 24, "num_layers": 3}', "[]", "i2v"]
)
def test_the_config_of_another_program_is_not_taken_for_ours(pipeline, config):
    other = stock_transformer(5).state_dict()
    save_file(other, "marked.safetensors", {"config": config})
    assert identical(loaded(pipeline, as_weights("marked.safetensors")), other)


def stale_shards(folder):
    stock_transformer(6).save_pretrained("other", max_shard_size="20KB")
    for path in Path("other").glob("*.safetensors"):
        shutil.copy(path, folder)


def stale_whole_file(folder):
    stock_transformer(5).save_pretrained(folder, max_shard_size="20KB")
    save_file(BASE, folder / "diffusion_pytorch_model.safetensors")


def as_pickle(folder):
    shutil.rmtree(folder)
    stock_transformer(5).save_pretrained(folder, safe_serialization=False)


def with_unused_norm(folder):
    unused = {"blocks.0.attn2.norm_added_q.weight": torch.ones(24)}
    save_file(stock_transformer(5).state_dict() | unused, folder / Path(WEIGHTS).name)


FOLDERS = {
    "another model beside it": lambda folder: save_file(BASE, folder / "ema.safetensors"),
    "a variant": lambda folder: stock_transformer(6).half().save_pretrained(folder, variant="fp16"),
    "shards with no index": stale_shards,
    "a whole file beside an index": stale_whole_file,
    "a pickle": as_pickle,
    "a tensor that diffusers skips": with_unused_norm,
}


@pytest.mark.parametrize("oddity", FOLDERS)
def test_a_folder_gives_the_tensors_that_diffusers_reads(pipeline, oddity):
    stock_transformer(5).save_pretrained("model")
    FOLDERS[oddity](Path("model"))
    stock = WanTransformer3DModel.from_pretrained("model").state_dict()
    assert identical(stock, stock_transformer(5).state_dict())
    assert identical(loaded(pipeline, "plugins.wan.roles.student.model=./model"), stock)


@pytest.mark.parametrize("command", ["export", "sample", "check"])
@pytest.mark.parametrize("index", ["kept", "lost"])
def test_a_model_that_lacks_a_shard_is_refused(cli, command, index):
    nano = WanTransformer3DModel.from_pretrained(
        Path(shallow("dmd")).parents[1] / "weights/transformer"
    )
    nano.save_pretrained("model", max_shard_size="300KB")
    lost = sorted(Path("model").glob("*.safetensors"))[-1]
    lost.unlink()
    if index == "lost":
        next(Path("model").glob("*.index.json")).unlink()
    own = {"export": ["--output", "out"], "sample": ["--output", "out", "--prompt", "a"]}
    arguments = ["--set", "plugins.wan.roles.student.model=./model", *own.get(command, [])]
    said = cli(command, shallow("dmd"), *arguments, status=2).err
    assert (f"lacks {lost.name}" if index == "kept" else " missing (") in said
    assert not Path("out").exists()


def test_an_encoder_that_stores_only_the_shared_embedding_is_read_whole(pipeline):
    shutil.copytree(pipeline, "model")
    file, config = (
        Path("model/text_encoder/model.safetensors"),
        Path("model/text_encoder/config.json"),
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    tensors = {name: t.clone() for name, t in load_file(file).items() if "embed_tokens" not in name}
    save_file(tensors, file, {"format": "pt"})

    def text(folder):
        return opened(Path(folder).resolve()).services["family"].codec.encode_text(["a cat"])

    assert "shared.weight" in tensors and torch.equal(text("model"), text(pipeline))
    del tensors["encoder.final_layer_norm.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(UsageError, match=r"lacks the weights encoder.final_layer_norm.weight"):
        text("model")


def test_everything_written_follows_the_umask(cli, pipeline):
    shutil.copytree(pipeline, "model")
    for path in Path("model").rglob("*.*"):
        path.chmod(0o600)
    before = os.umask(0o022)
    try:
        train(shallow("dmd_lora"), "out/run", "run.steps=1", "plugins.ema.start=0")
        cli("export", "out/run", "--adapter", "--model-pt", "--output", "out/adapter")
        stock = flags(["plugins.wan={model='./model', frames=5}", "plugins.nano.enabled=false"])
        cli("export", "dmd", *stock, "--output", "out/pipeline")
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*") if path.is_file()}
    assert modes == {0o644}


def test_our_writer_gives_files_that_the_library_reads():
    tensors = {
        "bytes": torch.arange(3, dtype=torch.uint8),
        "half": torch.randn(3, 1).bfloat16(),
        "strided": torch.randn(4, 6).T[::2],
        "repeated": torch.ones(()).expand(2, 2),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "flags": torch.tensor([True, False]),
    }
    values = torch.randn(5, 2)
    lazy = LazyTensor(values.shape, values.dtype, lambda rows: values[rows])
    write_tensors(Path("a.safetensors"), tensors | {"lazy": lazy}, {"note": "猫"})
    assert identical(load_file("a.safetensors"), tensors | {"lazy": values})


def test_a_lazy_tensor_reads_only_the_rows_asked_for():
    values, asked = torch.randn(5, 2), []
    lazy = LazyTensor(values.shape, values.dtype, lambda rows: asked.append(rows) or values[rows])
    assert torch.equal(lazy[3:9], values[3:]) and lazy[7:9].shape == (0, 2)
    assert asked == [slice(3, 5), slice(5, 5)]
    assert torch.equal(lazy * 2, values * 2) and torch.equal(lazy[:, 1], values[:, 1])
