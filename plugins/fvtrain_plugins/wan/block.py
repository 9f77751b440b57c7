"""A Wan block with diffusers' parameters and a forward that changes no state."""

from collections.abc import Callable, Sequence

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, scaled_dot_product_attention

from fvtrain import keeping_attention
from fvtrain_plugins.api import KeyValue, with_adapter
from fvtrain_plugins.wan.attention import rotate
from fvtrain_plugins.wan.sequence import TokenSplit


class Call:
    """What the blocks of one forward share. A plain class, so that FSDP passes it untouched."""

    def __init__(
        self,
        rotation: Tensor,
        split: TokenSplit,
        attend: Callable[..., Tensor] = scaled_dot_product_attention,
        adapter: str | None = None,
    ) -> None:
        self.rotation = rotation[split.own]
        self.split = split
        self.attend = attend
        self.gated = False
        self.adapter = adapter

    def project(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Apply a linear layer with this call's LoRA adapter."""
        return with_adapter(layer, x, layer(x), self.adapter)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Adaptive layer norm in fp32. Tokens come in equal groups; `shift` is [B, groups, 1, D]."""
    normed = layer_norm(x.float(), x.shape[-1:], eps=eps).unflatten(1, (shift.shape[1], -1))
    return torch.addcmul(shift, normed, 1 + scale).flatten(1, 2).type_as(x)


def _add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    groups = (gate.shape[1], -1)
    total = torch.addcmul(x.unflatten(1, groups), update.unflatten(1, groups), gate)
    return total.flatten(1, 2).type_as(x)


class Block(WanTransformerBlock):  # type: ignore[misc]
    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        text: Tensor | KeyValue,
        call: Call,
        history: Sequence[KeyValue] = (),
        keys_only: bool = False,
    ) -> tuple[Tensor, KeyValue, KeyValue]:
        """Return the tokens, their keys and values, and the text's keys and values.

        `text` is the embedded prompt, or the keys and values that an earlier call returned.
        """
        table = (self.scale_shift_table + modulation).unsqueeze(2)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.unbind(3)
        project, split, attention = call.project, call.split, self.attn1
        heads = (attention.heads, x.shape[-1] // attention.heads)

        normed = modulate(x, shift, scale, self.norm1.eps)
        key = attention.norm_k(project(attention.to_k, normed)).unflatten(2, heads)
        key = split.to_heads(rotate(key, call.rotation))
        value = split.to_heads(project(attention.to_v, normed).unflatten(2, heads))
        own = (key, value)
        if isinstance(text, Tensor):
            text = self._text_keys(text, call, heads)
        if keys_only:
            return x, own, text

        query = attention.norm_q(project(attention.to_q, normed)).unflatten(2, heads)
        query = split.to_heads(rotate(query, call.rotation))
        if history:
            key, value = (torch.cat(parts, dim=2) for parts in zip(*history, own, strict=True))
        inputs = [query, key, value]
        if call.gated:
            inputs.append(split.to_heads(self.to_gate_compress(normed).unflatten(2, heads)))
        with keeping_attention():
            attended = call.attend(*inputs)
        x = _add_gated(x, project(attention.to_out[0], split.to_tokens(attended).flatten(2)), gate)

        query = self.attn2.norm_q(project(self.attn2.to_q, self.norm2(x)))
        attended = scaled_dot_product_attention(query.unflatten(2, heads).transpose(1, 2), *text)
        x = x + project(self.attn2.to_out[0], attended.transpose(1, 2).flatten(2))

        normed = modulate(x, ffn_shift, ffn_scale, self.norm3.eps)
        inner = gelu(project(self.ffn.net[0].proj, normed), approximate="tanh")
        return _add_gated(x, project(self.ffn.net[2], inner), ffn_gate), own, text

    def _text_keys(self, text: Tensor, call: Call, heads: tuple[int, int]) -> KeyValue:
        key = self.attn2.norm_k(call.project(self.attn2.to_k, text))
        value = call.project(self.attn2.to_v, text)
        return key.unflatten(2, heads).transpose(1, 2), value.unflatten(2, heads).transpose(1, 2)
