"""A Wan block with diffusers' parameters and a forward that changes no state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fvtrain import keeping_attention
from fvtrain_plugins.model.causal import Context, KeyValue, KvSlots
from fvtrain_plugins.operators.plain import PLAIN, Operators
from fvtrain_plugins.wan.layers import Attention, feed_forward, modulation_table, width_of
from fvtrain_plugins.wan.sequence import TokenSplit
from fvtrain_plugins.weights.lora_layers import with_adapter


class Call:
    """What the blocks of one forward share. A plain class, so that FSDP passes it untouched."""

    def __init__(
        self,
        rotation: Tensor,
        split: TokenSplit,
        attend: Callable[..., Tensor] | None = None,
        adapter: str | None = None,
        operators: Operators = PLAIN,
        heads: int = 1,
        ffn_tokens: int | None = None,
    ) -> None:
        self.rotation = rotation[split.local]
        self.angles = operators.angles(self.rotation.flatten(1), heads)
        self.split = split
        self.attend = attend or operators.attend
        self.gated = False
        self.adapter = adapter
        self.operators = operators
        self.ffn_tokens = ffn_tokens
        # A control's second attention: its layer in `attn1`, and the values of this rank's tokens.
        self.second_layer = ""
        self.second_values: Tensor | None = None

    def project(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Apply a linear layer with this call's LoRA adapter."""
        return with_adapter(layer, x, layer(x), self.adapter)

    def project_with_gelu(self, layer: nn.Module, x: Tensor) -> Tensor:
        if self.adapter is None:
            return self.operators.linear_gelu(layer, x)
        return self.operators.gelu(self.project(layer, x))


