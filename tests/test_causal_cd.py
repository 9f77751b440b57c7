"""Consistency distillation and ODE regression from a causal teacher, against stock diffusers."""

from itertools import pairwise

import pytest
import torch

from causal_oracle import gradient_error, stock_copy, teacher_forced, velocity
from fvtrain import UsageError
from fvtrain_plugins.api import EMA, sampler_of
from helpers import assert_same_run, build, identical, saved_weights, train
from shallow import shallow

CD, SHAPE = shallow("causal_cd"), (12, 6, 4, 4)


def warped(share):
    return 5 * share / (1 + 4 * share)


def shake(module, seed):
    """So that a mix-up of student, average and teacher shows."""
    torch.manual_seed(seed)
    for parameter in module.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)


def loss_with_gradient(run, name):
    batch = run.batches(1)[0][0]
    (terms,) = run.call("student_loss", batch=batch)
    terms[name].backward()
    return batch, terms[name].item()


@pytest.mark.parametrize(("causal", "last_step"), [(True, True), (True, False), (False, True)])
def test_the_loss_and_its_gradient_follow_the_formula(causal, last_step):
    options = f"plugins.causal_cd={{steps=3, guidance=3.0, last_step={str(last_step).lower()}}}"
    run = build(
        CD, options, "run.global_batch=8", *([] if causal else ["!plugins.sampler.chunk_frames"])
    )
    own = run.roles["student"].module
    averaged = run.get(EMA).model_of(sampler_of(run).student).experts[0].role.module
    shake(own, 0)
    shake(averaged, 1)
    teaching = run.roles["causal_teacher" if causal else "teacher"].module
    student, average, teacher = map(stock_copy, (own, averaged, teaching))
    batch, loss = loss_with_gradient(run, "consistency_loss")
    clean, text = batch.data["latents"], batch.data["text"]

    def v(model, x, sigma, text):
        if causal:
            return teacher_forced(model, x, 1000 * sigma.flatten(), text, clean, chunk=2)
        return velocity(model, x, 1000 * sigma.flatten(), text)

    intervals = 3 if last_step else 2
    index = intervals - 1 - (torch.tensor(batch.uniform("timestep.0")) * intervals).floor()
    assert len(index.unique()) == intervals
    now, later = (warped(1 - i / 3).view(-1, 1, 1, 1, 1) for i in (index, index + 1))
    x = (1 - now) * clean + now * batch.normal("noise", SHAPE)
    with torch.no_grad():
        without = v(teacher, x, now, text * 0)
        stepped = x - (now - later) * (without + 3 * (v(teacher, x, now, text) - without))
        target = stepped - later * v(average, stepped, later, text)
    expected = (x - now * v(student, x, now, text) - target).square().mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert gradient_error(own, student) < 1e-4


def test_a_step_across_the_boundary_is_answered_by_the_low_noise_expert():
    run = build(CD, "plugins.causal_cd.steps=2", "plugins.moe_boundary.boundary=0.9")
    _, low = run.get(EMA).model_of(sampler_of(run).student).experts
    shake(low.role.module, 0)
    batch = next(b for step in range(1, 99) for b in run.batches(step)[0] if is_high(b))
    _ = batch.sample
    clean, text, noise = batch.data["latents"], batch.data["text"], batch.normal("noise", SHAPE)
    teacher, average = map(stock_copy, (run.roles["causal_teacher_high"].module, low.role.module))
    later, ones = warped(0.5), torch.ones(4)
    stepped = noise - (1 - later) * teacher_forced(teacher, noise, ones * 1000, text, clean, 2)
    target = stepped - later * teacher_forced(average, stepped, ones * later * 1000, text, clean, 2)
    assert torch.allclose(batch.scratch["consistency_target"], target.float(), atol=1e-4)


def is_high(batch):
    return batch.shared.at("timestep", "side").uniform() >= 0.5


def test_causal_ode_regression_follows_the_formula():
    ode = "plugins.ode_regression={causal_teacher=true, substeps=2, guidance=2.0}"
    run = build(CD, "plugins.causal_cd.enabled=false", ode)
    own = run.roles["student"].module
    shake(own, 0)
    student, teacher = stock_copy(own), stock_copy(run.roles["causal_teacher"].module)
    batch, loss = loss_with_gradient(run, "ode_loss")
    clean, text = batch.data["latents"], batch.data["text"]

    x, states, sigmas = batch.normal("noise.0", SHAPE), [], warped(torch.linspace(1, 0, 9))
    with torch.no_grad():
        for sigma, following in pairwise(sigmas):
            states.append(x)
            t = (1000 * sigma).expand(4)
            with_text, without = (
                teacher_forced(teacher, x, t, y, clean, 2) for y in (text, text * 0)
            )
            x = x + (following - sigma) * (2 * with_text - without)
    drawn = [2 * (3 - int(4 * share)) for share in batch.uniform("timestep.0")]
    noisy, sigma = (
        torch.stack([states[n][row].double() for row, n in enumerate(drawn)]),
        sigmas[drawn],
    )
    x0 = noisy - sigma.view(-1, 1, 1, 1, 1) * teacher_forced(
        student, noisy, 1000 * sigma, text, clean, 2
    )
    expected = (x0 - x).square().mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert gradient_error(own, student) < 1e-4


def weights_of(run, role):
    return dict(run.roles[role].module.state_dict())


def test_the_causal_teacher_is_the_students_start_and_teaches_no_later_stage():
    shipped = build(CD)
    assert identical(weights_of(shipped, "causal_teacher"), weights_of(shipped, "student"))

    first = train(shallow("causal_init"), "first", "run.steps=1")
    chained = ["plugins.stored_weights.runs=['first']", "run.steps=2"]
    train(CD, "whole", *chained)
    train(CD, "parts", *chained, stop_after=1)
    resumed = train(CD, "parts", *chained, resume=True)
    assert identical(weights_of(resumed, "causal_teacher"), weights_of(first, "student"))
    assert_same_run("whole", "parts")

    dmd = shallow("self_forcing_dmd")
    later = build(dmd, "plugins.stored_weights.runs=['whole']")
    assert identical(weights_of(later, "teacher"), weights_of(build(dmd), "teacher"))
    averaged = saved_weights("whole")["student_ema/proj_out.weight"]
    assert torch.equal(weights_of(later, "student")["proj_out.weight"], averaged)


def test_a_recipe_may_name_another_causal_teacher():
    plain = build(shallow("causal_init"))
    run = build(CD, f"plugins.wan.roles.causal_teacher.model={plain.plugins['wan'].table['model']}")
    assert identical(weights_of(run, "causal_teacher"), weights_of(plain, "student"))


def test_with_lora_the_causal_teacher_can_be_the_students_base():
    run = build(CD, "plugins.lora.share_base=true")
    assert run.roles["causal_teacher"].module is run.roles["student"].module


def test_what_is_lacking_is_named():
    prompts = "plugins.prompts.path=fvtrain_plugins:nano/captions.txt"
    with pytest.raises(UsageError, match="'causal_cd' needs 'latents'"):
        build(CD, "plugins.nano_videos.enabled=false", prompts)
    with pytest.raises(UsageError, match="causal_teacher needs 'latents'"):
        build(shallow("ode_init"), "plugins.ode_regression.causal_teacher=true")
