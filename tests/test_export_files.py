"""Exports as single files and adapters, read by diffusers and by ComfyUI's rule."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import DiffusionPipeline, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file

from fvtrain import UsageError, write_tensors
from fvtrain.tensors.lazy import LazyTensor
from fvtrain_plugins.exporting.extraction import Extraction
from fvtrain_plugins.exporting.model import export_model
from fvtrain_plugins.sampling.source import open_source
from fvtrain_plugins.weights.files import read_metadata
from helpers import MAIN, identical, relative_error, train
from shallow import one_block

pytestmark = pytest.mark.slow
LORA = "plugins.lora={rank=2, alpha=6, targets=['to_q', 'to_v', 'to_out.0', 'ffn.net.2']}"


def trained(folder, model, *overrides):
    prompts = Path(folder, "prompts.txt")
    prompts.write_text("a cat\na dog\n")
    settings = [
        *("plugins.nano.enabled=false", f"plugins.prompts.path={prompts}"),
        f"plugins.wan={{model='{model}', frames=5}}",
        "roles.student={lr=0.01, schedule='constant'}",
        "run={steps=4, global_batch=1, critic_updates=1}",
    ]
    return train("dmd", Path(folder, "run"), *settings, *overrides).directory


@pytest.fixture(scope="module")
def full(tmp_path_factory, pipeline):
    return trained(tmp_path_factory.mktemp("full"), pipeline)


@pytest.fixture(scope="module")
def two_adapters(tmp_path_factory, two_expert_pipeline):
    folder = tmp_path_factory.mktemp("adapters")
    return trained(folder, two_expert_pipeline, LORA, "plugins.moe_boundary={}")


def output_of(model, **extras):
    torch.manual_seed(0)
    latents, text = torch.randn(1, 4, 2, 2, 4), torch.randn(1, 5, 16)
    result = model(latents, torch.tensor([700.0]), text, **extras)
    return getattr(result, "sample", result)


def ours(source, role="student", *overrides):
    run = open_source(str(source), overrides=overrides)
    run.call("setup")
    return output_of(run.roles[role].module, adapter=role)


def as_comfy_would(base_file, adapter_file, config):
    """From the files' tensors alone: no header is read, and no alpha means a scale of 1."""
    weights, adapter = load_file(base_file), load_file(adapter_file)
    for name, tensor in adapter.items():
        assert name.startswith("diffusion_model.")
        layer, _, kind = (
            name.removeprefix("diffusion_model.").removesuffix(".weight").rpartition(".")
        )
        if kind == "lora_A":
            weights[f"{layer}.weight"] += adapter[name.replace("lora_A", "lora_B")] @ tensor
        elif kind == "diff_b":
            weights[f"{layer}.bias"] += tensor
        elif kind == "diff":
            weights[layer if layer in weights else f"{layer}.weight"] += tensor
        else:
            assert kind == "lora_B"
    return WanTransformer3DModel.from_single_file(weights, config=str(config))


def comfy_base(cli, model, *more):
    own = f"plugins.wan={{model='{model}', frames=5}}", "plugins.nano.enabled=false", *more
    cli(
        "export", "dmd", *(f"--set={each}" for each in own), "--format", "comfy", "--output", "base"
    )


def test_a_whole_comfy_file_loads_through_from_single_file(cli, full):
    said = cli("export", full, "--format", "comfy", "--output", "mine").err
    assert sorted(p.name for p in Path("mine").iterdir()) == [
        "README.md",
        "config.json",
        "mine.safetensors",
    ]
    assert {"head.modulation", "blocks.0.self_attn.q.weight"} <= load_file(
        "mine/mine.safetensors"
    ).keys()
    stock = WanTransformer3DModel.from_single_file("mine/mine.safetensors", config="mine")
    assert identical(stock.state_dict(), load_file(full / "latest/student.safetensors"))
    assert "ComfyUI misreads this model: it takes attention_head_dim to be 128" in said


