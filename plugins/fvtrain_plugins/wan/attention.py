"""Self-attention patterns over [B, heads, tokens, D], and rotary positions."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fvtrain_plugins.api import Causal
from fvtrain_plugins.operators.attention import Attention

ROPE_THETA = 10_000.0


def rotations(
    start: int, grid: tuple[int, int, int], head_size: int, device: torch.device
) -> Tensor:
    """Wan's 3D RoPE as complex numbers [tokens, 1, D/2], for frames from `start` on.

    It is no module buffer, so neither a cast of the model nor a meta device can spoil it.
    """
    spatial = head_size // 6
    pairs = (head_size // 2 - 2 * spatial, spatial, spatial)
    axes = [torch.arange(size, dtype=torch.float64) for size in grid]
    positions = torch.cartesian_prod(axes[0] + start, axes[1], axes[2])
    angles = torch.cat(
        [
            positions[:, axis, None] * ROPE_THETA ** -(torch.arange(n, dtype=torch.float64) / n)
            for axis, n in enumerate(pairs)
        ],
        dim=1,
    )
    return torch.polar(torch.ones_like(angles), angles)[:, None].to(device, torch.complex64)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).type_as(x)


class BlockCausal:
    """Each chunk attends to itself and its history, as one unmasked call per chunk.

    A mask would take gigabytes at real size and rule out the flash kernels. With teacher
    forcing the sequence is [clean | noisy], and both halves take their history from the first.
    """

    def __init__(
        self,
        causal: Causal,
        grid: tuple[int, int, int],
        teacher_forced: bool,
        attend: Attention = scaled_dot_product_attention,
    ) -> None:
        self.attend = attend
        frames, per_frame = grid[0], grid[1] * grid[2]
        self.chunk_tokens = causal.chunk_frames * per_frame
        self.histories = [
            [slice(seen.start * per_frame, seen.stop * per_frame) for seen in causal.history(start)]
            for start in range(0, frames, causal.chunk_frames)
        ]
        if teacher_forced:
            self.histories += self.histories

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        chunks = (x.split(self.chunk_tokens, dim=2) for x in (query, key, value))
        outputs = [
            self.attend(
                own_query,
                torch.cat([*(key[:, :, seen] for seen in history), own_key], dim=2),
                torch.cat([*(value[:, :, seen] for seen in history), own_value], dim=2),
            )
            for history, own_query, own_key, own_value in zip(self.histories, *chunks, strict=True)
        ]
        return torch.cat(outputs, dim=2)
