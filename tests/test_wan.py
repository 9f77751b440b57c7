"""Our Wan forward and loaders, against stock diffusers."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from safetensors.torch import save_file

from fvtrain import UsageError
from fvtrain_plugins.api import Cache
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.sampling.source import sampling_run
from fvtrain_plugins.wan.keys import to_original
from fvtrain_plugins.wan.transformer import Wan
from helpers import identical, relative_error
from tiny_pipeline import TRANSFORMER, stock_transformer

PER_FRAME = 6
LAYOUTS = [Causal(2), Causal(1, window=3), Causal(2, window=5, sink=1), Causal(2, window=5, sink=3)]


@pytest.fixture
def models():
    stock = stock_transformer()
    ours = Wan(stock.config)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@pytest.fixture
def inputs():
    torch.manual_seed(3)
    return torch.randn(2, 4, 8, 4, 6), torch.rand(2, 8) * 1000, torch.randn(2, 5, 16)


def frame_mask(causal, frames):
    """Who sees whom, written from the definition and not from `Causal.history`."""
    query, key = torch.arange(frames)[:, None], torch.arange(frames)
    end = (query // causal.chunk_frames + 1) * causal.chunk_frames
    recent = key >= end - ((causal.window or frames) - causal.sink)
    return (key < end) & (recent | (key < causal.sink))


def masked(stock, mask):
    tokens = mask.repeat_interleave(PER_FRAME, 0).repeat_interleave(PER_FRAME, 1)

    class Masked(WanAttnProcessor):
        def __call__(self, attn, hidden, text, _, rotary):
            return super().__call__(attn, hidden, text, tokens[None, None], rotary)

    for block in stock.blocks:
        block.attn1.set_processor(Masked())
    return lambda x, t, text: stock(x, t.repeat_interleave(PER_FRAME, 1), text).sample


def assert_same_values_and_gradients(ours, stock, output, expected):
    assert relative_error(output, expected) < 1e-5
    weight = torch.randn_like(output)
    (output * weight).sum().backward()
    (expected * weight).sum().backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    torch.testing.assert_close(
        gradients, {n: p.grad for n, p in stock.named_parameters()}, atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cross_attn_norm": False, "out_channels": None},
        {"image_dim": 8, "added_kv_proj_dim": 24, "pos_embed_seq_len": 10},
    ],
)
def test_a_seed_gives_the_parameters_of_stock_in_their_order(changes):
    parameters = []
    for build in (Wan, WanTransformer3DModel.from_config):
        torch.manual_seed(0)
        parameters.append(dict(build(TRANSFORMER | changes).named_parameters()))
    assert list(parameters[0]) == list(parameters[1]) and identical(*parameters)


def test_bidirectional_equals_stock(models, inputs):
    (ours, stock), (x, t, text) = models, inputs
    assert_same_values_and_gradients(
        ours, stock, ours(x, t[:, 0], text), stock(x, t[:, 0], text).sample
    )


@pytest.mark.parametrize("causal", LAYOUTS)
def test_block_causal_equals_stock_with_a_mask(models, inputs, causal):
    ours, stock = models
    expected = masked(stock, frame_mask(causal, 8))(*inputs)
    assert_same_values_and_gradients(ours, stock, ours(*inputs, causal=causal), expected)


@pytest.mark.parametrize("causal", LAYOUTS)
def test_teacher_forced_and_cached_equal_stock_with_a_mask(models, inputs, causal):
    (ours, stock), (x, t, text) = models, inputs
    clean, size = torch.randn_like(x), causal.chunk_frames
    cache, cached, expected = Cache(causal), [], []
    for start in range(0, 8, size):
        own = slice(start, start + size)
        with torch.no_grad():
            cached.append(ours(x[:, :, own], t[:, own], text, cache=cache))
            ours(clean[:, :, own], torch.zeros(2), text, cache=cache, keys_only=True)
            cache.append(cache.take_features().layers)
        so_far = torch.cat([clean[:, :, :start], x[:, :, own]], dim=2)
        times = torch.cat([torch.zeros(2, start), t[:, own]], dim=1)
        expected.append(
            masked(stock, frame_mask(causal, start + size))(so_far, times, text)[:, :, own]
        )
    expected = torch.cat(expected, dim=2)
    assert relative_error(torch.cat(cached, dim=2), expected) < 1e-5
    assert_same_values_and_gradients(
        ours, stock, ours(x, t, text, causal=causal, clean=clean), expected
    )


def test_a_window_bounds_the_cache():
    cache = Cache(Causal(2, window=5, sink=1))
    for _ in range(50):
        cache.append([(torch.zeros(1, 1, 4, 2),) * 2])
    assert len(cache._chunks) == 2
    assert sum(key.shape[2] for key, _ in cache.history(0, 1)) == 3 * 2


def load(pipeline, **student):
    tables = {"wan": {"model": str(pipeline), "roles": {"student": student}}, "sampler": {}}
    run = sampling_run(tables, Path.cwd(), ())
    run.call("setup")
    return run


def loaded(pipeline, **student):
    return load(pipeline, **student).roles["student"].module.state_dict()


def original_names(weights, prefix=""):
    return {prefix + to_original(name): tensor for name, tensor in weights.items()}


def test_original_names_are_those_that_diffusers_converts(pipeline):
    weights = stock_transformer(5).state_dict()
    save_file(original_names(weights), "wan.safetensors")
    config = str(pipeline / "transformer")
    converted = WanTransformer3DModel.from_single_file(
        "wan.safetensors", config=config, local_files_only=True
    )
    assert "head.modulation" in original_names(weights)
    assert identical(converted.state_dict(), weights)
    assert identical(loaded(pipeline, weights="wan.safetensors"), weights)


def test_loads_sharded_diffusers_and_original_folders(pipeline):
    stock = stock_transformer(5)
    stock.save_pretrained("sharded", max_shard_size="20KB")
    assert identical(loaded(pipeline, model="sharded"), stock.state_dict())
    Path("original").mkdir()
    save_file(original_names(stock.state_dict()), "original/diffusion_pytorch_model.safetensors")
    config = {
        "dim": 24,
        "num_heads": 2,
        "in_dim": 4,
        "out_dim": 4,
        "model_type": "t2v",
        "text_len": 512,
    }
    shared = {key: TRANSFORMER[key] for key in ("ffn_dim", "freq_dim", "text_dim", "num_layers")}
    Path("original/config.json").write_text(json.dumps(config | shared))
    assert identical(loaded(pipeline, model="original"), stock.state_dict())


def test_loads_a_hub_id_from_the_hub_cache(pipeline, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--lab--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / commit).symlink_to(pipeline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert identical(loaded("lab/tiny"), stock_transformer(1).state_dict())
    with pytest.raises(UsageError, match="'lab/absent' is no local folder"):
        load("lab/absent")


def test_loads_self_forcing_checkpoints(pipeline):
    raw, average = stock_transformer(5).state_dict(), stock_transformer(6).state_dict()
    wrapped = {
        name.replace("blocks.1.", "blocks.1._checkpoint_wrapped_module._orig_mod."): tensor
        for name, tensor in original_names(average, "model._fsdp_wrapped_module.").items()
    }
    torch.save(
        {"generator": original_names(raw, "model."), "generator_ema": wrapped, "step": 3},
        "model.pt",
    )
    assert identical(loaded(pipeline, weights="model.pt"), average)
    assert identical(loaded(pipeline, weights="model.pt", key="generator"), raw)
    with pytest.raises(UsageError, match="Did you mean 'generator_ema'"):
        load(pipeline, weights="model.pt", key="generator_emma")


def test_weights_that_do_not_fit_are_named_unless_strictness_is_off(pipeline):
    weights = stock_transformer(5).state_dict()
    partial = {name: tensor for name, tensor in weights.items() if name != "proj_out.bias"}
    save_file(partial | {"extra": torch.zeros(1)}, "partial.safetensors")
    with pytest.raises(
        UsageError, match=r"partial.safetensors.*1 missing \(proj_out.bias\).*extra"
    ):
        load(pipeline, weights="partial.safetensors")
    expected = stock_transformer(1).state_dict() | partial
    assert identical(loaded(pipeline, weights="partial.safetensors", strict=False), expected)
    save_file(stock_transformer(ffn_dim=8).state_dict(), "narrow.safetensors")
    with pytest.raises(UsageError, match=r"narrow.safetensors.*is \[8, 24\], not \[40, 24\]"):
        load(pipeline, weights="narrow.safetensors")


def test_a_pickle_that_would_run_code_is_refused(pipeline):
    class MakesAFile:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"generator": MakesAFile()}, "model.pt", pickle_module=pickle)
    with pytest.raises(UsageError, match="other than plain data"):
        load(pipeline, weights="model.pt")
    assert not Path("ran").exists()


def test_text_equals_the_stock_pipelines(pipeline):
    prompts = ["a  cat，“running” &amp;amp; jumping", "dog " * 400]
    expected, _ = WanPipeline.from_pretrained(pipeline).encode_prompt(
        prompts, do_classifier_free_guidance=False, max_sequence_length=512
    )
    torch.testing.assert_close(
        load(pipeline).services["family"].codec.encode_text(prompts), expected
    )
