import pytest
import torch

from fvtrain.testing import check_resume, train_on_nano

pytestmark = pytest.mark.slow
SETTINGS = {
    "recipe": "dmd",
    "overrides": [
        "plugins.prompts.enabled=false",
        "plugins.nano_videos={}",
        "plugins.rollout.exit_step=1",
    ],
}


def test_the_losses_and_the_students_gradient_are_the_papers(tmp_path):
    run = train_on_nano("hidden_gan", tmp_path, {"layers": [1], "weight": 0.5}, steps=1, **SETTINGS)
    gan, teacher = run.plugins["hidden_gan"].instance, run.roles["teacher"].module
    (batch,) = run.batches(2)[-1]
    losses = gan.student_loss(batch) | gan.critic_loss(batch)

    def probability_of_real(clean):
        sigma, kept = torch.tensor(batch.uniform("gan.0")), []
        noise = batch.normal("gan_noise", clean.shape[1:])
        with teacher.blocks[1].register_forward_hook(lambda *call: kept.append(call[2][0])):
            teacher(clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1)), 1000 * sigma, batch.data["text"])
        return run.roles["head"].module(kept[0].mean(1)).sigmoid()

    fake, real = probability_of_real(batch.sample), probability_of_real(batch.data["latents"])
    torch.testing.assert_close(losses["head_loss"], -(real.log() + (1 - fake).log()).mean())
    expected, weight = -0.5 * fake.log().mean(), run.roles["student"].parameters["proj_out.weight"]
    torch.testing.assert_close(losses["gan_loss"], expected)
    ours, theirs = (
        torch.autograd.grad(each, weight, retain_graph=True)[0]
        for each in (losses["gan_loss"], expected)
    )
    assert ours.any() and (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_on_the_critic_each_role_has_its_own_updates_and_it_resumes(tmp_path):
    options = {"layers": [0, 2], "backbone": "critic"}
    metrics = check_resume("hidden_gan", tmp_path, options, steps=2, **SETTINGS).metrics
    assert [metrics[f"{role}_step"] for role in ("student", "critic", "head")] == [2, 4, 4]
