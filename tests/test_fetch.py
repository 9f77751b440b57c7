"""`fetch` against a Hub on loopback, through the real client."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from fvtrain import Checkpoint, Location
from fvtrain_plugins.wan.files import save_self_forcing
from helpers import flags, identical, quick, read_log
from local_hub import serving
from tiny_pipeline import stock_transformer

SMALL, LARGE = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan-AI/Wan2.1-T2V-14B-Diffusers"
SELF_FORCING = "gdhe17/Self-Forcing"
TINY = quick(
    *("run={steps=1, global_batch=1, critic_updates=1}", "parallel={replicate=1, shard=1}"),
    "plugins.wan={frames=9, height=16, width=16}",
)


@pytest.fixture
def hub(monkeypatch, pipeline, tmp_path):
    root = tmp_path / "hub"
    for repository in (SMALL, LARGE, "lab/tiny"):
        shutil.copytree(pipeline, root / repository)
    (root / SELF_FORCING / "checkpoints").mkdir(parents=True)
    for seed, name in enumerate(("ode_init", "self_forcing_dmd"), 7):
        weights = {"generator": stock_transformer(seed).state_dict()}
        save_self_forcing(root / SELF_FORCING / f"checkpoints/{name}.pt", weights)
    (root / SELF_FORCING / "vidprom_filtered_extended.txt").write_text("a cat\na dog\n")
    with serving(root) as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


def downloaded(hub):
    files = (path for method, path in hub.requests if method == "GET" and "/resolve/" in path)
    return [path[1:].replace(f"/resolve/{'1' * 40}", "") for path in files]


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMALL, "lab/tiny"])
def test_after_one_fetch_nothing_asks_the_hub(cli, hub, model):
    recipe = ("wan/self_forcing_dmd", *flags([*TINY, f"plugins.wan.model={model}"]))
    assert "run `fvtrain fetch`" in cli("check", *recipe, status=2).err
    assert "to download" in cli("fetch", *recipe, "--dry-run").out
    assert not [name for name in downloaded(hub) if not name.endswith(".json")]

    said = cli("fetch", *recipe).out
    files = downloaded(hub)
    assert len(files) == len(set(files))
    assert {name for name in files if not name.endswith(".json")} == {
        f"{SELF_FORCING}/checkpoints/ode_init.pt",
        f"{SELF_FORCING}/vidprom_filtered_extended.txt",
        f"{LARGE}/transformer/diffusion_pytorch_model.safetensors",
        f"{model}/transformer/diffusion_pytorch_model.safetensors",
        f"{model}/vae/diffusion_pytorch_model.safetensors",
        f"{model}/text_encoder/model.safetensors",
    }
    total = sum((hub.root / name).stat().st_size for name in files)
    assert f"{total / 1000:,.1f} kB in all" in said

    hub.move_on()
    assert "of which 0 bytes to download" in cli("fetch", *recipe).out
    assert downloaded(hub) == files
    hub.requests.clear()
    cli("check", *recipe)
    cli(*recipe, "--set", "roles.student.lr=0", "--output", "run")
    cli("sample", "run", "--prompt", "a cat", "--output", "videos")
    cli("export", "run", "--output", "export")
    assert hub.requests == []
    assert identical(load_file("run/latest/student.safetensors"), stock_transformer(7).state_dict())


def test_with_no_network_fetch_passes_only_if_all_is_there(cli, hub, monkeypatch):
    cli("fetch", "wan/dmd", *flags(TINY))
    for listing in Path("cache").glob("*/trees"):  # as in a cache that was laid out by hand
        shutil.rmtree(listing)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    said = cli("fetch", "wan/dmd", *flags(TINY)).out
    assert "of which 0 bytes to download" in said
    assert f"{SMALL} is as it was last fetched, and may be out of date" in said
    assert "could not be fetched" in cli("fetch", "wan/self_forcing_dmd", status=2).err


def test_a_model_that_was_not_fetched_is_downloaded_as_it_always_was(cli, hub):
    Path("p.txt").write_text("a cat")
    recipe = ("wan/dmd", *flags([*TINY, "plugins.prompts.path=p.txt"]))
    assert (
        "not checked until `fvtrain fetch`"
        in cli("check", "wan/dmd", "--set", "plugins.prompts.path=p.txt").err
    )
    assert hub.requests == []
    cli(*recipe, "--set", "plugins.wan.model=lab/tiny", "--output", "run")
    assert read_log("run")[-1]["student_step"] == 1


@pytest.mark.slow
def test_what_an_earlier_stage_supplies_is_not_fetched(cli, hub):
    cli("fetch", "wan/dmd", *flags(TINY))
    cli("wan/dmd", *flags(TINY), "--output", "first")
    cli("fetch", "wan/self_forcing_dmd", *flags(TINY), "--from", "first")
    assert not any(name.endswith(".pt") for name in downloaded(hub))


def test_a_peft_adapter_on_the_hub_brings_its_alpha(cli, hub):
    config = LoraConfig(r=4, lora_alpha=32, target_modules=["to_q"])
    get_peft_model(stock_transformer(1), config).save_pretrained(hub.root / "lab/style")
    own = "plugins.stored_weights.roles.student=hf://lab/style/adapter_model.safetensors"
    cli("fetch", "wan/dmd", *flags([*TINY, own]))
    assert "(alpha / rank = 8)" in cli("wan/dmd", *flags([*TINY, own]), "--output", "run").err
    assert "0 bytes to download" in cli("fetch", "run").out


def test_an_adapter_on_the_hub_brings_the_model_under_it(cli, hub):
    name = "diffusion_model.blocks.0.self_attn.q"
    factors = {
        f"{name}.lora_A.weight": torch.ones(1, 24),
        f"{name}.lora_B.weight": torch.ones(24, 1),
    }
    save_file(factors, hub.root / "lab/tiny/lora.safetensors")
    own = "plugins.wan.roles.student.weights=hf://lab/tiny/lora.safetensors"
    cli("fetch", "wan/predictor_v4_stage1", "--set", own)
    assert f"{SMALL}/transformer/diffusion_pytorch_model.safetensors" in downloaded(hub)


def test_every_file_that_validation_names_is_fetched(cli, hub):
    files = {"path": "lab/tiny/held_out.txt", "decoder": "lab/tiny/decoder.safetensors"}
    for file in files.values():
        (hub.root / file).write_text("a cat")
    cli("fetch", "dmd", *flags(f"plugins.validation.{k}=hf://{v}" for k, v in files.items()))
    assert set(downloaded(hub)) == set(files.values())


PROMPTS = f"{SELF_FORCING}/vidprom_filtered_extended.txt"
ADAPTED = ("wan/dmd", *flags([*TINY, "plugins.wan.model=lab/tiny", "plugins.lora.rank=2"]))


def change_all(hub):
    """A commit with other prompts, and other weights in every part of the student's pipeline."""
    hub.move_on()
    (hub.root / PROMPTS).write_text("a fox\na hen\na cow\n")
    for path in (hub.root / "lab/tiny").rglob("*.safetensors"):
        save_file({name: 0.5 * t for name, t in load_file(path).items()}, path, {"format": "pt"})


