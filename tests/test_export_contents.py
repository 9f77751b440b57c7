"""What may never be in an export: a private path, or a value that is not finite."""

import json
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fvtrain_plugins.exporting.paths import public_name
from fvtrain_plugins.wan.keys import to_diffusers
from helpers import MAIN, identical, train
from shallow import FOLDER, one_block
from test_export_cards import CAUSAL, FORMS, LAYER, WEIGHTS, code_of, recipe

pytestmark = pytest.mark.slow
SECRET = "alice's secret project"
PLUGIN = """
from pathlib import Path

import torch

import fvtrain
from fvtrain_plugins import api


class Tint:
    kind = "model"

    class Options(fvtrain.Options):
        table: Path

    def __init__(self, options):
        self.table = options.table
        assert self.table.read_text() == "blue"

    @api.on_export.impl
    def on_export(self, export):
        header = {"source": f"{self.table}, line 1"}
        fvtrain.write_tensors(export.folder / "tint.safetensors", {"a": torch.ones(2)}, header)
        export.say(f"the tint of {self.table} is not applied")
"""


def files_that_hold(*texts):
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert files
    return [path for path in files if any(str(x).encode() in path.read_bytes() for x in texts)]


@pytest.mark.parametrize("form", FORMS)
def test_no_byte_names_a_private_folder(cli, pipeline, tmp_path, form):
    base = Path(shutil.copytree(pipeline, tmp_path / SECRET / "base"))
    for config in base.glob("*/*config.json"):  # as saving a loaded pipeline leaves them
        origin = {"_name_or_path": f"{SECRET}/earlier"}
        config.write_text(json.dumps(json.loads(config.read_text()) | origin))
    (base / "vae/.downloaded").write_text(str(base))
    Path(SECRET, "tint.py").write_text(PLUGIN)
    Path(SECRET, "table.txt").write_text("blue")
    tint = f'plugins.tint={{plugin_file="{SECRET}/tint.py:Tint", table="{SECRET}/table.txt"}}'

    cli("export", *recipe(base, CAUSAL, tint), *FORMS[form], "--output", "out")
    assert files_that_hold("secret", tmp_path) == []
    card = Path("out/README.md").read_text()
    assert '"base"' in card
    if form == "pipeline":
        shutil.copy(Path(SECRET, "tint.py"), "out")
        shutil.rmtree(SECRET)
        (command,), _ = code_of(card)
        with chdir("out"):
            cli(*shlex.split(command)[1:])


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
        ("/home/a/hub/models--Wan-AI--Wan2.1/snapshots/0f3a", "Wan-AI/Wan2.1"),
        ("/a/b with c/base with /d/e.pt with hf://f/g/h.pt", "base with e.pt with hf://f/g/h.pt"),
    ],
)
def test_a_base_keeps_its_public_name(location, name):
    assert public_name(location) == name


def test_a_trained_predictor_names_no_folder_and_model_pt_holds_the_exported_student(cli, tmp_path):
    small = "run={steps=2, global_batch=1, critic_updates=1}", "plugins.ema={start=0, decay=0.5}"
    saved = train(one_block(MAIN), f"{SECRET}/run", *small).directory / "latest"
    raw, ema = (load_file(saved / f"{name}.safetensors") for name in ("student", "student_ema"))
    assert not identical(raw, ema)
    for flags, exported in (([], ema), (["--raw"], raw)):
        shutil.rmtree("out", ignore_errors=True)
        cli("export", saved.parent, *flags, "--output", "out")
        assert Path("out/predictor.safetensors").exists()
        assert files_that_hold("secret", tmp_path, FOLDER.name) == []
        models = torch.load("out/model.pt", weights_only=True)
        for key, expected in (("generator", raw), ("generator_ema", exported)):
            assert identical({to_diffusers(n): x for n, x in models[key].items()}, expected)
    name = "model.head.head.weight"
    assert models["generator"][name].data_ptr() == models["generator_ema"][name].data_ptr()


def spoil(path, name, value):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[-1] = value
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_that_is_not_finite_is_refused(cli, pipeline, form):
    source = recipe(pipeline)
    spoil("lora.safetensors", f"{LAYER}.lora_A.weight", torch.nan)
    said = cli("export", *source, *FORMS[form], "--output", "out", status=2).err
    assert "blocks.0." in said and "lora.safetensors" in said and "NaN" in said
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("file", "name"),
    [(WEIGHTS, "proj_out.bias"), ("vae/diffusion_pytorch_model.safetensors", "quant_conv.bias")],
)
def test_a_base_that_is_not_finite_is_refused(cli, pipeline, file, name):
    base = Path(shutil.copytree(pipeline, "base")).resolve()
    spoil(base / file, name, torch.inf)
    assert name in cli("export", *recipe(base), "--adapter", "--output", "out", status=2).err
    assert not Path("out").exists()
