import pytest
import torch

from fvtrain.testing import check_resume, train_on_nano
from fvtrain_plugins import api

pytestmark = pytest.mark.slow
SETTINGS = {
    "recipe": "finetune",
    "overrides": ["plugins.flow_matching.enabled=false", "plugins.ema={decay=0.5, start=0}"],
}


def test_the_loss_and_its_gradient_are_the_papers(tmp_path):
    options = {"steps": 4, "shift": 1.0, "guidance": 2.0}
    run = train_on_nano("consistency", tmp_path, options, steps=2, **SETTINGS)
    (batch,) = run.batches(3)[-1]
    loss = run.plugins["consistency"].instance.student_loss(batch)["consistency_loss"]

    student, teacher = run.roles["student"].module, run.roles["teacher"].module
    clean, text = batch.data["latents"], batch.data["text"]
    sigma = 1 - batch.shared.at("consistency").integer(4) / 4
    now, later = (torch.full((4,), 1000 * each) for each in (sigma, sigma - 0.25))
    x = (1 - sigma) * clean + sigma * batch.normal("consistency", clean.shape[1:])
    with torch.no_grad(), run.get(api.EMA).applied(run):
        stepped = x - 0.25 * (2 * teacher(x, now, text) - teacher(x, now, 0 * text))
        target = stepped - (sigma - 0.25) * student(stepped, later, text)
    expected = (x - sigma * student(x, now, text) - target).square().mean()

    assert sigma > 0.25  # or the average would have no say
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(each, student.proj_out.weight) for each in (loss, expected))
    torch.testing.assert_close(ours, theirs)


def test_it_resumes_exactly(tmp_path):
    run = check_resume("consistency", tmp_path, steps=2, **SETTINGS)
    assert run.metrics["consistency_loss"] > 0
