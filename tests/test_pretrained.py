"""What is loaded through diffusers, transformers and tokenizers."""

import json
import shutil
import string
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModel, UMT5EncoderModel

from fvtrain import Location, Run, UsageError, load_recipe
from fvtrain_plugins.api import load_pretrained, sampler_of
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.published import NEGATIVE_PROMPT
from fvtrain_plugins.wan.sources import ModelFolder
from helpers import relative_error


def with_config(source, **changes):
    folder = Path(shutil.copytree(source, "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture
def dino(features):
    return features[0].partition("=")[2]


def test_a_config_cannot_choose_an_attention_kernel_from_the_hub(dino):
    folder = with_config(dino, attn_implementation="kernels-community/flash-attn2")
    assert load_pretrained(AutoModel, folder).config._attn_implementation == "sdpa"


def test_a_models_own_code_is_neither_run_nor_asked_about(dino, monkeypatch):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    folder = with_config(dino, model_type="own", auto_map=classes)
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(UsageError, match="contains custom code"):
        load_pretrained(AutoModel, folder)


def test_a_quantiser_is_refused_before_it_can_fetch_its_kernels(pipeline):
    folder = with_config(pipeline / "text_encoder", quantization_config={"quant_method": "fp8"})
    with pytest.raises(UsageError, match="has a quantization_config"):
        load_pretrained(UMT5EncoderModel, folder)


def test_prompts_get_the_ids_of_the_folders_own_tokenizer(pipeline):
    """As umT5's, this one has <s> where T5 has <unk>, and falls back to bytes."""
    shutil.copytree(pipeline, "model")
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", "<0xC3>", "<0xA9>", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in pieces], 3, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.save("model/tokenizer/tokenizer.json")
    codec = WanCodec(ModelFolder(Location("./model")), torch.device("cpu"))
    encoder = UMT5EncoderModel.from_pretrained(pipeline / "text_encoder")
    for prompt, ids in {"a 猫é": [4, 7, 4, 3, 1], "é": [4, 5, 6, 1], "b" * 600: None}.items():
        ids = ids or [4, *[8] * 510, 1]
        (text,) = codec.encode_text([prompt])
        assert relative_error(text[: len(ids)], encoder(torch.tensor([ids]))[0][0]) < 1e-5, prompt
        assert not text[len(ids) :].any()


@pytest.mark.parametrize(
    ("kind", "first_words"),
    [
        ("clip", "镜头晃动，"),
        ("first_and_last", "镜头切换，镜头晃动，"),
        ("experts", ""),
        ("replacing", ""),
    ],
)
def test_each_kind_of_image_model_has_its_own_negative_prompt(image_pipeline, kind, first_words):
    model = f"plugins.wan={{model='{image_pipeline(kind)}', frames=5, height=32, width=32}}"
    run = Run(load_recipe("dmd", ["plugins.nano.enabled=false", model]), check=False)
    assert sampler_of(run).negative_prompt == first_words + NEGATIVE_PROMPT
