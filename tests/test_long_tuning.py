"""Streams that go on across updates: what they make, what is scored, and what is saved."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from causal_oracle import gradient_error, in_window, stock_copy, velocity
from fvtrain import UsageError
from fvtrain_plugins.api import family_of
from helpers import (
    MAIN,
    assert_close_logs,
    assert_same_run,
    build,
    read_log,
    relative_error,
    train,
)
from processes import on_ranks
from shallow import shallow

LONG = shallow("long_tuning")
ONE_STEP = ["plugins.rollout.exit_step=0", "plugins.sampler.positions=absolute"]
NEVER = "plugins.long_tuning.switch_share=0"


def updates(run, steps):
    """Each update's batch, with its sample made. No weights change."""
    batches = [update[0] for step in range(1, steps + 1) for update in run.batches(step)]
    for batch in batches:
        _ = batch.sample
    return batches


def whole_video(batches):
    return torch.cat([batches[0].sample, *(batch.sample[:, :, 2:] for batch in batches[1:])], 2)


def first_new_chunk(model, batch, history, positions):
    noise = batch.normal("noise.0", (12, 4, 4, 4))[:, :, :2]
    timesteps = torch.tensor([0.0] * history.shape[2] + [1000.0] * 2).expand(len(batch), -1)
    sees, frames = in_window(positions, 2, 6, 2), torch.cat([history.detach(), noise], 2)
    return (
        noise - velocity(model, frames, timesteps, batch.data["text"], positions, sees)[:, :, -2:]
    )


def test_a_stream_keeps_its_cache_through_a_step_and_builds_it_anew_for_the_next():
    run = build(LONG, *ONE_STEP, NEVER)
    batches, model = updates(run, 2), stock_copy(run.roles["student"].module)
    video = whole_video(batches).detach()
    assert video.shape[2] == 6 + 5 * 4
    assert all(
        torch.equal(b.sample[:, :, :2], video[:, :, 4 * n : 4 * n + 2])
        for n, b in enumerate(batches)
    )
    assert all(batch.data["prompts"] == batches[0].data["prompts"] for batch in batches)

    carried = first_new_chunk(model, batches[2], video[:, :, :10], list(range(12)))
    assert relative_error(video[:, :, 10:12], carried) < 1e-5
    rebuilt = first_new_chunk(
        model, batches[3], video[:, :, [0, 1, 12, 13]], [0, 1, 12, 13, 14, 15]
    )
    assert relative_error(video[:, :, 14:16], rebuilt) < 1e-5

    # The student learns from its new chunks, with the history as a constant.
    batches[2].sample[:, :, :4].square().sum().backward()
    for block in model.blocks:
        block.attn1.norm_k.register_forward_hook(constant_history)
        block.attn1.to_v.register_forward_hook(constant_history)
    first_new_chunk(model, batches[2], video[:, :, :10], list(range(12))).square().sum().backward()
    assert gradient_error(run.roles["student"].module, model) < 1e-4


def constant_history(_, __, output):
    return torch.cat([output[:, :-8].detach(), output[:, -8:]], dim=1)


def test_both_losses_cover_the_new_frames_alone():
    run = build(LONG, *ONE_STEP, NEVER)
    _, critics, students = updates(run, 1)
    critic, teacher = (stock_copy(run.roles[name].module) for name in ("critic", "teacher"))

    def noised(batch):
        timesteps = (torch.tensor(batch.uniform("score.0")) * 1000).floor().clamp(20, 980)
        sigma, noise = (
            timesteps.view(-1, 1, 1, 1, 1) / 1000,
            batch.normal("score_noise", (12, 6, 4, 4)),
        )
        noisy = (1 - sigma) * batch.sample.detach() + sigma * noise
        return noisy, sigma, noise, (noisy, timesteps, batch.data["text"])

    *_, noise, inputs = noised(critics)
    expected = (velocity(critic, *inputs) - noise + critics.sample)[:, :, 2:].square().mean()
    ((found,),) = (terms.values() for terms in run.call("critic_loss", batch=critics))
    torch.autograd.backward([found, expected])
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    assert gradient_error(run.roles["critic"].module, critic) < 1e-4

    noisy, sigma, _, inputs = noised(students)
    fake, real = ((noisy - sigma * velocity(m, *inputs))[:, :, 2:] for m in (critic, teacher))
    new = students.sample[:, :, 2:]
    direction = (fake - real) / (new - real).abs().mean((1, 2, 3, 4), keepdim=True)
    ((found,),) = (terms.values() for terms in run.call("student_loss", batch=students))
    (gradient,) = torch.autograd.grad(found, students.sample)
    assert relative_error(gradient[:, :, 2:], direction / new.numel()) < 1e-4
    assert not gradient[:, :, :2].any()


