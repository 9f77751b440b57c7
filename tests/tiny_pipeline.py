"""Complete stock Wan pipelines with small random weights."""

import string

TRANSFORMER = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 16,
    "freq_dim": 32,
    "ffn_dim": 40,
    "num_layers": 3,
}
VAE = {
    "base_dim": 4,
    "z_dim": 4,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "latents_mean": [0.1, -0.2, 0.3, 0.0],
    "latents_std": [0.5, 1.5, 0.8, 2.0],
}


def stock_transformer(seed=0, **config):
    import torch
    from diffusers import WanTransformer3DModel

    torch.manual_seed(seed)
    model = WanTransformer3DModel(**TRANSFORMER | config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:  # as built, these are all ones or zeros, and would hide a mix-up
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def save_pipeline(folder, boundary=None, transformer=None, vae=VAE):
    import torch
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    config = TRANSFORMER | (transformer or {})
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, ",", "."]
    torch.manual_seed(0)
    encoder = UMT5Config(
        vocab_size=len(pieces),
        d_model=config["text_dim"],
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
    )
    WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=UMT5EncoderModel(encoder),
        vae=AutoencoderKLWan(**vae),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=stock_transformer(1, **config),
        transformer_2=stock_transformer(2, **config) if boundary else None,
        boundary_ratio=boundary,
    ).save_pretrained(folder)
    return folder


CONCATENATING = {"in_channels": 12}  # the latents, a mask of four, and the image's latents
WITH_CLIP = CONCATENATING | {"image_dim": 8, "added_kv_proj_dim": 24}
CLIP_TOKENS = 5
WAN_2_2_VAE = VAE | {
    "decoder_base_dim": 4,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
IMAGE_KINDS = {
    "clip": WITH_CLIP,
    "first_and_last": WITH_CLIP | {"pos_embed_seq_len": 2 * CLIP_TOKENS},
    "experts": CONCATENATING,
    "replacing": {},
}


def save_image_pipeline(folder, kind):
    """Like Wan2.1 I2V, Wan2.1 FLF2V, Wan2.2 I2V-A14B or Wan2.2 TI2V-5B."""
    import torch
    from diffusers import WanImageToVideoPipeline, WanPipeline
    from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

    boundary, vae = 0.9 if kind == "experts" else None, WAN_2_2_VAE if kind == "replacing" else VAE
    config = IMAGE_KINDS[kind] | {"num_layers": 2}
    text_only = save_pipeline(folder / "parts", boundary, config, vae)
    parts = WanPipeline.from_pretrained(text_only).components
    if "image_dim" in IMAGE_KINDS[kind]:
        sizes = {"hidden_size": 8, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
        config = CLIPVisionConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
        parts["image_encoder"] = CLIPVisionModel(config)
        parts["image_processor"] = CLIPImageProcessor(size=16, crop_size=16)
    if kind == "first_and_last":
        torch.nn.init.normal_(parts["transformer"].condition_embedder.image_embedder.pos_embed)
    WanImageToVideoPipeline(
        **parts, boundary_ratio=boundary, expand_timesteps=kind == "replacing"
    ).save_pretrained(folder / kind)
    return folder / kind


def save_decoder(path="taew.safetensors", channels=4, patch=1):
    """Random weights in TAEHV's layout."""
    import torch
    from safetensors.torch import save_file

    shapes = {"1": (256, channels, 3), "22": (3 * patch**2, 64, 3)}
    for first, width, narrower in zip((3, 9, 15), (256, 128, 64), (128, 64, 64), strict=True):
        for block in range(first, first + 3):
            shapes |= {f"{block}.conv.{n}": (width, width * (1 + (n == 0)), 3) for n in (0, 2, 4)}
        shapes[f"{first + 4}.conv"] = (2 * width, width, 1)  # the first has rows to spare
        shapes[f"{first + 5}"] = (narrower, width, 3)
    torch.manual_seed(0)
    weights = {"encoder.0.weight": torch.zeros(1)}
    for name, (outputs, inputs, side) in shapes.items():
        weight = torch.randn(outputs, inputs, side, side) / (inputs * side**2) ** 0.5
        weights[f"decoder.{name}.weight"] = weight.half()
        if side == 3 and name not in ("8", "14", "20"):
            weights[f"decoder.{name}.bias"] = torch.rand(outputs).half() / 10
    weights["decoder.22.weight"] /= 20  # so that few pixels are clipped
    weights["decoder.22.bias"] += 0.4
    save_file(weights, path)
    return path
