"""Every tool on a tiny random stock pipeline, which is also the oracle."""

import json
import multiprocessing
import os
import shutil
import socket
import string
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from diffusers import (
    AutoencoderKLLTXVideo,
    FlowMatchEulerDiscreteScheduler,
    LTXPipeline,
    LTXVideoTransformer3DModel,
)
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from transformers import T5Config, T5EncoderModel, T5Tokenizer

import fvtrain
from fvtrain.cli import main
from fvtrain_plugins import api

pytestmark = pytest.mark.slow
FINETUNE, DMD = (str(Path(__file__).parents[1] / f"{name}.toml") for name in ("finetune", "dmd"))
SIZE = {"num_frames": 5, "height": 32, "width": 64}
LORA = "plugins.lora={rank=2, alpha=4, roles=['student', 'critic'], share_base=true}"


def save_pipeline(folder):
    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, ","]
    text = T5Config(vocab_size=len(pieces), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    halvings = (True, True, False, False)
    vae = AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        spatio_temporal_scaling=halvings,
        decoder_spatio_temporal_scaling=halvings,
        patch_size=2,
        scaling_factor=0.7,
    )
    vae.latents_mean.normal_()
    vae.latents_std.uniform_(0.5, 2)
    transformer = LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        cross_attention_dim=16,
        num_layers=6,
        caption_channels=16,
    )
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    LTXPipeline(scheduler, vae, T5EncoderModel(text), tokenizer, transformer).save_pretrained(
        folder
    )


def clip(seed):
    return np.random.default_rng(seed).integers(0, 256, (5, 32, 64, 3), dtype=np.uint8)