@pytest.mark.slow
def test_a_run_keeps_its_commits_and_a_new_one_takes_the_newest(cli, hub):
    recipe = (*ADAPTED, "--set", "run.steps=3")
    cli("fetch", *recipe)
    cli(*recipe, "--output", "unbroken")
    cli(*recipe, "--output", "run", "--stop-after", "1")
    cli("sample", "unbroken", "--prompt", "a cat", "--output", "before")
    cli("export", "unbroken", "--adapter", "--output", "adapter")

    change_all(hub)
    assert "newer than the cache's 1111111" in cli("fetch", *recipe).out
    cli(*recipe, "--output", "run", "--resume", "--stop-after", "2")
    cli(*recipe, "--from", "unbroken", "--output", "later", "--stop-after", "1")
    assert Checkpoint.at(Path("later")).state["commits"] == {
        "lab/tiny": "1" * 40,  # which its adapters lie on
        SELF_FORCING: "2" * 40,
    }

    shutil.rmtree("cache")
    assert "run `fvtrain fetch`" in cli("resume", "run", status=2).err
    assert "(commit 1111111, which the run reads)" in cli("fetch", "run").out
    cli("fetch", *recipe)
    cli("resume", "run")
    assert identical(*(load_file(f"{r}/latest/student.safetensors") for r in ("run", "unbroken")))
    (video,) = Path("before").glob("*.mp4")
    for source in ("run", "adapter"):
        cli("sample", source, "--prompt", "a cat", "--output", f"{source}_videos")
        assert Path(f"{source}_videos", video.name).read_bytes() == video.read_bytes()


