"""The configs of the published Wan models, so that recipes can be checked with no download."""

from typing import Any


def _transformer(heads: int, layers: int, ffn: int, channels: int = 16) -> dict[str, Any]:
    return {
        "num_attention_heads": heads,
        "num_layers": layers,
        "ffn_dim": ffn,
        "in_channels": channels,
        "out_channels": channels,
    }


_SHARED = {"vae/config.json": {"z_dim": 16}, "text_encoder/config.json": {"d_model": 4096}}
_SMALL, _LARGE = _transformer(12, 30, 8960), _transformer(40, 40, 13824)
_CONCATENATING = _LARGE | {"in_channels": 36}
_WITH_CLIP = _CONCATENATING | {"image_dim": 1280, "added_kv_proj_dim": 5120}
_WAN_2_1_I2V = {
    **_SHARED,
    "transformer/config.json": _WITH_CLIP,
    "image_encoder/config.json": {"hidden_size": 1280, "image_size": 224, "patch_size": 14},
}

PUBLISHED: dict[str, dict[str, dict[str, Any]]] = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _SHARED | {"transformer/config.json": _SMALL},
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": _SHARED | {"transformer/config.json": _LARGE},
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": {
        **_SHARED,
        "transformer/config.json": _LARGE,
        "transformer_2/config.json": _LARGE,
        "model_index.json": {"boundary_ratio": 0.875},
    },
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _WAN_2_1_I2V,
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": _WAN_2_1_I2V,
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": {
        **_SHARED,
        "transformer/config.json": _CONCATENATING,
        "transformer_2/config.json": _CONCATENATING,
        "model_index.json": {"boundary_ratio": 0.9},
    },
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": {
        **_SHARED,
        "transformer/config.json": _transformer(24, 30, 14336, channels=48),
        "vae/config.json": {"z_dim": 48, "scale_factor_spatial": 16},
        "model_index.json": {"expand_timesteps": True},
    },
}

# What `WanTransformer3DModel` assumes where a config is silent.
DEFAULTS: dict[str, Any] = {
    **_LARGE,
    "patch_size": [1, 2, 2],
    "attention_head_dim": 128,
    "text_dim": 4096,
    "freq_dim": 256,
    "cross_attn_norm": True,
    "eps": 1e-6,
}

# Wan's stock negative prompt.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，"
    "最差质量，低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，"
    "画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，静止不动的画面，"
    "杂乱的背景，三条腿，背景人很多，倒着走"
)
# Wan2.1's image models add to it, by their number of images. Wan2.2's do not.
IMAGE_NEGATIVE_PROMPTS = {
    1: "镜头晃动，" + NEGATIVE_PROMPT,
    2: "镜头切换，镜头晃动，" + NEGATIVE_PROMPT,
}