class Block(nn.Module):
    ffn: Any
    to_gate_compress: nn.Linear  # sparse attention adds it

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, self.eps = width_of(config), config["eps"]
        self.attn1 = Attention(config)
        self.attn2 = Attention(config, config.get("added_kv_proj_dim"))
        self.norm2 = nn.LayerNorm(width, self.eps) if config["cross_attn_norm"] else nn.Identity()
        self.ffn = feed_forward(width, config["ffn_dim"], width, gelu="tanh")
        self.scale_shift_table = modulation_table(6, width)

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        text: Tensor | Context,
        call: Call,
        history: Sequence[KeyValue] | KvSlots = (),
        keys_only: bool = False,
        image: Tensor | None = None,
    ) -> tuple[Tensor, KeyValue, Context]:
        """Return the tokens, their keys and values, and those of the text and the image.

        `text` and `image` are embeddings, or `text` is the context that an earlier call returned.
        """
        table = self.scale_shift_table + modulation
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = table.unbind(2)
        operators, eps = call.operators, self.eps

        normed = operators.modulate(x, shift, scale, eps)
        key_value = self._keys_and_values(normed, call)
        if isinstance(history, KvSlots):
            key_value = history.fill(key_value)
        if isinstance(text, Tensor):
            text = self._context(text, image, call)
        if keys_only:
            return x, key_value, text
        x = operators.add_gated(x, self._attend_to_video(normed, key_value, history, call), gate)
        x = x + self._attend_to_text(x, text, call)
        normed = operators.modulate(x, ffn_shift, ffn_scale, eps)
        return operators.add_gated(x, self._feed_forward(normed, call), ffn_gate), key_value, text

    def _feed_forward(self, x: Tensor, call: Call) -> Tensor:
        if call.ffn_tokens and x.shape[1] > call.ffn_tokens:
            pieces = x.split(call.ffn_tokens, dim=1)
            return torch.cat([self._feed_forward(piece, call) for piece in pieces], dim=1)
        widen, _, narrow = self.ffn.net
        return call.project(narrow, call.project_with_gelu(widen.proj, x))

    def _keys_and_values(self, normed: Tensor, call: Call) -> KeyValue:
        attention, to_heads = self.attn1, call.split.to_heads
        key = self._query_or_key(attention.to_k, attention.norm_k, normed, call, "key")
        value = _by_head(call.project(attention.to_v, normed), attention)
        if call.second_layer:
            value = _interleaved(
                value, self._second(call).before("value", value, call.second_values)
            )
        return to_heads(key), to_heads(value)

    def _query_or_key(
        self, layer: nn.Module, norm: nn.RMSNorm, normed: Tensor, call: Call, part: str
    ) -> Tensor:
        x = call.project(layer, normed)
        rotated = _by_head(_normed(call, norm, x, call.angles), self.attn1)
        if not call.second_layer:
            return rotated
        plain = _by_head(_normed(call, norm, x), self.attn1)
        return _interleaved(rotated, self._second(call).before(part, plain, call.second_values))

    def _second(self, call: Call) -> Any:
        return getattr(self.attn1, call.second_layer)

    def _context(self, text: Tensor, image: Tensor | None, call: Call) -> Context:
        attention = self.attn2
        key = _normed(call, attention.norm_k, call.project(attention.to_k, text))
        value = call.project(attention.to_v, text)
        text_context = call.operators.text_keys(key, value, attention.heads)
        if image is None:
            return text_context
        key = _normed(call, attention.norm_added_k, call.project(attention.add_k_proj, image))
        value = call.project(attention.add_v_proj, image)
        return text_context + call.operators.text_keys(key, value, attention.heads)

    def _attend_to_video(
        self, normed: Tensor, key_value: KeyValue, history: Sequence[KeyValue] | KvSlots, call: Call
    ) -> Tensor:
        attention, split = self.attn1, call.split
        query = self._query_or_key(attention.to_q, attention.norm_q, normed, call, "query")
        inputs = [split.to_heads(query), *_joined(history, key_value)]
        if call.gated:
            inputs.append(split.to_heads(_by_head(self.to_gate_compress(normed), attention)))
        with keeping_attention():
            attended = call.attend(*inputs)
        attended = split.to_tokens(attended)
        if not call.second_layer:
            return call.project(attention.to_out[0], attended.flatten(2))
        usual, second = attended.unflatten(2, (-1, 2)).unbind(3)
        added: Tensor = self._second(call).after(second, call.second_values)
        return call.project(attention.to_out[0], usual.flatten(2)) + added

    def _attend_to_text(self, x: Tensor, context: Context, call: Call) -> Tensor:
        attention, norm = self.attn2, self.norm2
        if not isinstance(norm, nn.Identity):
            x = call.operators.layer_norm(x, norm.weight, norm.bias, norm.eps)
        query = _normed(call, attention.norm_q, call.project(attention.to_q, x))
        key, value, *image_context = context
        attended = call.operators.attend_to_text(query, key, value, attention.heads)
        if image_context:  # the image is attended to separately
            key, value = image_context
            attended = attended + call.operators.attend_to_text(query, key, value, attention.heads)
        return call.project(attention.to_out[0], attended)


def _normed(call: Call, norm: nn.RMSNorm, x: Tensor, angles: Tensor | None = None) -> Tensor:
    assert norm.eps is not None
    return call.operators.rms_rope(x, norm.weight, angles, norm.eps)


def _by_head(x: Tensor, attention: Attention) -> Tensor:
    batch, tokens, width = x.shape
    return x.view(batch, tokens, attention.heads, width // attention.heads)


def _interleaved(usual: Tensor, second: Tensor) -> Tensor:
    """The second attention is as many heads again, so it shares masks, caches and exchanges."""
    return torch.stack([usual, second], dim=3).flatten(2, 3)


def _joined(history: Sequence[KeyValue] | KvSlots, key_value: KeyValue) -> KeyValue:
    if isinstance(history, KvSlots):
        return history.keys, history.values
    if not history:
        return key_value
    # Token by token, as they are stored, so that a GPU copies whole rows.
    key, value = (
        torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)
        for parts in zip(*history, key_value, strict=True)
    )
    return key, value
