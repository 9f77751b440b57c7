"""Other people's files load at their true values and strength, or are refused as what they are."""

import json
import struct
from pathlib import Path

import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from fvtrain import UsageError
from fvtrain.tensors.mapped_files import read_rows
from fvtrain_plugins.wan.keys import to_diffusers
from fvtrain_plugins.weights.files import read_file
from fvtrain_plugins.weights.mapping import one_tensor_at_a_time
from helpers import identical
from test_weight_files import (
    BASE,
    FFN,
    QUERY,
    as_stored,
    as_weights,
    factors,
    loaded,
    lora_file,
    merged_by_hand,
    opened,
)
from tiny_pipeline import stock_transformer

NAMINGS = pytest.mark.parametrize("naming", [as_stored, as_weights])


def from_peft(config):
    """The adapter's tensors, and the model that peft merges from them."""
    model = get_peft_model(stock_transformer(1), config)
    tensors = {name: t.clone() for name, t in get_peft_model_state_dict(model).items()}
    return tensors, model.merge_and_unload().state_dict()


@pytest.mark.parametrize("place", ["lora_config", "lora_adapter_metadata", "beside"])
def test_alpha_is_found_wherever_a_peft_config_is_kept(pipeline, place):
    config = {"r": 4, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"attn2.to_q": 1}}
    tensors, merged = from_peft(
        LoraConfig(target_modules=["to_q"], init_lora_weights=False, **config)
    )
    if place == "beside":
        Path("adapter_config.json").write_text(json.dumps(config))
        save_file(tensors, "style.safetensors")
    else:
        tensors = {n.replace("base_model.model", "transformer"): t for n, t in tensors.items()}
        save_file(tensors, "style.safetensors", {place: json.dumps(config)})
    torch.testing.assert_close(loaded(pipeline, as_weights("style.safetensors")), merged)


@pytest.mark.parametrize(
    ("style", "alpha", "header", "scale"),
    [
        ("kohya", None, {"ss_network_alpha": "6.0"}, 2),
        ("kohya", 1.5, {"ss_network_alpha": "6.0"}, 0.5),
        ("comfy", None, {"ss_network_alpha": "6.0"}, 1),  # converted, so it is in the factors
        ("comfy", None, {"lora_config": '{"lora_alpha":3,"alpha_pattern":{"self_attn.q":9}}'}, 3),
    ],
)
def test_which_alpha_counts(pipeline, style, alpha, header, scale):
    save_file(lora_file(style, [QUERY], alpha), "lora.safetensors", header)
    expected = merged_by_hand([QUERY], scale)
    torch.testing.assert_close(loaded(pipeline, as_stored("lora.safetensors")), expected)


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_fastvideos_names_rank_and_alpha(pipeline, suffix):
    theirs = {
        "blocks.0.to_q": QUERY,
        "blocks.1.to_out": "blocks.1.attn1.to_out.0",
        "blocks.1.attn2.to_out": "blocks.1.attn2.to_out.0",
        "blocks.2.ffn.fc_out": FFN,
        "condition_embedder.time_modulation.linear": "condition_embedder.time_proj",
    }
    tensors = {}
    for name, layer in theirs.items():
        down, up = factors(layer)
        tensors |= {f"{name}.lora_A{suffix}": down, f"{name}.lora_B{suffix}": up}
        tensors[f"{name}.lora_rank"] = torch.tensor([3], dtype=torch.int32)
        tensors[f"{name}.lora_alpha"] = torch.tensor([6.0])
    save_file(tensors, "lora.safetensors")
    expected = merged_by_hand(theirs.values(), 2)
    torch.testing.assert_close(loaded(pipeline, as_weights("lora.safetensors")), expected)
    save_file(tensors | {"blocks.0.to_q.lora_rank": torch.tensor([8])}, "lora.safetensors")
    with pytest.raises(UsageError, match="rank 3, but says 8"):
        loaded(pipeline, as_weights("lora.safetensors"))


