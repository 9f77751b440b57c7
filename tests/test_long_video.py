"""Videos of any length: the stream, its positions, prompt switches, decoding and drift."""

import json
from pathlib import Path

import av
import pytest
import torch

from causal_oracle import in_window, stock_copy, velocity
from fvtrain import Location
from fvtrain_plugins.api import Cache, Past, family_of, sampler_of
from fvtrain_plugins.evaluation.scores import evaluate
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.sampling.long_video import LongVideo
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.sources import ModelFolder
from helpers import MAIN, flags, plugin, relative_error
from shallow import shallow

RECIPE = shallow("self_forcing_dmd")
PROMPTS = ["a red disc moving left", "a green ring moving up"]
OTHER = "a blue ring moving down"


def opened(*overrides, recipe=RECIPE):
    run = open_source(recipe, overrides=overrides)
    run.call("setup")
    return run


def made(run, frames, schedule="F", switches=None):
    """The request, and the whole video's latents."""
    request = Request.of(run, PROMPTS, seed=0)
    chunks = LongVideo(run, frames).latents(request, schedule, switches)
    return request, torch.cat(list(chunks), dim=2)


def noise_at(request, frame):
    return request.continued(frame // 6).noise("noise.0")[:, :, frame % 6 :][:, :, :2]


def next_chunk(run, history, noise, text, positions, sees):
    """The x0 of one step from pure noise, after clean frames."""
    timesteps = torch.tensor([0.0] * history.shape[2] + [1000.0] * 2).expand(len(noise), -1)
    model, frames = stock_copy(run.roles["student"].module), torch.cat([history, noise], 2)
    return noise - velocity(model, frames, timesteps, text, positions, sees)[:, :, -2:]


@pytest.mark.parametrize(("window", "sink"), [(6, 2), (5, 1), (4, 0)])
def test_a_long_video_is_one_masked_pass(window, sink):
    run = opened(f"plugins.sampler={{window={window}, sink={sink}, positions='absolute'}}")
    request, video = made(run, 16)
    positions = list(range(16))
    sees = in_window(positions, 2, window, sink)
    expected = next_chunk(
        run, video[:, :, :14], noise_at(request, 14), request.text, positions, sees
    )
    assert relative_error(video[:, :, 14:], expected) < 1e-5


def test_relative_positions_put_the_sink_just_before_the_window():
    """The oracle gives each chunk its own copy of the sink, in the place where it sees that."""
    run = opened("plugins.sampler={window=6, sink=2, positions='relative'}")
    request, video = made(run, 12)
    starts = [6, 8, 10]  # of the chunks that no longer see frames 2 and 3
    positions = [start - 4 + frame for start in starts for frame in (0, 1)] + list(range(12))
    sees = torch.block_diag(*torch.ones(3, 2, 2), in_window(list(range(12)), 2, 6, 2)).bool()
    for number, start in enumerate(starts):
        own = slice(6 + start, 6 + start + 2)
        sees[own, 6:8], sees[own, 2 * number : 2 * number + 2] = False, True
    history = torch.cat([*[video[:, :, :2]] * 3, video[:, :, :10]], 2)
    expected = next_chunk(run, history, noise_at(request, 10), request.text, positions, sees)
    assert relative_error(video[:, :, 10:], expected) < 1e-5
    assert torch.equal(made(opened("plugins.sampler={window=6, sink=2}"), 12)[1], video)

    noisy = torch.cat([video[:, :, :10], noise_at(request, 10)], 2)
    timesteps, expert = torch.tensor([[0.0] * 10 + [1000.0] * 2] * 2), sampler_of(run).student.at(0)
    in_one_call = noisy - expert(noisy, timesteps, request.text, causal=sampler_of(run).causal)
    assert relative_error(in_one_call[:, :, 10:], expected) < 1e-5


@pytest.mark.parametrize("start", [1022, 10**6])
@torch.no_grad()
def test_positions_go_on_past_the_stock_table(start):
    """With no sink only distances count, so a late chunk must be made as an early one is."""
    run = opened()
    request, expert = Request.of(run, PROMPTS, seed=0), sampler_of(run).student.at(0)
    earlier, noisy = request.noise("noise.0").split(2, dim=2)[:2]
    cache = Cache(Causal(2, window=4))
    cache.start = start
    expert(earlier, torch.zeros(2), request.text, cache=cache)
    cache.append(cache.take_features().layers)
    actual = noisy - expert(noisy, torch.full((2,), 1000.0), request.text, cache=cache)
    frames = [0, 1, 2, 3]
    expected = next_chunk(run, earlier, noisy, request.text, frames, in_window(frames, 2))
    assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("window", "sink", "kept"),
    [(6, 2, [0, 1, 8, 9]), (8, 2, [0, 1, 6, 7, 8, 9]), (6, 1, [0, 1, 6, 7, 8, 9]), (4, 0, [8, 9])],
)
def test_after_a_switch_the_cache_is_one_built_afresh(window, sink, kept):
    run = opened(f"plugins.sampler={{window={window}, sink={sink}, positions='absolute'}}")
    text = family_of(run).codec.encode_text([OTHER])
    (request, video), (_, unswitched) = made(run, 12, switches={10: text}), made(run, 12)
    assert torch.equal(video[:, :, :10], unswitched[:, :, :10])
    positions, text = [*kept, 10, 11], text.expand(2, -1, -1)
    sees = in_window(positions, 2, window, sink)
    expected = next_chunk(run, video[:, :, kept], noise_at(request, 10), text, positions, sees)
    assert relative_error(video[:, :, 10:], expected) < 1e-5

    # The cache itself: each layer's values are those of the oracle's pass over the kept frames.
    past, sampler = Past(sampler_of(run).causal), sampler_of(run).sampler
    for chunk in video[:, :, :10].split(2, dim=2):
        past.add(chunk)
    with torch.no_grad():
        state = sampler.recached(past, text, request.noise, "F")
        next(sampler.stream(text, request.noise, "F", state))
    (cache,), model, values = state.caches.values(), stock_copy(run.roles["student"].module), []
    for block in model.blocks:
        block.attn1.to_v.register_forward_hook(lambda _, __, out: values.append(out))
    velocity(model, video[:, :, kept], [0, 0], text, kept, sees[:-2, :-2])
    for layer, expected in enumerate(values):
        held = torch.cat([value for _, value in cache.history(layer, 2)], 2).transpose(1, 2)
        seen = expected[:, sees[-1, :-2].repeat_interleave(4)]
        assert relative_error(held.flatten(2), seen) < 1e-5


