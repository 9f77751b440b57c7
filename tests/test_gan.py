"""The GAN term against stock diffusers, and the dataset of the teacher's own videos."""

from copy import deepcopy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import avg_pool3d, softplus

from causal_oracle import gradient_error, stock_copy, velocity
from fvtrain import Random, UsageError, train_step
from fvtrain_plugins.data.columns import tensor_columns, unpack
from fvtrain_plugins.methods.gan.heads import AttentionHead, ConvolutionHead, pooled
from helpers import build, read_log, relative_error, train
from shallow import shallow

GAN, SHAPE = shallow("dmd_gan"), (12, 6, 4, 4)
OPTIONS = "plugins.gan={weight=0.7, head_weight=0.4, r1=0.3, r1_noise=0.2}"


def scored(model, head, noisy, timesteps, text):
    """The velocity, and the head's logits for the outputs of both blocks."""
    hidden = []
    hooks = [b.register_forward_hook(lambda _, __, out: hidden.append(out)) for b in model.blocks]
    result = velocity(model, noisy, timesteps, text)
    for hook in hooks:
        hook.remove()
    return result, head(*(each.unflatten(1, (6, 2, 2)).double() for each in hidden))


def draws(batch):
    share = (torch.tensor(batch.uniform("score.0")) * 1000).floor() / 1000
    timesteps = (400 * share / (1 - 0.6 * share)).clamp(20, 980)  # the recipe's shift is 0.4
    return timesteps, timesteps.view(-1, 1, 1, 1, 1) / 1000, batch.normal("score_noise", SHAPE)


def terms_of(run, hook, batch):
    terms = {name: term for result in run.call(hook, batch=batch) for name, term in result.items()}
    sum(terms.values()).backward()
    return {name: term.item() for name, term in terms.items()}


def oracles(run):
    critic, teacher = (stock_copy(run.roles[name].module) for name in ("critic", "teacher"))
    return critic, teacher, deepcopy(run.roles["gan_head"].module).double()


BACKBONES = [("teacher", "convolution"), ("critic", "attention")]


@pytest.mark.parametrize(("backbone", "design"), BACKBONES)
def test_the_critics_update_follows_the_formula(backbone, design):
    run = build(GAN, OPTIONS, f"plugins.gan={{backbone='{backbone}', head='{design}'}}")
    (critic, teacher, head), batch = oracles(run), run.batches(1)[0][0]
    found = terms_of(run, "critic_loss", batch)

    (timesteps, sigma, noise), text = draws(batch), batch.data["text"]
    fake, real = ((1 - sigma) * x + sigma * noise for x in (batch.sample, batch.data["latents"]))
    nudged = real + 0.2 * batch.normal("r1_noise", SHAPE)
    model = critic if backbone == "critic" else teacher
    of_fake, of_real, of_nudged = (
        scored(model, head, x, timesteps, text)[1] for x in (fake, real, nudged)
    )
    expected = {
        "critic_loss": (velocity(critic, fake, timesteps, text) - noise + batch.sample)
        .square()
        .mean(),
        "gan_head_loss": 0.4 * (softplus(of_fake).mean() + softplus(-of_real).mean()),
        "gan_r1": 0.3 * ((of_nudged - of_real) / 0.2).square().mean(),
    }
    sum(expected.values()).backward()
    assert found == pytest.approx({name: x.item() for name, x in expected.items()}, rel=2e-4)
    assert gradient_error(run.roles["gan_head"].module, head) < 2e-4
    assert gradient_error(run.roles["critic"].module, critic) < 2e-4
    assert all(each.grad is None for each in run.roles["teacher"].module.parameters())


@pytest.mark.parametrize(("backbone", "design"), BACKBONES)
def test_the_students_update_follows_the_formula(backbone, design):
    chosen = f"plugins.gan={{backbone='{backbone}', head='{design}', weight=50.0}}"
    run = build(GAN, chosen, "plugins.dmd.guidance=2.0")
    (critic, teacher, head), batch = oracles(run), run.batches(1)[-1][0]
    batch.sample.retain_grad()
    found = terms_of(run, "student_loss", batch)

    (timesteps, sigma, noise), text = draws(batch), batch.data["text"]
    x = batch.sample.detach().double().requires_grad_()
    noisy = (1 - sigma) * x + sigma * noise
    _, logits = scored(critic if backbone == "critic" else teacher, head, noisy, timesteps, text)
    gan = 50 * softplus(-logits).mean()
    with torch.no_grad():
        with_text, without = (velocity(teacher, noisy, timesteps, y) for y in (text, text * 0))
        real = noisy - sigma * (2 * with_text - without)
        fake = noisy - sigma * velocity(critic, noisy, timesteps, text)
        direction = (fake - real) / (x - real).abs().mean((1, 2, 3, 4), keepdim=True)
    assert found["gan_loss"] == pytest.approx(gan.item(), rel=1e-4)
    assert found["dmd_loss"] == pytest.approx(direction.square().mean().item() / 2, rel=1e-3)
    (of_gan,) = torch.autograd.grad(gan, x)
    assert relative_error(batch.sample.grad - direction / x.numel(), of_gan) < 1e-3


