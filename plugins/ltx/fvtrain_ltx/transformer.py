"""diffusers' LTX transformer under its own parameter names, called as fvtrain calls a model."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from diffusers.models.transformers.transformer_ltx import (
    LTXVideoTransformer3DModel,
    LTXVideoTransformerBlock,
)
from einops import rearrange, repeat
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from fvtrain import keeping_attention
from fvtrain_plugins.api import ControlLayers, using_adapter

MASKED = -10_000.0  # what diffusers adds to the scores of padding


class Block(LTXVideoTransformerBlock):  # type: ignore[misc]
    def forward(
        self, *inputs: object, adapter: str | None, second: tuple[str, Tensor] | None
    ) -> Tensor:
        with using_adapter(self, adapter), keeping_attention(), ExitStack() as hooks:
            if second:
                attend = partial(_with_second_attention, *second)
                hooks.enter_context(self.attn1.register_forward_hook(attend, with_kwargs=True))
            tokens: Tensor = super().forward(*inputs)
        return tokens


def _with_second_attention(
    name: str, values: Tensor, attention: Any, _: object, inputs: dict[str, Any], usual: Tensor
) -> Tensor:
    """Add a control's own attention, such as the camera's."""
    layer, x = getattr(attention, name), inputs["hidden_states"]
    parts = {
        "query": attention.norm_q(attention.to_q(x)),
        "key": attention.norm_k(attention.to_k(x)),
        "value": attention.to_v(x),
    }
    query, key, value = (
        layer.before(part, y.unflatten(2, (attention.heads, -1)), values).transpose(1, 2)
        for part, y in parts.items()
    )
    attended = scaled_dot_product_attention(query, key, value).transpose(1, 2)
    total: Tensor = usual + layer.after(attended, values)
    return total


class Ltx(LTXVideoTransformer3DModel):  # type: ignore[misc]
    token_size: tuple[float, float, float]  # in seconds and pixels, which RoPE counts

    @classmethod
    def build(cls, config: Mapping[str, Any], token_size: tuple[float, float, float]) -> "Ltx":
        model: Ltx = cls.from_config(dict(config))
        model.token_size = token_size
        model.controls = ControlLayers(model.proj_in.out_features, patch=1)
        model.transformer_blocks = nn.ModuleList(
            _block(model.config) for _ in model.transformer_blocks
        )
        return model

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        *,
        adapter: str | None = None,
        layers: Sequence[int] = (),
        with_velocity: bool = False,
        **controls: Tensor,
    ) -> Tensor | list[Tensor]:
        self.controls.check(controls)
        batch, _, frames, rows, columns = latents.shape
        tokens = rearrange(latents, "b c f h w -> b (f h w) c").type_as(self.proj_in.weight)
        rotation = self.rope(tokens, frames, rows, columns, self.token_size)
        tokens = self.proj_in(tokens)
        if (added := self.controls.output_for("tokens", controls)) is not None:
            tokens = tokens + added
        second = self.controls.for_attention(controls, tokens.shape[1])
        if timesteps.ndim == 2:
            timesteps = repeat(timesteps, "b f -> b (f n)", n=rows * columns)
        embedded = self.time_embed(timesteps.flatten(), batch_size=batch, hidden_dtype=tokens.dtype)
        modulation, time = (part.unflatten(0, (batch, -1)) for part in embedded)
        if (added := self.controls.output_for("time", controls)) is not None:
            time = time + repeat(added, "b f d -> b (f n) d", n=rows * columns)
            modulation = self.time_embed.linear(self.time_embed.silu(time))
        is_padding = ~text.any(dim=2)  # fvtrain pads with zeros, and LTX does not attend to them
        bias = is_padding[:, None].type_as(tokens) * MASKED
        text = self.caption_projection(text.type_as(tokens))

        hidden = {}
        for index, block in enumerate(self.transformer_blocks):
            tokens = block(tokens, text, modulation, rotation, bias, adapter=adapter, second=second)
            if index in layers:
                hidden[index] = tokens.unflatten(1, (frames, rows, columns)).clone()
            if layers and not with_velocity and index == max(layers):
                return [hidden[layer] for layer in layers]

        shift, scale = (self.scale_shift_table + time[:, :, None]).unbind(2)
        tokens = self.proj_out(self.norm_out(tokens) * (1 + scale) + shift)
        velocity: Tensor = rearrange(tokens, "b (f h w) c -> b c f h w", h=rows, w=columns).clone()
        return [*(hidden[layer] for layer in layers), velocity] if layers else velocity


def _block(config: Any) -> Block:
    return Block(
        dim=config.num_attention_heads * config.attention_head_dim,
        num_attention_heads=config.num_attention_heads,
        attention_head_dim=config.attention_head_dim,
        cross_attention_dim=config.cross_attention_dim,
        qk_norm=config.qk_norm,
        activation_fn=config.activation_fn,
        attention_bias=config.attention_bias,
        attention_out_bias=config.attention_out_bias,
        eps=config.norm_eps,
        elementwise_affine=config.norm_elementwise_affine,
    )