def test_an_update_is_taken_only_once_it_is_whole_and_keeps_what_other_recipes_need(cli, hub):
    def prompts(name):
        cli("check", "dmd", "--set", f"plugins.prompts.path=hf://{name}")
        return Location(f"hf://{name}").path.read_text()

    def fetch(name, *more, **status):
        return cli("fetch", "dmd", "--set", f"plugins.prompts.path=hf://{name}", *more, **status)

    other, new = f"{SELF_FORCING}/other.txt", f"{SELF_FORCING}/new.txt"
    (hub.root / other).write_text("an owl")
    fetch(PROMPTS), fetch(other)
    change_all(hub)
    (hub.root / new).write_text("an ant")
    fetch(PROMPTS, "--dry-run")
    hub.refusals[SELF_FORCING] = 403, {}
    fetch(PROMPTS, status=2)
    assert prompts(PROMPTS) == "a cat\na dog\n"
    hub.refusals.clear()
    noting = "huggingface_hub._snapshot_download._cache_commit_hash_for_specific_revision"
    with patch(noting, side_effect=OSError(28, "No space left on device")):
        assert "could not record" in fetch(PROMPTS, status=1).err
    fetch(PROMPTS), fetch(new)
    assert list(map(prompts, (PROMPTS, other, new))) == [
        "a fox\na hen\na cow\n",
        "an owl",
        "an ant",
    ]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated: ask for access at http://127.0.0.1"),
        (403, "GatedRepo", "is gated: ask for access at http://127.0.0.1"),
        (401, "RepoNotFound", "if it is private"),
        (403, "", "private or gated"),
    ],
)
@pytest.mark.parametrize("command", [["fetch"], []], ids=["fetch", "train"])
def test_a_closed_repository_is_named_with_the_way_in(cli, hub, command, status, code, message):
    hub.refusals["lab/tiny"] = status, {"X-Error-Code": code}
    said = cli(*command, *ADAPTED, status=2).err
    assert message in said
    assert "`hf auth login`" in said


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"plugins.prompts.path=hf://{SELF_FORCING}/absent.txt", "holds no absent.txt"),
        ("plugins.prompts.path=hf://lab/absent/p.txt", "'lab/absent' is no local folder"),
        ("plugins.prompts.path=hf://lab/tiny", "must read hf://OWNER/NAME/PATH"),
        ("plugins.wan.model=hf://lab/tiny/model.pt", "name it as `weights`"),
    ],
)
def test_mistakes_are_named(cli, hub, override, message):
    assert message in cli("fetch", "wan/dmd", "--set", override, status=2).err


def test_a_location_names_a_revision_a_dataset_and_any_file_name():
    download = Location("hf://datasets/lab/prompts@v2/all [new].txt").download
    assert (download.repository, download.kind, download.revision) == (
        "lab/prompts",
        "dataset",
        "v2",
    )
    assert download.patterns == ("all [[]new].txt",)


def test_nano_needs_nothing(cli):
    assert "needs nothing" in cli("fetch", "predictor_v4_joint").out