def test_comfy_adapters_give_the_merged_experts(cli, two_adapters, two_expert_pipeline):
    cli("export", two_adapters, "--format", "comfy", "--adapter", "--output", "mine")
    comfy_base(cli, two_expert_pipeline, "plugins.moe_boundary={}")
    pipe = WanPipeline.from_pretrained(two_expert_pipeline)
    for side, part in (("high", "transformer"), ("low", "transformer_2")):
        file, expected = f"mine_{side}_noise.safetensors", ours(two_adapters, f"student_{side}")
        assert relative_error(output_of(getattr(pipe, part)), expected) > 1e-2
        merged = as_comfy_would(f"base/base_{side}_noise.safetensors", f"mine/{file}", "base")
        assert relative_error(output_of(merged), expected) < 1e-5
        pipe.load_lora_weights("mine", weight_name=file, load_into_transformer_2=side == "low")
        assert relative_error(output_of(getattr(pipe, part)), expected) < 1e-5


def test_an_adapter_alone_loads_as_its_card_says(
    cli, two_adapters, two_expert_pipeline, monkeypatch
):
    cli("export", two_adapters, "--adapter", "--no-base", "--output", "mine")
    names = sorted(path.name for path in Path("mine").iterdir())
    assert names == [
        "README.md",
        "pytorch_lora_weights.safetensors",
        "pytorch_lora_weights_2.safetensors",
    ]
    card, pipe = (
        Path("mine/README.md").read_text(),
        WanPipeline.from_pretrained(two_expert_pipeline),
    )
    assert f'"pytorch_lora_weights.safetensors" goes on "{two_expert_pipeline.name}"' in card
    monkeypatch.chdir("mine")
    assert [read_metadata(Path(name))["expert"] for name in names[1:]] == ["high", "low"]
    for line in card.splitlines():
        if "load_lora_weights" in line:
            exec(line.strip(), {"pipe": pipe})
    assert relative_error(output_of(pipe.transformer_2), ours(two_adapters, "student_low")) < 1e-5
    assert relative_error(output_of(pipe.transformer), ours(two_adapters, "student_high")) < 1e-5


def test_extraction_at_full_rank_gives_back_the_student(cli, full, pipeline):
    assert "keeps 100.0%" in cli("export", full, "--extract-lora", 999, "--output", "mine").err
    comfy_base(cli, pipeline)
    merged = as_comfy_would("base/base.safetensors", "mine/mine.safetensors", "base").state_dict()
    student = load_file(full / "latest/student.safetensors")
    assert max(relative_error(merged[name], student[name]) for name in student) < 1e-5

    over = "plugins.stored_weights.roles.student=mine/mine.safetensors"
    tiny = f"plugins.wan={{model='{pipeline}', frames=5}}", "plugins.nano.enabled=false"
    assert relative_error(ours("dmd", "student", *tiny, over), ours(full)) < 1e-5
    WanPipeline.from_pretrained(pipeline).load_lora_weights("mine", weight_name="mine.safetensors")


def test_extraction_says_how_much_it_keeps(cli, full, pipeline):
    said = cli("export", full, "--extract-lora", 2, "--output", "mine").err
    base = load_file(pipeline / "transformer/diffusion_pytorch_model.safetensors")
    changes = {n: x - base[n] for n, x in load_file(full / "latest/student.safetensors").items()}
    lost = sum(torch.linalg.svdvals(x)[2:].square().sum() for x in changes.values() if x.ndim == 2)
    kept = 1 - lost / sum(x.square().sum() for x in changes.values())
    assert 0.3 < kept < 0.99
    assert f"rank 2 keeps {kept:.1%}" in said
    assert f"rank 2 keeps {kept:.1%}" in Path("mine/README.md").read_text()

    cli("export", full, "--output", "whole")
    assert (
        "its own base" in cli("export", "whole", "--extract-lora", 2, "--output", "x", status=2).err
    )
    named = f"--set=plugins.wan.roles.base.model={pipeline}"
    assert (
        f"keeps {kept:.1%}"
        in cli("export", "whole", "--extract-lora", 2, named, "--output", "x").err
    )


def test_a_large_layers_randomised_factors_are_nearly_the_best():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 200)).Q for size in (300, 200))
    values = 1 / torch.arange(1.0, 201).sqrt()
    change = left * values @ right.T
    weights = {"a.weight": change * 0}, {"a.weight": change}
    down, up, _ = Extraction(*weights, 8, torch.float32, "cpu").overlay().factors["a.weight"]
    assert (change - up @ down).square().sum() < 1.001 * values[8:].square().sum()


