"""Each operator in ordinary PyTorch. The faster forms are checked against these."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from fvtrain_plugins.operators.attention import Attention, GpuAttention


class Operators:
    """`x` is [B, tokens, width], and every result has its type. The arithmetic is in fp32.

    A sample's tokens come in equal groups. `shift`, `scale` and `gate` are [B, groups, width].
    """

    name = "plain"

    def __init__(self, attend: Attention = functional.scaled_dot_product_attention) -> None:
        self.attend = attend

    def __str__(self) -> str:
        backend = self.attend.backend if isinstance(self.attend, GpuAttention) else "PyTorch's"
        return f"{self.name} operators, {backend} attention"

    def modulate(self, x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        """layer_norm(x)·(1 + scale) + shift"""
        normed = functional.layer_norm(_wide(x), x.shape[-1:], eps=eps)
        groups = normed.unflatten(1, (shift.shape[1], -1))
        return (
            torch.addcmul(shift[:, :, None], groups, 1 + scale[:, :, None]).flatten(1, 2).type_as(x)
        )

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        wide = _wide(x)
        normed = functional.layer_norm(wide, x.shape[-1:], _wide(weight), _wide(bias), eps)
        return normed.type_as(x)

    def angles(self, rotation: Tensor, heads: int) -> Tensor:
        """What `rms_rope` takes, from the complex numbers [tokens, head size / 2] of one head.

        Here it is real, [tokens, head size], with the cosine and the sine of each pair's angle.
        """
        return torch.view_as_real(rotation).flatten(1)

    def rms_rope(self, x: Tensor, weight: Tensor, angles: Tensor | None, eps: float) -> Tensor:
        """RMS norm over the width. Then each head's pairs of channels rotate by their `angles`."""
        normed = functional.rms_norm(_wide(x), x.shape[-1:], _wide(weight), eps)
        if angles is None:
            return normed.type_as(x)
        cosine, sine = angles.unflatten(1, (1, -1, 2)).unbind(3)
        even, odd = normed.unflatten(2, (-1, cosine.shape[2], 2)).unbind(4)
        rotated = torch.stack([even * cosine - odd * sine, even * sine + odd * cosine], dim=4)
        return rotated.flatten(2).type_as(x)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        """x + update·gate"""
        groups = (gate.shape[1], -1)
        total = torch.addcmul(x.unflatten(1, groups), update.unflatten(1, groups), gate[:, :, None])
        return total.flatten(1, 2).type_as(x)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def linear_gelu(self, layer: nn.Module, x: Tensor) -> Tensor:
        return self.gelu(layer(x))

    def text_keys(self, key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        """What `attend_to_text` takes, and a rollout caches. Here [B, heads, tokens, head size]."""
        shape = (*key.shape[:2], heads, -1)
        return key.view(shape).transpose(1, 2), value.view(shape).transpose(1, 2)

    def attend_to_text(self, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        """`query` is laid out as `x` is."""
        batch, tokens, width = query.shape
        by_head = query.view(batch, tokens, heads, width // heads).transpose(1, 2)
        return self.attend(by_head, key, value).transpose(1, 2).reshape(batch, tokens, width)


PLAIN = Operators()


def in_force(chosen: Operators) -> Operators:
    """Higher and forward-mode derivatives need flash attention off, and the plain forms too."""
    is_forward_mode = forward_ad._current_level >= 0
    return PLAIN if is_forward_mode or not torch.backends.cuda.flash_sdp_enabled() else chosen


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