def write_clip(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate=25, options={"crf": "0"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = 32, 64, "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


class Lab:
    """A folder with the model, clips and prompts, and the recipes' settings for them."""

    def __init__(self, folder):
        self.folder, self.model = folder, folder / "model"
        save_pipeline(self.model)
        (folder / "clips").mkdir()
        for number, word in enumerate(["one", "a second", "third", "the last"]):
            write_clip(folder / "clips" / f"{number}.mp4", clip(number))
            (folder / "clips" / f"{number}.txt").write_text(word)
        (folder / "prompts.txt").write_text("a cat\nthe dog runs\n")
        self.run("preprocess", folder / "clips", "--recipe", FINETUNE, "--output", folder / "data")

    def settings(self, recipe):
        data = f"parquet.path={self.folder}/data"
        if recipe == DMD:
            data = f"prompts.path={self.folder}/prompts.txt"
        return [
            f"plugins.ltx={{model='{self.model}', frames=5, height=32, width=64}}",
            "run={steps=2, global_batch=2, log_every=1, device='cpu'}",
            f"run.critic_updates={int(recipe == DMD)}",
            "roles.student.lr=0.01",
            "plugins.sampler={steps=3, solver='euler'}",
            f"plugins.{data}",
        ]

    def command(self, *arguments, settings=()):
        recipes = [argument for argument in arguments if argument in (FINETUNE, DMD)]
        overrides = [*(self.settings(recipes[0]) if recipes else ()), *settings]
        return [*map(str, arguments), *(f"--set={override}" for override in overrides)]

    def run(self, *arguments, settings=(), status=0):
        assert main(self.command(*arguments, settings=settings)) == status

    def loaded(self, recipe, *settings):
        run = fvtrain.Run(fvtrain.load_recipe(recipe, [*self.settings(recipe), *settings]))
        run.call("setup")
        return run


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


def _main_in_child(command, environment, output):
    os.environ.update(environment)
    with output.open("w") as file, redirect_stdout(file):
        sys.exit(main(command))


def in_processes(command, environments, folder):
    """Run a command in a process for each environment. Return what the first one printed."""
    context = multiprocessing.get_context("forkserver")  # which need not import torch each time
    children = [
        context.Process(target=_main_in_child, args=(command, environment, folder / f"{n}.out"))
        for n, environment in enumerate(environments)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(600)
        child.kill()
    assert [child.exitcode for child in children] == [0] * len(children)
    return (folder / "0.out").read_text()


def close(actual, expected, tolerance=1e-4):
    return (actual - expected).norm() <= tolerance * expected.norm()


@torch.no_grad()
def assert_samples_as_stock(run, pipeline):
    """The same pixels from the same noise, each side with its own text encoder and VAE."""
    sampling, codec = api.sampler_of(run), api.family_of(run).codec
    noise = fvtrain.Random("noise").normal((1, *api.family_of(run).latent_shape))
    latents = sampling.sampler.generate(
        codec.encode_text(["a cat"]), lambda _: noise, "FFF", negative=sampling.negative
    )
    expected = pipeline(
        "a cat",
        codec.negative_prompt,
        latents=noise.flatten(2).mT,
        num_inference_steps=3,
        guidance_scale=sampling.sampler.guidance,
        output_type="pt",
        **SIZE,
    ).frames
    assert close((codec.decode(latents).clamp(-1, 1).transpose(1, 2) + 1) / 2, expected)


def test_preprocessed_latents_are_the_stock_ones(lab):
    stock = LTXPipeline.from_pretrained(lab.model)
    row = pq.read_table(sorted((lab.folder / "data").rglob("*.parquet"))).to_pylist()[1]
    stored = torch.tensor(np.frombuffer(row["vae_latent_bytes"], "float32")).view(1, 4, 2, 4, 8)
    pixels = torch.from_numpy(clip(1)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    expected = stock.vae.encode(pixels).latent_dist.mean
    assert close(stored, expected) and row["text_embedding_shape"] == [len("▁a▁second") + 1, 16]
    expected = stock._normalize_latents(
        expected, stock.vae.latents_mean, stock.vae.latents_std, 0.7
    )
    assert close(api.family_of(lab.loaded(FINETUNE)).codec.normalise(stored), expected)


def test_hidden_states_are_the_stock_blocks(lab):
    stock, kept = LTXVideoTransformer3DModel.from_pretrained(lab.model / "transformer"), []
    stock.transformer_blocks[2].register_forward_hook(lambda *call: kept.append(call[2]))
    latents, text, timesteps = torch.randn(1, 4, 2, 2, 3), torch.randn(1, 3, 16), torch.ones(1)
    stock(latents.flatten(2).mT, text, timesteps, torch.ones(1, 3), 2, 2, 3, (4 / 25, 8, 8))
    expert = api.sampler_of(lab.loaded(FINETUNE)).student.at(1)
    assert close(expert.features(latents, timesteps, text, [2])[0].flatten(1, 3), kept[0])


@pytest.mark.parametrize(
    ("recipe", "settings"), [(FINETUNE, []), (DMD, []), (DMD, [LORA])], ids=["flow", "dmd", "lora"]
)
def test_what_is_trained_samples_alike_in_the_stock_pipeline(lab, tmp_path, recipe, settings):
    run, export = tmp_path / "run", tmp_path / "export"
    lab.run(recipe, "--output", run, settings=settings)
    lab.run("export", run, "--output", export)
    lab.run("sample", run, "--prompt", "a cat", "--output", tmp_path / "videos")
    with av.open(str(tmp_path / "videos" / "00000.mp4")) as video:
        assert len(list(video.decode(video=0))) == 5

    name = "transformer_blocks.0.attn1.to_q.weight"
    file = "transformer/diffusion_pytorch_model.safetensors"
    assert not close(load_file(export / file)[name], load_file(lab.model / file)[name])
    pipeline = LTXPipeline.from_pretrained(export)
    for start in (run, export):
        started = f"plugins.stored_weights.runs=['{start}']"
        own = settings if start == run else []
        assert_samples_as_stock(lab.loaded(recipe, *own, started), pipeline)
    if settings:
        lab.run("export", run, "--adapter", "--output", tmp_path / "adapter")
        pipeline = LTXPipeline.from_pretrained(tmp_path / "adapter")
        pipeline.load_lora_weights(
            tmp_path / "adapter", weight_name="pytorch_lora_weights.safetensors"
        )
        assert_samples_as_stock(lab.loaded(recipe, started), pipeline)


@pytest.mark.parametrize(
    ("flags", "steps", "visited"),
    [
        ([], "3", [1000, 800, 500]),
        ([], "[1000, 900, 200]", [1000, 947.368, 333.333]),
        (["--adapter", "--no-base"], "[1000, 900, 200]", [1000, 947.368, 333.333]),
    ],
)
def test_a_cards_lines_visit_the_trained_timesteps(
    lab, tmp_path, monkeypatch, flags, steps, visited
):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    layer, lora = "transformer_blocks.0.attn1.to_q", tmp_path / "lora.safetensors"
    shapes = {f"{layer}.lora_A.weight": (2, 16), f"{layer}.lora_B.weight": (16, 2)}
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, lora)
    settings = [
        f"plugins.sampler={{steps={steps}, shift=2.0, solver='renoise'}}",
        "plugins.lora={rank=2, targets=['to_q']}",
        f"plugins.stored_weights.roles.student={lora}",
        f"plugins.ltx={{model='{lab.model}', frames=5, height=32, width=64, fps=12}}",
    ]
    overrides = [f"--set={setting}" for setting in settings]
    assert main(["export", DMD, *flags, *overrides, "--output", str(tmp_path / "out")]) == 0
    monkeypatch.chdir(tmp_path / "out")
    card = Path("README.md").read_text()
    assert "frame_rate=12.0" in card and str(lab.folder) not in card
    section = card.partition("### diffusers")[2].partition("###")[0]
    code = "\n".join(line for line in section.splitlines() if line.startswith("    "))
    names = {"pipe": LTXPipeline.from_pretrained(lab.model)} if flags else {}
    exec(textwrap.dedent(code), names)
    scheduler = names["pipe"].scheduler
    assert scheduler.timesteps.tolist() == pytest.approx(visited, abs=0.01)
    assert scheduler.config.stochastic_sampling
    assert [frame.size for frame in names["video"]] == [(64, 32)] * 5


def test_two_ranks_with_recomputation_give_one_ranks_plain_run(lab, tmp_path):
    plain = [LORA, "roles.student.recompute_every=0", "roles.critic.recompute_every=0"]
    lab.run(DMD, "--output", tmp_path / "one", settings=plain)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = lab.command(DMD, "--output", tmp_path / "two", settings=[LORA])
    in_processes(command, [job | {"RANK": rank} for rank in "01"], tmp_path)
    one, two = (
        json.loads((tmp_path / name / "train_log.jsonl").read_text().splitlines()[-1])
        for name in ("one", "two")
    )
    for name in ("dmd_loss", "critic_loss", "student_grad_norm", "critic_grad_norm"):
        assert two[name] == pytest.approx(one[name], rel=1e-3) and one[name] > 0


def test_a_streamed_fp8_base_gives_a_resident_ones_weights(lab, tmp_path):
    for name, is_on in (("resident", "false"), ("streamed", "true")):
        savings = (
            f"roles.student={{stream={is_on}, offload_activations={is_on}, recompute_every=1}}"
        )
        settings = [LORA, "precision.frozen=float8", savings]
        lab.run(DMD, "--output", tmp_path / name, settings=settings)
    resident, streamed = (
        load_file(tmp_path / name / "latest/student.safetensors")
        for name in ("resident", "streamed")
    )
    torch.testing.assert_close(streamed, resident, rtol=0, atol=0)


def test_the_plan_has_a_real_steps_flops(lab, tmp_path):
    settings = ["roles.student.recompute_every=0"]
    command = lab.command("plan", FINETUNE, "--gpus=1", "--json", settings=settings)
    plan, aten = json.loads(in_processes(command, [{}], tmp_path)), torch.ops.aten
    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda gradient, q, k, v, *_, **__: 2 * sdpa_flop_count(q, k, v)
        ),
    }
    run = lab.loaded(FINETUNE, *settings, "precision.compute=bfloat16")
    with FlopCounterMode(display=False, custom_mapping=attention) as counter:
        fvtrain.train_step(run)
    assert plan["fits"] and plan["text_encoder_gib"] > 0
    assert plan["tflop_per_step_per_sample"] == pytest.approx(
        counter.get_total_flops() / 2e12, 1e-3
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("plugins.sampler.chunk_frames=1", "the model family 'ltx' has no causal rollout"),
        ("plugins.vsa={}", "plugins.vsa does not work with the model family 'ltx'"),
        ("parallel.sequence=2", "'ltx' cannot split a sample's tokens"),
        ("plugins.lora.targets=['ffn.net.2']", "Did you mean 'ff.net.2'"),
        ("plugins.ltx.height=20", "must be a multiple of 8"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(lab, capsys, setting, message):
    lab.run("check", DMD, settings=[setting], status=2)
    assert message in capsys.readouterr().err


def test_the_model_is_told_its_datas_rate_and_knows_its_encoder(lab, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preprocess = ("preprocess", lab.folder / "clips", "--recipe", FINETUNE, "--output", "fast")
    lab.run(*preprocess, "--fps", 50)
    fast = "plugins.parquet.path=fast"
    lab.run(FINETUNE, "--output", "run", settings=[fast])
    lab.run("export", "run", "--output", "export")
    assert "frame_rate=50" in Path("export/README.md").read_text()

    shutil.copytree(lab.model, "other")
    (path,) = Path("other/text_encoder").glob("*.safetensors")
    save_file({name: tensor * 2 for name, tensor in load_file(path).items()}, path)
    lab.run(FINETUNE, "--output", "next", settings=[fast, "plugins.ltx.model=./other"], status=2)
    assert "other_encoders" in capsys.readouterr().err


def test_controls_start_as_no_change_and_are_learned_and_sampled(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(lab.folder / "clips", "clips")
    views = np.tile(np.eye(4), (5, 1, 1))
    views[:, 0, 3] = np.arange(5)
    for number in range(4):
        np.save(f"clips/{number}_actions.npy", np.eye(5, 4))
        np.savez(f"clips/{number}_camera.npz", viewmats=views, Ks=np.eye(3))
        write_clip(f"clips/{number}_control.mp4", clip(9 - number))
    plugins = [f"plugins.{name}={{}}" for name in ("actions", "camera", "control_video")]
    files = {"actions": "npy", "camera": "npz", "control": "mp4"}
    controls = {name: f"clips/0_{name}.{suffix}" for name, suffix in files.items()}
    model = [each for each in lab.settings(FINETUNE) if "ltx" in each or "sampler" in each]

    def video(source, overrides=(), **given):
        loaded = fvtrain.load(source, overrides=overrides)
        return loaded.generate("a cat", controls=given, latents=True)

    untrained = video(FINETUNE, model + plugins, **controls)
    assert torch.allclose(untrained, video(FINETUNE, model), atol=1e-5)
    lab.run("preprocess", "clips", "--recipe", FINETUNE, "--output", "data", settings=plugins)
    training = [*plugins, "plugins.parquet.path=data", "roles.student.recompute_every=1"]
    lab.run(FINETUNE, "--output", "run", settings=[*training, "plugins.lora.rank=2"])
    lab.run("export", "run", "--output", "export")
    trained = video("run", **controls)
    assert torch.allclose(video("export", **controls), trained, atol=1e-5)
    others = {
        "actions": np.zeros((5, 4)),
        "camera": {"viewmats": views[::-1].copy(), "Ks": np.eye(3)},
        "control": "clips/1_control.mp4",
    }
    for name, other in others.items():
        assert (video("run", **controls | {name: other}) - trained).abs().max() > 1e-4, name

    # The second attention sees the cameras only against each other.
    module, results = fvtrain.load("run").modules["student"], []
    inputs = torch.randn(1, 4, 2, 2, 2), torch.tensor([500.0]), torch.ones(1, 3, 16)
    fixed = {"actions": torch.ones(1, 16, 2, 1, 1), "control": inputs[0]}
    matrices = torch.eye(4) + torch.randn(2, 4, 4) / 8
    for moved in (matrices, matrices @ (torch.eye(4) + torch.randn(4, 4) / 8)):
        values = torch.cat([moved.flatten(1), moved.inverse().flatten(1)], 1).T
        results.append(module(*inputs, **fixed, camera=values[None, :, :, None, None]))
    assert torch.allclose(*results, atol=1e-5)