def test_lightx2vs_modulations_and_spare_image_layers(pipeline, capsys):
    changes = {"blocks.1": "blocks.1.scale_shift_table", "head": "scale_shift_table"}
    tensors = lora_file("comfy", [QUERY], None)
    tensors |= {f"diffusion_model.{k}.diff_m": torch.ones_like(BASE[n]) for k, n in changes.items()}
    spare = {
        name.replace("self_attn.q", "cross_attn.k_img"): tensor
        for name, tensor in lora_file("comfy", [QUERY]).items()
    }
    save_file(tensors | spare, "lora.safetensors")
    with pytest.raises(UsageError, match=r"no place for .*k_img.*strict = false"):
        loaded(pipeline, as_weights("lora.safetensors"))
    expected = merged_by_hand([QUERY], 1) | {name: BASE[name] + 1 for name in changes.values()}
    torch.testing.assert_close(loaded(pipeline, as_weights("lora.safetensors", False)), expected)
    assert "3 tensors dropped: diffusion_model.blocks.0.cross_attn.k_img" in capsys.readouterr().err
    save_file(spare, "spare.safetensors")
    with pytest.raises(UsageError, match="no place for"):
        loaded(pipeline, as_weights("spare.safetensors", strict=False))


@NAMINGS
def test_longlives_adapters_lie_on_the_model_that_is_beside_them(pipeline, naming):
    def adapter(layer):
        tensors = lora_file("comfy", [layer], None)
        return {n.replace("diffusion_model", "base_model.model"): t for n, t in tensors.items()}

    entries = {"generator_lora": adapter(QUERY), "critic_lora": adapter(FFN), "step": 7}
    torch.save(entries, "lora.pt")
    torch.testing.assert_close(loaded(pipeline, naming("lora.pt")), merged_by_hand([QUERY], 1))
    torch.save(entries | {"generator": {name: t + 1 for name, t in BASE.items()}}, "both.pt")
    expected = {name: tensor + 1 for name, tensor in merged_by_hand([QUERY], 1).items()}
    torch.testing.assert_close(loaded(pipeline, naming("both.pt")), expected)
    chosen = "plugins.wan.roles.student={weights='./both.pt', key='critic_lora'}"
    torch.testing.assert_close(loaded(pipeline, chosen), merged_by_hand([FFN], 1))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LoraConfig(target_modules=["to_q"], use_dora=True), "DoRA"),
        (LoraConfig(target_modules=["to_q"], init_lora_weights="pissa"), "pissa"),
        (LoraConfig(target_modules=["to_q"], init_lora_weights="olora"), "olora"),
        (LoKrConfig(target_modules=["to_q"]), "LoKr"),
        (LoHaConfig(target_modules=["to_q"]), "LoHa"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_is_no_plain_lora_is_refused_by_its_kind(pipeline, config, named):
    get_peft_model(stock_transformer(1), config).save_pretrained("peft")
    for naming in (as_stored("peft"), as_weights("peft/adapter_model.safetensors", strict=False)):
        with pytest.raises(UsageError, match=f"{named}.*merge it into its base"):
            loaded(pipeline, naming)


def save_adapters(layers_by_file, header=None):
    for file, layer in layers_by_file.items():
        Path("lora", file).parent.mkdir(parents=True, exist_ok=True)
        save_file(lora_file("comfy", [layer], None), Path("lora", file), header)


@NAMINGS
@pytest.mark.parametrize(
    "files",
    [
        ("pytorch_lora_weights.safetensors", "pytorch_lora_weights_2.safetensors"),
        ("high_noise_model.safetensors", "low_noise_model.safetensors"),
        ("HighNoise/adapter_model.safetensors", "LowNoise/adapter_model.safetensors"),
    ],
)
def test_each_expert_takes_its_own_adapter_from_a_folder(pipeline, naming, files):
    save_adapters(dict(zip(files, (QUERY, FFN), strict=True)))
    roles = opened(pipeline, "plugins.moe_boundary={}", naming("lora")).roles
    for name, layer in {"student_high": QUERY, "student_low": FFN}.items():
        torch.testing.assert_close(roles[name].module.state_dict(), merged_by_hand([layer], 1))
    with pytest.raises(UsageError, match="none of them for role 'student'"):
        loaded(pipeline, naming("lora"))


def test_one_experts_adapter_is_not_given_to_the_other(pipeline):
    save_adapters({"pytorch_lora_weights.safetensors": QUERY}, {"expert": "high"})
    with pytest.raises(UsageError, match="none of them for role 'student_low'"):
        opened(pipeline, "plugins.moe_boundary={}", as_stored("lora"))


def described(tensors, layer_format, place):
    """`tensors`, and a header, with the format of `layer` named in one of ComfyUI's two ways."""
    if place == "header":
        layers = {"format_version": "1.0", "layers": {"layer": layer_format}}
        return tensors, {"_quantization_metadata": json.dumps(layers)}
    text = torch.tensor(list(json.dumps(layer_format).encode()), dtype=torch.uint8)
    return tensors | {"model.layer.comfy_quant": text}, None


def mxfp8(rows, columns):
    """By the offsets that cuBLAS documents for its block scales. Also returns the true values."""
    generator = torch.manual_seed(0)
    values = torch.randn(rows, columns, generator=generator).to(torch.float8_e4m3fn)
    exponents = torch.randint(-9, 9, (rows, columns // 32), generator=generator)
    down, across = -(-rows // 128), -(-columns // 128)
    stored = [0] * (down * across * 512)
    for row, of_row in enumerate(exponents.tolist()):
        for piece, exponent in enumerate(of_row):
            tile = row // 128 * across + piece // 4
            stored[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + piece % 4] = exponent + 127
    scales = torch.tensor(stored, dtype=torch.uint8).view(down * 128, across * 4)
    tensors = {"model.layer.weight": values, "model.layer.weight_scale": scales}
    return tensors, values.float() * 2.0 ** exponents.repeat_interleave(32, 1)


@pytest.mark.parametrize("place", ["header", "tensor"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
@pytest.mark.parametrize("shape", [(256, 384), (160, 192)])
def test_mxfp8_gives_its_true_values(monkeypatch, place, dtype, shape):
    monkeypatch.setattr("fvtrain_plugins.weights.mapping.LEAST_BUDGET", 0)  # so it is mapped anew
    tensors, true = mxfp8(*shape)
    tensors["model.layer.weight_scale"] = tensors["model.layer.weight_scale"].view(dtype)
    tensors, header = described(tensors, {"format": "mxfp8"}, place)
    save_file(tensors, "mx.safetensors", header)
    assert identical(read_file(Path("mx.safetensors"))[0], {"model.layer.weight": true})
    with one_tensor_at_a_time():
        weight = read_file(Path("mx.safetensors"))[0]["model.layer.weight"]
    assert torch.equal(read_rows(weight, ...), true)
    assert torch.equal(read_rows(weight, slice(100, 150)), true[100:150])


@pytest.mark.parametrize("place", ["header", "tensor"])
@pytest.mark.parametrize(
    ("layer_format", "message"),
    [
        ({"format": "nvfp4"}, "quantised as nvfp4"),
        ({"format": "int8_tensorwise"}, "quantised as int8_tensorwise"),
        ({"format": "float8_e4m3fn", "convrot": True}, "with ConvRot"),
        ({"format": "mxfp8"}, "no scales of one byte"),
        ({}, "does not say how it is quantised"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_is_refused_by_its_name_whatever_its_tensors_look_like(
    place, layer_format, message
):
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    tensors = {"model.layer.weight": weight, "model.layer.weight_scale": torch.tensor(2.0)}
    for file, each in {"plain": {"format": "float8_e4m3fn"}, "other": layer_format}.items():
        stored, header = described(tensors, each, place)
        save_file(stored, f"{file}.safetensors", header)
    expected = {"model.layer.weight": torch.full((4, 4), 2.0)}
    assert identical(read_file(Path("plain.safetensors"))[0], expected)
    with pytest.raises(UsageError, match=message):
        read_file(Path("other.safetensors"))


def test_exponents_in_an_order_that_is_not_named_are_refused():
    save_file(mxfp8(128, 128)[0], "mx.safetensors")
    with pytest.raises(UsageError, match="their order is unknown"):
        read_file(Path("mx.safetensors"))


@pytest.mark.parametrize("name", ["w.gguf", "w.safetensors", "w.pt", "w"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"GGUF" + struct.pack("<IQQ", 3, ord("{"), 0), "is a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 825, 0), "is a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "is a web page"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_format_is_refused_as_that(pipeline, name, content, message):
    Path(name).write_bytes(content)
    for naming in (as_stored(name), as_weights(name), f"plugins.wan.roles.student.model=./{name}"):
        with pytest.raises(UsageError, match=message):
            loaded(pipeline, naming)


def test_a_pickle_that_is_replaced_is_read_anew():
    for tensors in ({"a": torch.ones(2)}, {"b": torch.zeros(300), "a": torch.zeros(3)}):
        torch.save(tensors, "w.pt")
        assert identical(read_file(Path("w.pt"))[0], tensors)


def test_weights_nested_in_an_entry_are_not_dropped(pipeline):
    torch.save({"generator": BASE | {"adapter": lora_file("comfy", [QUERY])}}, "nested.pt")
    with pytest.raises(UsageError, match="further weights under adapter"):
        loaded(pipeline, as_weights("nested.pt"))


def test_the_models_own_names_are_not_taken_for_another_programs():
    assert [to_diffusers(name) for name in BASE] == list(BASE)