def test_a_video_begins_as_the_shorter_ones_of_its_seed():
    run = opened(recipe=shallow(MAIN))
    request, video = made(run, 14, "FPPP")
    assert torch.equal(video[:, :, :6], request.latents(sampler_of(run).sampler, "FPPP"))
    assert torch.equal(video[:, :, :10], made(run, 9, "FPPP")[1])
    assert not torch.equal(noise_at(request, 6), noise_at(request, 0))


@pytest.mark.parametrize("kind", ["Wan2.1", "Wan2.2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_streamed_decoding_is_the_vaes_decode(kind, dtype, pipeline, image_pipeline):
    folder = pipeline if kind == "Wan2.1" else image_pipeline("replacing")
    codec = WanCodec(ModelFolder(Location(folder)), torch.device("cpu"))
    latents = torch.randn(2, 4, 7, 2, 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    codec.vae.to(dtype)
    mean, deviation = (torch.tensor(codec.vae.config[f"latents_{n}"]) for n in ("mean", "std"))
    expected = codec.vae.decode((latents.movedim(1, 4) * deviation + mean).movedim(4, 1)).sample
    decode = codec.decoder()
    pieces = [decode(piece) for piece in latents.split([3, 1, 3], dim=2)]
    assert [piece.shape[2] for piece in pieces] == [9, 4, 12]
    assert relative_error(torch.cat(pieces, dim=2), expected) < 1e-5
    if dtype == torch.float64:  # in float32 `decode` itself moves a pixel by 1e-5 with its batch
        assert (torch.cat(pieces, dim=2) - expected).abs().max() < 1e-10


def frames_of(path):
    with av.open(str(path)) as container:
        return torch.stack([torch.tensor(f.to_ndarray(format="rgb24")) for f in container.decode()])


def test_sample_streams_exactly_the_frames_asked_for(cli):
    options = "--prompt", PROMPTS[0], "--prompt", PROMPTS[1], "--batch", 2, "--schedule", "F"
    printed = cli(
        "sample", RECIPE, *options, "--frames", 21, "--switch", 1.5, OTHER, "--output", "v"
    ).err
    assert "a chunk sees 6 latent frames" in printed
    entry = json.loads(Path("v/prompts.jsonl").read_text().splitlines()[1])
    assert (entry["frames"], entry["switch"]) == (21, [[1.5, OTHER]])
    assert f"{entry['frames_per_second']:.1f} a second" in printed
    assert 0 < entry["seconds_to_first_frame"] < 21 / entry["frames_per_second"]

    run = opened()
    codec = family_of(run).codec
    _, latents = made(run, 21, switches={10: codec.encode_text([OTHER])})  # 1.5 s is frame 9
    expected = (codec.decode(latents)[1, :, :21].permute(1, 2, 3, 0) + 1) * 127.5
    written = frames_of("v/00001.mp4")[:, 4::8, 4::8]
    assert written.shape == expected.shape
    assert (written - expected).abs().mean((1, 2, 3)).max() < 4
    assert sorted(path.name for path in Path("v").glob("*.mp4")) == ["00000.mp4", "00001.mp4"]


@pytest.mark.parametrize(("chunks", "frames"), [(True, 30), (False, 9)])
def test_with_wans_vae_a_video_has_the_frames_asked_for(cli, pipeline, chunks, frames):
    tiny = ["plugins.nano.enabled=false", f"plugins.wan={{model='{pipeline}', frames=5}}"]
    tiny += ["plugins.sampler.chunk_frames=2"] if chunks else []
    cli("sample", "dmd", *flags(tiny), "--prompt", "a", "--frames", frames, "--output", "v")
    assert len(frames_of("v/00000.mp4")) == frames


@pytest.mark.parametrize(
    ("recipe", "asked", "cause"),
    [
        ("dmd", ["--switch", "0.5", "a"], "needs a causal model"),
        ("causal_cd", ["--switch", "a", "0.5"], "a time in seconds"),
        ("causal_cd", ["--switch", "nan", "a"], "a time in seconds"),
        ("causal_cd", ["--switch", "0.5", " "], "a prompt must have"),
        ("causal_cd", ["--frames", "12", "--switch", "1.9", "a"], "no chunk begins that late"),
        ("causal_cd", ["--switch", "0.1", "a", "--switch", "0.2", "b"], "the same chunk"),
        ("causal_cd", ["--frames", "12", "--vbench"], "no --frames"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cli, recipe, asked, cause):
    assert cause in cli("sample", recipe, "--prompt", "a", *asked, "--output", "v", status=2).err
    assert not Path("v").exists()


@pytest.mark.slow
def test_eval_scores_the_start_the_end_and_the_drift(cli):
    options = "--schedule", "F", "--samples", 48, "--json"
    rows = json.loads(cli("eval", RECIPE, *options, "--frames", 14, "--output", "scores").out)
    run = opened()
    short, judge = evaluate(run, ["F"], 48)["F"], run.services["judge"]
    prompts = [*judge.prompts] * 2
    chunks = LongVideo(run, 14).latents(Request.of(run, prompts, seed=0), "F")
    last_clip = judge.decode(torch.cat(list(chunks), dim=2)[:, :, 8:])
    end = judge.summarise(judge.measure(last_clip, prompts), prompts)
    assert list(rows) == ["F", "F end", "F drift"]
    assert rows["F"]["error"] == pytest.approx(short["error"])
    assert rows["F end"]["error"] == pytest.approx(end["error"])
    assert rows["F drift"]["error"] == pytest.approx(end["error"] - short["error"], abs=1e-6)
    assert rows["F"]["tflop"] > 2 * short["tflop"]
    assert "more than the 6" in cli("eval", RECIPE, "--frames", 6, status=2).err
    assert "causal model" in cli("eval", "dmd", "--frames", 12, status=2).err


def test_an_end_is_paired_with_the_other_schedules_end(cli):
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    own = [plugin("colour", "MeanColour"), "plugins.scores={siglip=false, teacher_steps=1}"]
    own += ["plugins.scores.cache=cache"]
    options = "--prompts", "prompts.txt", "--samples", 4, "--schedule", "F", "--against", "FF"
    rows = json.loads(cli("eval", RECIPE, *options, *flags(own), "--frames", 14, "--json").out)

    run = opened()

    def colours_at_the_end(schedule):
        chunks = LongVideo(run, 14).latents(Request.of(run, PROMPTS * 2, seed=0), schedule)
        end = family_of(run).codec.decode(torch.cat(list(chunks), dim=2)[:, :, 8:])
        return end.clamp(-1, 1).mean((3, 4)).double() + 1

    def distance(first, second):
        return (1 - torch.cosine_similarity(first, second)).mean().item()

    one, two = colours_at_the_end("F"), colours_at_the_end("FF")
    expected = distance(one, two) / distance(two[:2], two[2:])
    assert rows["F end"]["paired_distance"] == pytest.approx(expected, rel=1e-3)
    assert rows["FF drift"]["paired_distance"] == pytest.approx(0, abs=1e-9)