@pytest.mark.parametrize(("backbone", "more"), [("teacher", [2, 0]), ("critic", [0, 2])])
def test_only_the_real_videos_and_the_heads_update_take_further_passes(backbone, more):
    def calls(*overrides):
        run, seen = build(GAN, *overrides), []
        for name in ("teacher", "critic"):
            run.roles[name].module.register_forward_pre_hook(lambda *_, n=name: seen.append(n))
        train_step(run)
        return [seen.count("teacher"), seen.count("critic")]

    assert calls(f"plugins.gan.backbone={backbone}") == [1 + more[0], 3 + more[1]]


@pytest.mark.parametrize("head", [ConvolutionHead(2, 8, 16, [1, 4, 16]), AttentionHead(2, 8, 16)])
def test_a_videos_logits_are_its_own_and_depend_on_every_token(head):
    hidden = torch.randn(2, 3, 5, 3, 7, 8, generator=torch.Generator().manual_seed(0))
    hidden.requires_grad_()
    head(*hidden)[1].sum().backward()
    assert hidden.grad[:, 1].abs().sum(-1).min() > 0
    assert not hidden.grad[:, [0, 2]].any()


@pytest.mark.parametrize("scale", [1, 2, 4, 6])
def test_pooling_is_pytorchs_with_part_cells_at_the_edges(scale):
    volume = torch.randn(2, 3, 5, 7, 9, requires_grad=True)
    ours = pooled(volume, scale)
    theirs = avg_pool3d(volume, (min(scale, 5), scale, scale), ceil_mode=True)
    direction = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, volume, direction) for y in (ours, theirs)))


def test_mistakes_are_named():
    with pytest.raises(UsageError, match=r"plugins\.gan\.layers: must rise, and stay below 2"):
        build(GAN, "plugins.gan.layers=[2]")
    with pytest.raises(UsageError, match=r"teacher-videos.* needs 'latents'"):
        build(GAN, "plugins.nano_videos.enabled=false", "plugins.prompts.enabled=true")


def stored_latents(folder):
    files = sorted(Path(folder).rglob("*.parquet"))
    rows = [row for file in files for row in pq.read_table(file).to_pylist()]
    columns = tensor_columns("vae_latent")
    return {(r["caption"], r["id"]): unpack(*(r[name] for name in columns)) for r in rows}


def test_the_teachers_videos_are_its_samples_and_train_the_gan_term(cli, pipeline):
    """With Wan's VAE, whose stored latents are not those that a denoiser sees."""
    Path("prompts.txt").write_text("a cat\na dog\n")
    Path("tiny.toml").write_text(
        f"extends = 'dmd'\nplugins.nano.enabled = false\nplugins.prompts.enabled = false\n"
        f"plugins.wan = {{model = '{pipeline}', frames = 5}}\nplugins.parquet.path = 'data'\n"
        "plugins.gan = {layers = [2], channels = 16}\n"
    )
    command = "teacher-videos", "tiny.toml", "--prompts", "prompts.txt", "--output", "data"
    flags = "--samples-per-prompt", 2, "--steps", 2, "--shift", 1, "--guidance", 1
    assert "4 samples" in cli(*command, *flags).out
    made = stored_latents("data")

    run = build("tiny.toml")
    codec, teacher = run.services["family"].codec, stock_copy(run.roles["teacher"].module)
    x = Random("sample", "dataset.0.1", 1).at("noise.0").normal((4, 2, 2, 2))[None]
    for timestep in (1000, 500):
        x = x - velocity(teacher, x, [timestep], codec.encode_text(["a dog"])) / 2
    assert relative_error(codec.normalise(made["a dog", "1_1"][None]), x) < 1e-4
    train("tiny.toml", "out", "run.steps=1")
    assert read_log("out")[-1]["gan_head_step"] == 2

    for lost in Path("data").rglob("data_chunk_1.*"):
        lost.unlink()
    cli(*command, *flags)
    assert all(torch.equal(video, made[key]) for key, video in stored_latents("data").items())
    assert len(stored_latents("data")) == 4
    assert "another seed" in cli(*command, *flags, "--seed", 1, status=2).err
    assert "--steps" in cli(*command, "--steps", 0, status=2).err
