"""Wan2.1-1.3B's parts in their true widths, with random weights."""

import string
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

BLOCKS = 30


def transformer(seed: int, blocks: int) -> WanTransformer3DModel:
    torch.manual_seed(seed)
    return WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=blocks)


def write_pipeline(folder: Path, blocks: int) -> None:
    """Its text encoder has one layer, and a token for each letter."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    shape = {"d_model": 4096, "d_kv": 64, "num_heads": 64, "d_ff": 10240, "num_layers": 1}
    torch.manual_seed(0)
    WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=UMT5EncoderModel(UMT5Config(vocab_size=len(pieces), **shape)),
        vae=AutoencoderKLWan(),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=transformer(1, blocks),
    ).save_pretrained(folder, max_shard_size="300MB")
