"""The Predictor's `refiner` network for Wan.

As in TMD (arXiv 2601.09881), Full's last blocks and its head run again, on features that the rest
of Full computed once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from fvtrain_plugins.api import Work
from fvtrain_plugins.model.causal import KvCache
from fvtrain_plugins.wan import transformer as wan
from fvtrain_plugins.wan.predictor import BlocksOfFull, zero_linear


class RefinerNetwork(BlocksOfFull):
    def __init__(self, full: wan.Wan, source_blocks: Sequence[int]) -> None:
        super().__init__(full, source_blocks)
        width = full.proj_out.in_features
        self.fusion = zero_linear(2 * width, width)
        self.proj_out: nn.Linear = full.proj_out
        self.scale_shift_table: nn.Parameter = full.scale_shift_table

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        anchor: Tensor,
        cache: KvCache,
        known_frames: Tensor | None = None,
        image_features: Tensor | None = None,
        sparse: wan.Sparse | None = None,
    ) -> Tensor:
        """Return the velocity."""
        grid, call = self.begin(latents, cache, sparse)
        time, modulation = wan.embed_time(self, timesteps.reshape(len(latents), -1), call.split)
        tokens = wan.embed_patches(self, wan.with_known_frames(latents, known_frames), call.split)
        # A deep model's last hidden states are far larger than its embeddings.
        anchor = layer_norm(anchor, anchor.shape[-1:])
        tokens = tokens + self.fusion(torch.cat([tokens, anchor], dim=2))
        tokens = self.run_blocks(tokens, modulation, text, image_features, call, cache)
        return wan.unpatchify(self, wan.run_head(self, tokens, time, call), grid)

    def work(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, *rest: Any, **extras: Any
    ) -> Work:
        work = self.work_without_fusion(latents, text, rest[-1], extras)
        work.flops += 2 * work.tokens * self.fusion.weight.numel()
        return work
