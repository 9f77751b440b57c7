"""The product's own loaders, sampler and losses against vectors recorded from Self-Forcing."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from fvtrain import Batch, Options, Recipe, Run, hookimpl
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.wan.keys import to_diffusers
from helpers import relative_error

pytestmark = pytest.mark.reference
FOLDER = Path(
    os.environ.get("FVTRAIN_REFERENCE_DIR") or Path(__file__).parent / "reference"
).resolve()
ROLES = {"student": "generator", "critic": "critic", "teacher": "teacher"}


def read(name):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        config = json.loads(file.metadata()["info"])["config"]
    return load_file(FOLDER / f"{name}.safetensors"), config


def ours(latents):
    return latents.transpose(-4, -3)


class Recorded:
    """Stands in for the text encoder, the VAE and the data, with one file's tensors."""

    provides, fields, stride, negative_prompt = ("codec", "data"), ("text",), (1, 1, 1), ""

    class Options(Options):
        name: str

    def __init__(self, options):
        self.tensors, config = read(options.name)
        self.channels, self.text_shape = (
            config["channels"],
            (config["text_len"], config["text_dim"]),
        )

    def encode_text(self, prompts):
        return self.tensors.get("uncond_text", self.tensors["text"])[:1]

    @hookimpl
    def load_data(self):
        return {"text": self.tensors["text"]}


def recorded_run(name, monkeypatch, **rollout):
    tensors, config = read(name)
    sources = {}
    for role, file in ROLES.items():
        Path(role).mkdir()
        Path(role, "config.json").write_text(json.dumps(read(file)[1]["diffusers"]))
        sources[role] = {"model": role, "weights": str(FOLDER / f"{file}.safetensors")}
    sampler = {
        "steps": config["step_list"],
        "shift": config["shift"],
        "chunk_frames": config["frames_per_chunk"],
    }
    if config.get("local_attn_size", -1) > 0:
        sampler |= {"window": config["local_attn_size"], "sink": config["sink_size"]}
    plugins = {
        "recorded": {"plugin_file": f"{__file__}:Recorded", "name": name},
        "wan": {"model": "student", "roles": sources}
        | {k: config[k] for k in ("frames", "height", "width")},
        "sampler": sampler,
        "rollout": {"exit_step": config.get("exit_step", 0), **rollout},
        "dmd": {"guidance": config.get("guidance_scale", 4.0), "shift": config["shift"]},
    }
    recipe = Recipe(name)
    recipe.merge(
        {"run": {"global_batch": config["batch"], "critic_updates": 1}, "plugins": plugins},
        name,
        Path.cwd(),
    )
    run = Run(recipe)
    run.call("setup")

    def normal(batch, purpose, shape):
        step = int(purpose.partition(".")[2] or 0)
        if not step:
            return ours(tensors[purpose.partition(".")[0]])
        return torch.cat(list(ours(tensors["renoise"][:, step - 1])), dim=2)

    monkeypatch.setattr(Batch, "normal", normal)
    monkeypatch.setattr(
        Batch, "uniform", lambda batch, purpose: ((tensors["u"] + 0.5) / 1000).tolist()
    )
    return run, tensors, config


def assert_matches(actual, expected):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= 1e-4


def assert_gradients_match(role, tensors, config, prefix="grad"):
    gradients = {name: parameter.grad for name, parameter in role.parameters.items()}
    stored = [name for name in tensors if name.startswith(f"{prefix}.")]
    assert stored
    for name in stored:
        assert_matches(gradients[to_diffusers(name.removeprefix(f"{prefix}."))], tensors[name])
    norms = torch.stack([gradients[to_diffusers(name)].norm() for name in config["param_order"]])
    assert len(norms) == len(gradients)
    assert_matches(norms, tensors[f"{prefix}_norms"])


@pytest.mark.parametrize("role", ["teacher", "critic"])
def test_forward(role, monkeypatch):
    run, tensors, _ = recorded_run("forward", monkeypatch)
    velocity = run.roles[role].module(ours(tensors["x"]), tensors["timestep"], tensors["text"])
    assert_matches(velocity, ours(tensors[f"{role}_velocity"]))


@pytest.mark.parametrize("name", ["rollout", "rollout_window_sink"])
def test_rollout(name, monkeypatch):
    run, tensors, config = recorded_run(name, monkeypatch)
    sampler, batch, estimates = sampler_of(run).sampler, run.batches(1)[0][0], []
    assert sampler.timesteps == pytest.approx(config["timesteps"])
    with torch.no_grad():
        latents = sampler.generate(
            tensors["text"],
            lambda purpose: batch.normal(purpose, ()),
            sampler.default_schedule,
            observe=lambda step, x0: estimates.append(x0),
        )
    assert_matches(torch.stack(estimates), ours(tensors["step_x0"]).flatten(0, 1))
    assert_matches(latents, ours(tensors["latents"]))


@pytest.mark.parametrize("name", ["dmd_loss", "dmd_loss_edge"])
def test_dmd_loss(name, monkeypatch):
    run, tensors, _ = recorded_run(name, monkeypatch)
    batch = run.batches(1)[-1][0]
    batch.sample = ours(tensors["latents"]).clone().requires_grad_()
    (terms,) = run.call("student_loss", batch=batch)
    terms["dmd_loss"].backward()
    assert_matches(terms["dmd_loss"], tensors["loss"])
    assert_matches(batch.sample.grad, ours(tensors["latents_grad"]))


@pytest.mark.parametrize("name", ["critic_loss", "critic_loss_edge"])
def test_critic_loss(name, monkeypatch):
    run, tensors, config = recorded_run(name, monkeypatch)
    batch = run.batches(1)[0][0]
    batch.sample = ours(tensors["latents"])
    (terms,) = run.call("critic_loss", batch=batch)
    terms["critic_loss"].backward()
    assert_matches(terms["critic_loss"], tensors["loss"])
    assert_gradients_match(run.roles["critic"], tensors, config)


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("name", ["generator_update", "generator_update_exit0"])
def test_generator_update(name, history, monkeypatch):
    run, tensors, config = recorded_run(name, monkeypatch, history_gradient=history)
    batch = run.batches(1)[-1][0]
    (terms,) = run.call("student_loss", batch=batch)
    terms["dmd_loss"].backward()
    assert_matches(batch.sample, ours(tensors["latents"]))
    assert_matches(terms["dmd_loss"], tensors["loss"])
    assert_gradients_match(
        run.roles["student"], tensors, config, "history_grad" if history else "grad"
    )
