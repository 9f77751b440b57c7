"""Self-attention patterns over [B, heads, tokens, D], and rotary positions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fvtrain_plugins.model.causal import Causal, KeyValue

ROPE_THETA = 10_000.0


def rotations(
    start: int, grid: tuple[int, int, int], head_size: int, device: torch.device
) -> Tensor:
    """Return Wan's 3D RoPE as complex numbers [tokens, 1, D/2], for frames from `start` on.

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
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    return turns.to(device, torch.complex64, non_blocking=True)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).type_as(x)


def shifted_sink(history: Sequence[KeyValue], sink_tokens: int, rotation: Tensor) -> list[KeyValue]:
    """Shift the positions of the sink's keys, which come first in `history`, by `rotation`."""
    rotated, tokens = [], 0
    for keys, values in history:
        rotated.append((rotate(keys, rotation) if tokens < sink_tokens else keys, values))
        tokens += keys.shape[2]
    return rotated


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
        attend: Callable[..., Tensor] = scaled_dot_product_attention,
        rotation_by: Callable[[int], Tensor] | None = None,
    ) -> None:
        """`rotation_by` gives the rotation by a number of frames, for relative positions."""
        self.attend = attend
        frames, per_frame = grid[0], grid[1] * grid[2]
        self.chunk_tokens, self.sink_tokens = (
            causal.chunk_frames * per_frame,
            causal.sink * per_frame,
        )
        starts = list(range(0, frames, causal.chunk_frames)) * (2 if teacher_forced else 1)
        self.histories = [
            [slice(span.start * per_frame, span.stop * per_frame) for span in causal.history(start)]
            for start in starts
        ]
        moves = [causal.sink_moves(start) for start in starts]
        self.shifts = [rotation_by(frames) if rotation_by and frames else None for frames in moves]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *gate: Tensor) -> Tensor:
        """Sparse attention also takes a `gate`, laid out as the query is."""
        chunks = (x.split(self.chunk_tokens, dim=2) for x in (query, key, value, *gate))
        outputs = []
        for spans, rotation, chunk_query, chunk_key, chunk_value, *chunk_gate in zip(
            self.histories, self.shifts, *chunks, strict=True
        ):
            history = [(key[:, :, span], value[:, :, span]) for span in spans]
            if rotation is not None:
                history = shifted_sink(history, self.sink_tokens, rotation)
            pieces = zip(*history, (chunk_key, chunk_value), strict=True)
            keys, values = (torch.cat(parts, dim=2) for parts in pieces)
            outputs.append(self.attend(chunk_query, keys, values, *chunk_gate))
        return torch.cat(outputs, dim=2)
