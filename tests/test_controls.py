"""What a control does to a model: against an oracle, in every pattern of attention."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import fvtrain
from causal_oracle import gradient_error, in_window, teacher_forced, velocity
from fvtrain import UsageError
from fvtrain_plugins.api import Condition, Control, family_of, sampler_of
from fvtrain_plugins.data.control_prompts import values_of
from fvtrain_plugins.data.control_tables import as_table
from fvtrain_plugins.sampling.request import Request
from helpers import PLAIN_FORM, build, relative_error
from shallow import one_block, shallow
from steered import (
    ALL,
    BOTH,
    PLUGINS,
    Oracle,
    cameras,
    keys,
    leading_in,
    matrices_of,
    poses,
    steered_nano,
    steered_wan,
    write_prompts,
)

PROMPT = "a red disc moving left"
PREDICTOR = ["plugins.predictor_v4={mode='stage1', source_blocks=[0, 1]}"]


def loaded(controls=BOTH, *overrides, depth=2):
    recipe = (shallow if depth == 2 else one_block)("self_forcing_dmd")
    return fvtrain.load(recipe, overrides=[*steered_nano(controls, depth), *overrides])


def inputs(run, frames=6):
    """Latents, timesteps and the condition, and the same controls for the oracle."""
    torch.manual_seed(0)
    given = {"actions": keys(0, frames), "camera": cameras(0, frames)}
    extras = {"control": torch.randn(1, 12, frames, 4, 4)}
    for control in Control.all_of(run):
        if control.columns:
            rows = as_table(control, given[control.name], "")
            extras[control.name] = values_of(run, control, rows)[None]
    shown = leading_in(given["actions"]), matrices_of(given["camera"]), extras["control"]
    text = family_of(run).codec.encode_text([PROMPT])
    return torch.randn(1, 12, frames, 4, 4), torch.tensor([700.0]), Condition(text, extras), shown


@pytest.mark.parametrize("is_teacher_forced", [False, True])
def test_values_and_gradients_are_the_oracles(is_teacher_forced):
    run = build(shallow("self_forcing_dmd"), *steered_nano(ALL), write_prompts(6, ALL))
    (student,), (latents, timesteps, condition, shown) = (
        sampler_of(run).student.experts,
        inputs(run),
    )
    oracle, clean = Oracle(student.role.module), torch.randn_like(latents)
    if is_teacher_forced:
        found = student(latents, timesteps, condition, causal=sampler_of(run).causal, clean=clean)
        twice = (torch.cat([x, x], 2 if x.ndim == 5 else 1) for x in shown)
        with oracle.shown(*twice) as model:
            expected = teacher_forced(model, latents, timesteps, condition.text, clean, 2)
    else:
        found = student(latents, timesteps, condition)
        with oracle.shown(*shown) as model:
            expected = velocity(model, latents, timesteps, condition.text)
    assert relative_error(found, expected) < 1e-5
    torch.autograd.backward([found, expected], [clean, clean.double()])
    assert gradient_error(student.role.module, oracle) < 1e-4
    for name, weight in oracle.added.items():
        assert relative_error(student.role.parameters[name].grad, weight.grad) < 1e-4, name
    for left_out in range(3):  # or the comparison would say nothing of that control
        with oracle.shown(*(None if n == left_out else x for n, x in enumerate(shown))) as model:
            without = velocity(model, latents, timesteps, condition.text)
        with oracle.shown(*shown) as model:
            assert (
                relative_error(without, velocity(model, latents, timesteps, condition.text)) > 1e-3
            )


def test_a_cached_chunk_is_the_oracles_and_the_sink_moves_only_where_there_is_rope():
    """With one block, a frame's keys do not depend on what it saw."""
    sampler = "plugins.sampler={window=6, sink=2, positions='relative'}"
    model, rows, camera = loaded(BOTH, sampler, depth=1), keys(0, 12), cameras(0, 12)
    controls = {"actions": rows, "camera": camera}
    video = model.generate(PROMPT, frames=12, controls=controls, schedule="F", latents=True)
    video, request = video.transpose(0, 1)[None], Request.of(model.run, [PROMPT], 0)
    noise, seen = request.continued(1).noise("noise.0")[:, :, 4:], [0, 1, 8, 9, 10, 11]
    oracle = Oracle(model.modules["student"])
    with oracle.shown(leading_in(rows)[:, seen], matrices_of(camera)[:, seen]) as stock:
        frames, timesteps = torch.cat([video[:, :, seen[:4]], noise], 2), [[0] * 4 + [1000] * 2]
        sees = in_window(list(range(6)), 2)
        expected = noise - velocity(stock, frames, timesteps, request.text, None, sees)[:, :, 4:]
    assert relative_error(video[:, :, 10:], expected) < 1e-5


def test_new_layers_leave_a_model_as_it_was():
    recipe, video = shallow("self_forcing_dmd"), torch.rand(6, 3, 16, 16)
    base = fvtrain.load(recipe).generate(PROMPT, latents=True)
    model = fvtrain.load(recipe, overrides=[f"plugins.{name}={{}}" for name in PLUGINS.values()])
    controls = {"actions": keys(0, 6), "camera": cameras(0, 6), "control": video}
    assert relative_error(model.generate(PROMPT, controls=controls, latents=True), base) < 1e-6


