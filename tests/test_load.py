"""`fvtrain.load`: videos, streams and other roles in Python."""

import base64
import gc
import re
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image
from safetensors.torch import load_file

import fvtrain
from fvtrain import Location, Random, RunError, UsageError
from fvtrain.system import leases
from fvtrain_plugins.sampling.request import Request
from helpers import MAIN, identical, relative_error, train
from shallow import one_block, shallow
from simulated import on_simulated_gpu

PROMPT, OTHER = "a red disc moving left", "a blue ring moving down"
PICTURE = Location("fvtrain_plugins:nano/images/00.png").path
CAUSAL = one_block("self_forcing_dmd")


@pytest.fixture(scope="module")
def model():
    return fvtrain.load(CAUSAL)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(one_block("dmd"), folder, "run.steps=2", "plugins.ema.start=0", "run.critic_updates=1")
    return folder


def with_wans_vae(pipeline, *overrides):
    return [
        "plugins.nano.enabled=false",
        f"plugins.wan={{model='{pipeline}', frames=13}}",
        *overrides,
    ]


def frames_in(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def test_a_run_a_checkpoint_and_an_export_give_the_commands_video(trained, cli, videos):
    cli("sample", trained, "--prompt", PROMPT, "--prompt", OTHER, "--seed", 5, "--output", "v")
    first, second = (video.transpose(0, 1) for video in videos)
    cli("export", trained, "--output", "exported")
    for source in (trained, trained / "checkpoint_final", "exported"):
        loaded = fvtrain.load(source)
        assert torch.equal(loaded.generate(PROMPT, seed=5), first)
    assert first.shape == (6, 3, 16, 16)
    assert torch.equal(loaded.generate(OTHER, seed=np.int64(5), number=1), second)
    assert relative_error(loaded.generate([PROMPT, OTHER], seed=5)[1], second) < 1e-5
    assert not torch.equal(loaded.generate(PROMPT), first)
    assert not torch.equal(fvtrain.load(trained, raw=True).generate(PROMPT, seed=5), first)


def test_a_saved_video_has_the_frames_of_the_commands_file(model, cli):
    cli("sample", CAUSAL, "--prompt", PROMPT, "--frames", 15, "--seed", 2, "--output", "v")
    saved = model.save(model.generate(PROMPT, frames=15, seed=2), "new/folder/video.mp4")
    assert len(frames_in(saved)) == 15
    assert np.array_equal(frames_in(saved), frames_in("v/00000.mp4"))


@pytest.mark.parametrize(
    ("recipe", "sampler"),
    [
        (MAIN, "{schedule='FPPP'}"),
        ("self_forcing_dmd", "{window=4, sink=1}"),  # its sink would move within the first clip
        ("self_forcing_dmd", "{context_noise=100, guidance=2}"),
    ],
)
def test_a_streams_chunks_are_the_frames_of_every_length(recipe, sampler):
    loaded = fvtrain.load(shallow(recipe), overrides=[f"plugins.sampler={sampler}"])
    streamed = torch.cat(list(islice(loaded.stream(PROMPT, seed=3), 8)))
    for frames in (None, 1, 6, 9, 16):
        assert torch.equal(loaded.generate(PROMPT, frames=frames, seed=3), streamed[: frames or 6])
    assert torch.equal(torch.cat(list(loaded.stream(PROMPT, seed=3, frames=9))), streamed[:9])


def test_with_wans_vae_streams_latents_and_videos_agree(pipeline):
    overrides = with_wans_vae(pipeline, "plugins.sampler.chunk_frames=2")
    loaded = fvtrain.load("dmd", overrides=overrides)
    chunks = list(islice(loaded.stream("a cat"), 3))
    assert [len(chunk) for chunk in chunks] == [5, 8, 8]
    assert torch.equal(loaded.generate("a cat", frames=18), torch.cat(chunks)[:18])
    latents = loaded.generate("a cat", frames=21, latents=True)
    assert torch.equal(torch.cat(list(islice(loaded.stream("a cat", latents=True), 3))), latents)
    assert torch.equal(loaded.decode(latents), torch.cat(chunks))
    codec = loaded.run.services["family"].codec
    whole = codec.vae.decode(codec.denormalise(latents.transpose(0, 1)[None])).sample
    assert relative_error(torch.cat(chunks), whole[0].transpose(0, 1)) < 1e-5


def test_a_bidirectional_model_takes_a_length_in_each_call(pipeline):
    loaded = fvtrain.load("dmd", overrides=with_wans_vae(pipeline))
    short = fvtrain.load("dmd", overrides=with_wans_vae(pipeline, "plugins.wan.frames=5"))
    assert torch.equal(loaded.generate("a cat", frames=5), short.generate("a cat"))
    with pytest.raises(UsageError, match="cannot make 7 frames; 5 or 9 would do"):
        loaded.generate("a cat", frames=7)
    with pytest.raises(UsageError, match="at most 10,001 frames"):
        loaded.generate("a cat", frames=10_005)
    with pytest.raises(UsageError, match="a stream needs a causal model"):
        loaded.stream("a cat")


@pytest.mark.parametrize("chunks", [0, 1, 3, 4])
def test_a_new_prompt_is_a_switch_at_the_next_chunk(model, chunks):
    stream = model.stream(PROMPT, latents=True)
    made = list(islice(stream, chunks))
    stream.set_prompt("a green disc moving up")
    stream.set_prompt(OTHER)
    made = torch.cat(made + list(islice(stream, 7 - chunks)))
    text = model.run.services["family"].codec.encode_text([OTHER])
    request = Request.of(model.run, [PROMPT if chunks else OTHER], seed=0)
    switched = model.long_video(14).latents(request, "FFFF", {2 * chunks: text} if chunks else {})
    assert torch.equal(made, torch.cat(list(switched), dim=2)[0].transpose(0, 1))
    unswitched = model.generate(PROMPT, frames=14, latents=True)
    assert (made == unswitched).flatten(1).all(1).tolist() == [n < 2 * chunks for n in range(14)]


def test_a_stream_holds_no_more_as_it_goes_on(model):
    def held_after(chunks):
        for number, _ in enumerate(islice(stream, chunks)):
            if number % 6 == 0:
                stream.set_prompt(OTHER)
        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
        return len(tensors), sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    stream = model.stream(PROMPT, schedule="F")
    assert held_after(72) == held_after(60)  # by then the bounded table of rotations is full


def test_streams_and_callers_do_not_disturb_each_other(model):
    expected = model.generate(PROMPT, frames=8)
    one, other, state = model.stream(PROMPT), model.stream(OTHER), torch.get_rng_state()
    chunks = []
    for _ in range(4):
        chunk = next(one)
        chunks.append(chunk.clone())
        chunk.zero_()
        next(other)
        assert torch.is_grad_enabled() and not chunk.requires_grad
    assert torch.equal(torch.cat(chunks), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_changed_window_is_announced_once(capsys):
    loaded = fvtrain.load(CAUSAL)
    loaded.stream(PROMPT), loaded.stream(PROMPT, frames=9), loaded.stream(PROMPT, frames=4)
    assert capsys.readouterr().err.count("the model has no window") == 1


def test_an_interrupted_stream_does_not_seem_to_end(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    stream = model.stream(PROMPT)
    hook = model.modules["student"].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        next(stream)
    with pytest.raises(RunError, match="was interrupted"):
        next(stream)


def test_an_image_is_the_same_in_every_form(cli, videos):
    recipe, picture = one_block("i2v_dmd"), Image.open(PICTURE).convert("RGB")
    cli("sample", recipe, "--prompt", PROMPT, "--image", PICTURE, "--output", "v")
    loaded, expected = fvtrain.load(recipe), videos[0].transpose(0, 1)
    for image in (PICTURE, str(PICTURE), picture, np.array(picture)):
        assert torch.equal(loaded.generate(PROMPT, image=image), expected)
    frame = torch.tensor(np.array(picture)).permute(2, 0, 1) / 127.5 - 1
    assert relative_error(loaded.generate(PROMPT, image=frame), expected) < 1e-5
    for image, cause in [
        ([picture, picture], "2 images for 1 prompts"),
        (frame.permute(1, 2, 0), "3 channels before the height"),
        ((frame + 1) * 127.5, r"must be in \[-1, 1\]"),
        (np.array(picture) / 255, "of float64"),
        ("missing.png", "missing.png is of no use"),
    ]:
        with pytest.raises(UsageError, match=cause):
            loaded.generate(PROMPT, image=image)


def test_the_teacher_takes_euler_steps_in_stock_diffusers(trained):
    overrides = ["plugins.sampler={steps=3, shift=1.0, guidance=2.0}"]
    teacher = fvtrain.load(trained, role="teacher", overrides=overrides)
    assert list(teacher.modules) == ["teacher"]
    folder = teacher.run.plugins["wan"].table["model"]
    stock = WanTransformer3DModel.from_pretrained(f"{folder}/transformer").requires_grad_(False)
    x = Random("sample", 0, 0, "noise.0").normal((1, 12, 6, 4, 4))
    text = teacher.run.services["family"].codec.encode_text([PROMPT])
    for now, later in pairwise([1, 2 / 3, 1 / 3, 0]):
        cond, uncond = (stock(x, torch.tensor([1000.0 * now]), t).sample for t in (text, 0 * text))
        x = x - (now - later) * (2 * cond - uncond)
    assert relative_error(teacher.generate(PROMPT, latents=True), x[0].transpose(0, 1)) < 1e-5


@pytest.mark.parametrize("recipe", ["dmd", "dmd_lora"])
def test_the_critic_has_its_trained_weights(recipe):
    run = train(one_block(recipe), "out", "run.steps=1", "run.critic_updates=1")
    critic, saved = fvtrain.load("out", role="critic"), load_file("out/latest/critic.safetensors")
    loaded = critic.modules["critic"].state_dict()
    assert saved and identical({name: loaded[name] for name in saved}, saved)
    inputs = torch.ones(1, 12, 6, 4, 4), torch.tensor([500.0]), torch.ones(1, 2, 16)
    expected = run.services["denoiser.critic"].at(500)(*inputs)
    assert relative_error(critic.sampler.denoiser.at(500)(*inputs), expected) < 1e-5
    assert critic.generate(PROMPT).shape == (6, 3, 16, 16)


def test_the_causal_teacher_streams():
    overrides = ["plugins.sampler.steps=2"]
    teacher = fvtrain.load(one_block("causal_cd"), role="causal_teacher", overrides=overrides)
    assert torch.equal(torch.cat(list(teacher.stream(PROMPT, frames=6))), teacher.generate(PROMPT))


def test_a_loaded_checkpoint_may_be_rotated_away(trained):
    fvtrain.load(trained)
    with leases.unless_leased(trained / "latest" / "state.json") as is_free:
        assert is_free


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("nowhere", {}, "is no run folder"),
        ("dmd", {"role": "predictor"}, "A Predictor comes with its student"),
        ("finetune", {"role": "critic"}, "finetune has no critic"),
        ("dmd", {"overrides": "run.device=cpu"}, "a list of 'KEY=VALUE'"),
        ("dmd", {"overrides": {"run.device": "cpu"}}, "a list of 'KEY=VALUE'"),
        ("dmd", {"overrides": ["run.steps=1"]}, "no effect on `fvtrain.load`"),
        (
            "dmd",
            {"role": "teacher", "overrides": ["plugins.sampler.solver=euler"]},
            "student alone",
        ),
    ],
)
def test_mistakes_in_loading_are_named(source, options, cause):
    with pytest.raises(UsageError, match=cause):
        fvtrain.load(source, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (" ", {}, "a prompt must have"),
        ([], {}, "is empty"),
        (None, {}, "a prompt is a string"),
        (PROMPT, {"frames": 0}, "frames must be a whole number"),
        (PROMPT, {"frames": 8.0}, "frames must be a whole number"),
        (PROMPT, {"frames": 10**9}, "at most 1,048,576 frames"),
        (PROMPT, {"seed": None}, "seed must be a whole number"),
        (PROMPT, {"schedule": "FP"}, "needs a Predictor"),
        (PROMPT, {"last_image": PICTURE}, "last_image goes with image"),
    ],
)
def test_mistakes_in_a_call_are_named(model, prompt, options, cause):
    with pytest.raises(UsageError, match=cause):
        model.generate(prompt, **options)