def test_a_stream_switches_its_prompt_once_and_then_a_new_one_begins():
    run = build(
        LONG, *ONE_STEP, "plugins.long_tuning={frames=22, switch_share=1}", "run.critic_updates=5"
    )
    *stream, following = updates(run, 1)
    prompts = [batch.data["prompts"] for batch in stream]
    (switch,) = (n for n in range(1, 5) if prompts[n] != prompts[n - 1])
    assert following.data["prompts"] not in prompts
    assert following.scratch["old_frames"] == 0

    start, video = 2 + 4 * switch, whole_video(stream)
    kept, model = [0, 1, start - 2, start - 1], stock_copy(run.roles["student"].module)
    expected = first_new_chunk(model, stream[switch], video[:, :, kept], [*kept, start, start + 1])
    assert relative_error(video[:, :, start : start + 2], expected) < 1e-5


def test_the_student_meets_every_segment():
    """Six segments would fit, but with three updates a step it would see only two of them."""
    train(
        LONG,
        "out",
        "plugins.long_tuning.frames=26",
        "run={steps=5, global_batch=1}",
        "checkpoint.enabled=false",
    )
    assert sorted(entry["stream_frame"] for entry in read_log("out")) == [0, 6, 10, 14, 18]


@torch.no_grad()
def test_with_wans_vae_a_clips_first_frame_is_encoded_from_one_picture(pipeline):
    tiny = ["plugins.nano.enabled=false", f"plugins.wan={{model='{pipeline}', frames=21}}"]
    run = build("long_tuning", *tiny, "!plugins.wan.roles", NEVER)
    first, second, third = updates(run, 1)
    codec = family_of(run).codec
    picture = codec.decode(first.sample)[:, :, 16:17]  # latent 4's last
    assert relative_error(second.sample[:, :, :1], codec.normalise(codec.encode(picture))) < 1e-5
    assert torch.equal(second.sample[:, :, 1], first.sample[:, :, 5])
    kept = torch.cat([first.sample[:, :, 4:], second.sample[:, :, 2:]], dim=2)
    picture = codec.decode(kept)[:, :, 16:17]
    assert relative_error(third.sample[:, :, :1], codec.normalise(codec.encode(picture))) < 1e-5


@pytest.mark.slow
def test_with_the_predictor_and_the_gan_term_streams_move_between_layouts():
    together = [
        "plugins.prompts.enabled=false",
        "plugins.nano_videos={}",
        "plugins.gan={layers=[1], channels=16, r1=0.1}",
        "plugins.sampler={window=6, sink=2, positions='relative'}",
        "plugins.long_tuning.frames=30",
        "plugins.predictor_v4.regression=1.0",
        "run.global_batch=2",
    ]
    recipe = shallow(MAIN)
    train(recipe, "whole", *together)
    last = read_log("whole")[-1]
    assert min(last[f"{role}_step"] for role in ("student", "predictor", "critic", "gan_head")) > 0
    train(recipe, "parts", *together, stop_after=1)
    shutil.copytree("parts", "moved", symlinks=True)
    train(recipe, "parts", *together, resume=True)
    assert_same_run("whole", "parts")

    on_ranks(2, partial(train, resume=True, stop_after=2), recipe, "moved", *together)
    train(recipe, "moved", *together, "run.micro_batch=1", resume=True)
    assert_close_logs("whole", "moved")


def test_saved_streams_that_no_longer_fit_are_refused():
    train(LONG, "out", stop_after=1)
    for change in ("run.global_batch=5", "plugins.long_tuning.overlap=4"):
        with pytest.raises(UsageError, match="saved streams do not fit"):
            train(LONG, "out", change, resume=True, allow_changes=True)
    assert Path("out/checkpoint_step_00001").is_dir()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("plugins.long_tuning.frames=9", "frames: must be at least 10"),
        ("plugins.long_tuning.overlap=3", "whole chunks"),
        ("plugins.long_tuning.overlap=6", "less than the clip's 6"),
        ("plugins.rollout.reuse=2", "reuse: must be 1"),
    ],
)
def test_mistakes_are_named(change, cause):
    with pytest.raises(UsageError, match=cause):
        build(LONG, change)