def test_every_file_takes_the_type_and_the_card_has_the_settings(cli):
    prompt = "a <b>`bad`</b>\n# one"
    settings = f"--set=plugins.sampler.negative_prompt={json.dumps(prompt)}"
    said = cli("export", one_block(MAIN), "--dtype", "fp16", settings, "--output", "half").err
    files = [load_file(path) for path in Path("half").rglob("*.safetensors")]
    files += torch.load("half/model.pt", weights_only=True).values()
    assert len(files) == 5
    assert {tensor.dtype for tensors in files for tensor in tensors.values()} == {torch.float16}
    card = " ".join(Path("half/README.md").read_text().split())
    for part in ("[1000.0, 937.5, 833.33, 625.0]", "shift 5.0", "guidance 1.0", 'type "float16"'):
        assert part in card
    assert "know no Predictor" in said
    assert "know no Predictor" in card

    cli(
        "export",
        one_block("finetune"),
        settings,
        "--set=plugins.sampler.guidance=2",
        "--output",
        "guided",
    )
    lines = Path("guided/README.md").read_text().splitlines()
    assert [line for line in lines if "bad" in line] == [
        f"    negative prompt        {json.dumps(prompt)}"
    ]


def test_what_a_single_file_cannot_express_is_said(cli):
    sparse = "--set=plugins.vsa={}", "--set=plugins.predictor_v4.init=false"
    lossy = "--format", "comfy", "--allow-lossy"
    said = cli("export", one_block(MAIN), *sparse, *lossy, "--output", "mine").err
    for limit in ("is causal", "Predictor is left out", "to_gate_compress are left out"):
        assert limit in said
        assert limit in Path("mine/README.md").read_text()
    assert not any("gate" in name for name in load_file("mine/mine.safetensors"))


def test_values_beyond_float16_are_refused(cli):
    save_file({"proj_out.bias": torch.full((48,), 1e5)}, "large.safetensors")
    over = "--set=plugins.stored_weights.roles.student=large.safetensors"
    said = cli(
        "export", one_block("finetune"), over, "--dtype", "float16", "--output", "x", status=2
    ).err
    assert "proj_out.bias has values beyond float16's range" in said
    assert not Path("x").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--extract-lora", "4", "--format", "diffusers"], "needs --format comfy"),
        (["--no-base"], "goes with --adapter"),
        (["--format", "comfy", "--model-pt"], "goes with a whole diffusers pipeline"),
        (["--format", "comfy", "--adapter"], "--extract-lora makes one"),
    ],
)
def test_flags_that_do_not_go_together_are_named(cli, flags, cause):
    assert cause in cli("export", one_block("finetune"), *flags, "--output", "x", status=2).err


def test_python_exports_as_the_command_does(cli):
    export_model(one_block("finetune"), Path("mine"), "comfy", dtype="bfloat16")
    cli("export", one_block("finetune"), "--format=comfy", "--dtype=bf16", "--output", "theirs")
    assert identical(load_file("mine/mine.safetensors"), load_file("theirs/theirs.safetensors"))
    for options, cause in (
        ({"form": "comfi"}, "Did you mean 'comfy'"),
        ({"extract_rank": 4}, "goes with the form 'comfy_adapter'"),
        ({"form": "adapter", "model_pt": True}, "goes with a pipeline"),
    ):
        with pytest.raises(UsageError, match=cause):
            export_model("finetune", Path("x"), **options)
    assert not Path("x").exists()


def test_a_fine_tune_keeps_its_models_own_scheduler(cli, pipeline):
    tiny = f"plugins.wan={{model='{pipeline}', frames=5}}", "plugins.nano.enabled=false"
    four = "plugins.sampler.steps=4"
    cli(
        "export",
        one_block("finetune"),
        *(f"--set={each}" for each in (*tiny, four)),
        "--output",
        "mine",
    )
    own, exported = (
        DiffusionPipeline.from_pretrained(path).scheduler for path in (pipeline, "mine")
    )
    own.set_timesteps(50)
    exported.set_timesteps(50)
    assert type(exported) is type(own)
    assert torch.equal(exported.sigmas, own.sigmas)


def test_a_large_tensor_is_written_a_few_rows_at_a_time():
    values, asked = torch.randn(700, 1000), []
    lazy = LazyTensor(values.shape, values.dtype, lambda rows: asked.append(rows) or values[rows])
    write_tensors(Path("a.safetensors"), {"a": lazy}, {})
    assert torch.equal(load_file("a.safetensors")["a"], values)
    assert max(rows.stop - rows.start for rows in asked) < 300