def test_save_replaces_only_its_own_files(model, cli):
    video = model.generate(PROMPT)
    for frames in (6, 3):
        assert len(frames_in(model.save(video[:frames], "mine.mp4"))) == frames
    cli("sample", CAUSAL, "--prompt", PROMPT, "--output", ".")
    Path("notes.mp4").write_text("notes")
    Path("folder.mp4").mkdir()
    for name in ("00000.mp4", "notes.mp4", "folder.mp4"):
        with pytest.raises(UsageError, match="did not write it"):
            model.save(video, name)
    assert Path("notes.mp4").read_text() == "notes"
    for tensor, name, cause in [
        (video, "a.gif", r"must end in \.mp4"),
        (torch.stack([video, video]), "a.mp4", "one at a time"),
        (model.generate(PROMPT, latents=True), "a.mp4", "3 channels"),
    ]:
        with pytest.raises(UsageError, match=cause):
            model.save(tensor, name)


def test_a_notebook_gets_each_video_of_a_batch(model):
    batch = model.generate([PROMPT, OTHER])
    files = re.findall(r'<video src="data:video/mp4;base64,(.*?)"', model.show(batch)._repr_html_())
    saved = [model.save(video, "video.mp4").read_bytes() for video in batch]
    assert list(map(base64.b64decode, files)) == saved


@on_simulated_gpu
def test_on_a_gpu_two_models_load_and_their_videos_come_to_the_host():
    student = fvtrain.load(CAUSAL)
    teacher = fvtrain.load(CAUSAL, role="teacher", overrides=["plugins.sampler.steps=1"])
    latents = student.generate(PROMPT, schedule="F", latents=True)
    chunk = next(student.stream(PROMPT, schedule="F"))
    assert student.run.device.type == "cuda"
    assert {chunk.device.type, latents.device.type, teacher.generate(PROMPT).device.type} == {"cpu"}
    assert torch.equal(student.decode(latents)[:2], chunk)