def test_moving_the_whole_world_changes_nothing():
    model, camera = loaded(["camera"]), cameras(0, 6)

    def video(views):
        return model.generate(
            PROMPT, controls={"camera": camera | {"viewmats": views}}, latents=True
        )

    moved = camera["viewmats"] @ poses(1, 1, reach=1e4)
    assert relative_error(video(moved), video(camera["viewmats"])) < 1e-6
    assert relative_error(video(poses(1, 1) @ camera["viewmats"]), video(moved)) > 1e-3

    # The attention has that property itself, and not only by starting from the first camera.
    (student,), text = model.sampler.denoiser.experts, Request.of(model.run, [PROMPT], 0).text
    latents, results = torch.randn(1, 12, 6, 4, 4), []
    for matrices in (matrices_of(camera), matrices_of(camera) @ torch.tensor(poses(2, 1))):
        values = torch.cat([matrices.flatten(2), matrices.inverse().flatten(2)], 2).float()
        condition = Condition(text, {"camera": values.mT[..., None, None]})
        results.append(student(latents, torch.tensor([500.0]), condition))
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize("name", ALL)
def test_a_later_control_leaves_earlier_chunks_bit_identical(name):
    model = loaded(ALL, *PREDICTOR, "plugins.sampler.window=4")

    def video(seed):
        def spliced(make):
            return np.concatenate([make(0)[:9], make(seed)[9:]])

        changed = {
            "actions": spliced(lambda n: keys(n, 14)),
            "camera": cameras(0, 14) | {"viewmats": spliced(lambda n: poses(n, 14))},
            "control": torch.tensor(spliced(lambda n: np.full((14, 3, 16, 16), n / 2))),
        }
        fixed = {"control": torch.zeros(14, 3, 16, 16)}
        return model.generate(PROMPT, frames=14, controls=fixed | {name: changed[name]})

    # An action at frame 9 shows in frame 10. A state at frame 9 belongs to the chunk from frame 8.
    first, second, kept = video(0), video(1), 10 if name == "actions" else 8
    assert torch.equal(first[:kept], second[:kept])
    assert not torch.equal(first[kept : kept + 2], second[kept : kept + 2])


@pytest.mark.parametrize("design", ["finisher", "refiner", "v4"])
def test_the_predictor_sees_each_control(design):
    model = loaded(ALL, *PREDICTOR, f"plugins.predictor_v4.design={design}")
    network, calls = model.modules["predictor"], []
    for weight in network.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    with network.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        controls = {
            "actions": keys(0, 2),
            "camera": cameras(0, 2),
            "control": torch.rand(2, 3, 8, 8),
        }
        model.generate(PROMPT, frames=2, controls=controls, schedule="FP")
    ((arguments, extras),) = calls
    with torch.no_grad():
        for name in ALL:
            other = network(*arguments, **extras | {name: extras[name].flip(2)})
            assert relative_error(other, network(*arguments, **extras)) > 1e-3, name


@pytest.mark.parametrize("guidance", [1, 2])
def test_a_stream_that_is_steered_by_the_chunk_is_the_video_of_that_table(pipeline, guidance):
    """At Wan's stride, and through a new prompt, which caches earlier chunks again."""
    sampler = f"plugins.sampler={{window=4, sink=1, guidance={guidance}}}"
    overrides = [*steered_wan(pipeline), sampler]
    model = fvtrain.load(shallow("self_forcing_dmd"), overrides=overrides)
    held, path = keys(3, 5), cameras(0, 10)
    table = {"actions": held.repeat(8, 0)[4:][:37], "camera": path}
    table["actions"] = np.concatenate([table["actions"], held[:1]])
    given = model.stream(PROMPT, frames=37, controls=table, schedule="F", latents=True)
    live = model.stream(PROMPT, schedule="F", latents=True)
    for chunk in range(5):
        live.set_control("actions", held[chunk])
        live.set_control("camera", {name: x[2 * chunk : 2 * chunk + 2] for name, x in path.items()})
        if chunk == 3:
            live.set_prompt("a cat"), given.set_prompt("a cat")
        assert relative_error(next(live), next(given)) < 1e-5
    assert len(live._held._chunks) <= 3


def test_a_held_control_stays_and_columns_that_are_not_named_rest():
    model = loaded(["actions"])
    stream = model.stream(PROMPT, frames=6)
    chunks = [next(stream)]
    stream.set_control("actions", {"Up": 1})
    rows = np.array([[0, 0, 0, 0]] + [[0, 0, 1, 0]] * 5)
    assert torch.equal(
        torch.cat([*chunks, *stream]), model.generate(PROMPT, controls={"actions": rows})
    )
    for wrong, message in (
        (("action", [0] * 4), "no control 'action'. Did you mean 'actions'"),
        (("actions", [0] * 3), r"has the shape \[1, 3\], but actions takes rows of 4"),
        (("actions", {"jump": 1}), "also has jump"),
        (("actions", [[0] * 4] * 3), "has 3 rows; give one, or one for each of a chunk's 2"),
    ):
        with pytest.raises(UsageError, match=message):
            model.stream(PROMPT).set_control(*wrong)
    with pytest.raises(UsageError, match="was given its actions for the whole video"):
        model.stream(PROMPT, frames=6, controls={"actions": rows}).set_control("actions", rows[0])


def test_the_counted_work_includes_the_controls():
    model = loaded(ALL, PLAIN_FORM)
    module, (latents, timesteps, condition, _) = model.modules["student"], inputs(model.run)
    cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=cpu) as counter, torch.no_grad():
        module(latents, timesteps, condition.text, **condition.extras)
    counted = module.work(latents, timesteps, condition.text, **condition.extras).flops
    camera_products = 2 * 4 * (2 * 24 * 64 * 4)  # in two blocks, four times: too small to count
    assert counted + camera_products == counter.get_total_flops()


def _attention_flops(query, key, value, *_, **__):
    return sdpa_flop_count(query, key, value)
