"""The Predictor's networks for Wan. They are this project's own; no other weights fit them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from fvtrain import Blueprint
from fvtrain_plugins.api import PredictorParts, Work
from fvtrain_plugins.model.causal import KvCache
from fvtrain_plugins.wan import transformer as wan
from fvtrain_plugins.wan.block import Call
from fvtrain_plugins.wan.sequence import TokenSplit
from fvtrain_plugins.wan.work import count_work

EMBEDDINGS = ("patch_embedding.", "condition_embedder.", "controls.")


class BlocksOfFull(nn.Module):
    """Cut from a spare copy of Full: its embeddings, frozen, and a few of its blocks."""

    def __init__(self, full: wan.Wan, source_blocks: Sequence[int]) -> None:
        super().__init__()
        self.source_blocks = tuple(source_blocks)
        self.config, self.rotations = full.config, full.rotations
        self.sequence_group, self.operators = full.sequence_group, full.operators
        self.ffn_tokens = full.ffn_tokens
        self.patch_embedding = full.patch_embedding.requires_grad_(False)
        self.condition_embedder = full.condition_embedder.requires_grad_(False)
        self.controls = full.controls.requires_grad_(False)
        self.blocks = nn.ModuleList(full.blocks[index] for index in source_blocks)

    def begin(
        self,
        latents: Tensor,
        cache: KvCache,
        sparse: wan.Sparse | None,
        controls: Mapping[str, Tensor],
    ) -> tuple[wan.Grid, Call]:
        grid = wan.token_grid(self, latents)
        rotation = self.rotations(
            cache.start, grid, self.config["attention_head_dim"], latents.device
        )
        call = wan.new_call(
            self, rotation, TokenSplit(len(rotation), self.sequence_group), controls
        )
        if sparse is not None:
            call.attend, call.gated = sparse(grid, latents.device), True
        return grid, call

    def run_blocks(
        self,
        tokens: Tensor,
        modulation: Tensor,
        text: Tensor,
        image_features: Tensor | None,
        call: Call,
        cache: KvCache,
    ) -> Tensor:
        layers = self.source_blocks
        return wan.run_blocks(
            self, layers, tokens, modulation, text, call, cache, image_features=image_features
        )[0]

    def work_without_fusion(
        self, latents: Tensor, text: Tensor, cache: KvCache, extras: Mapping[str, Any]
    ) -> Work:
        return count_work(
            self.config,
            latents.shape,
            text.shape[1],
            layers=len(self.blocks),
            causal=cache.causal,
            start=cache.start,
            text_cached=bool(wan.cached_text(self, cache, len(latents))),
            image_tokens=wan.image_tokens(extras),
            pattern=wan.pattern_of(self, latents, extras),
            controls=self.controls,
        )


class PredictorNetwork(BlocksOfFull):
    """The `v4` design."""

    def __init__(self, full: wan.Wan, source_blocks: Sequence[int]) -> None:
        super().__init__(full, source_blocks)
        width, patch = full.proj_out.in_features, full.proj_out.out_features
        self.fusion = nn.Sequential(
            nn.Linear(4 * width, 2 * width), nn.SiLU(), zero_linear(2 * width, width)
        )
        self.residual = nn.Sequential(nn.LayerNorm(width), zero_linear(width, patch))

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        previous_x0: Tensor,
        anchor: Tensor,
        previous_chunk: Tensor | None,
        cache: KvCache,
        known_frames: Tensor | None = None,
        image_features: Tensor | None = None,
        sparse: wan.Sparse | None = None,
        **controls: Tensor,
    ) -> Tensor:
        """Return the correction to the previous step's x0."""
        grid, call = self.begin(latents, cache, sparse, controls)
        split = call.split
        _, modulation = wan.embed_time(self, timesteps.reshape(len(latents), -1), split, controls)
        tokens = wan.embed_patches(self, wan.with_known_frames(latents, known_frames), split)
        tokens = wan.with_controls(self, tokens, split, controls)
        # A deep model's last hidden states are far larger than its embeddings.
        hidden = [
            torch.zeros_like(tokens) if states is None else layer_norm(states, states.shape[-1:])
            for states in (anchor, previous_chunk)
        ]
        estimate = wan.embed_patches(self, wan.with_known_frames(previous_x0, known_frames), split)
        tokens = tokens + self.fusion(torch.cat([tokens, estimate, *hidden], dim=2))
        tokens = self.run_blocks(tokens, modulation, text, image_features, call, cache)
        return wan.unpatchify(self, split.gather(self.residual(tokens)), grid)

    def work(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, *rest: Any, **extras: Any
    ) -> Work:
        work = self.work_without_fusion(latents, text, rest[-1], extras)
        width = self.patch_embedding.out_channels
        patch = self.patch_embedding.weight.numel() // width
        # The fusion, and the embedding of the previous x0.
        work.flops += 2 * work.tokens * width * (10 * width + patch)
        return work


def cut_predictor(
    spare: Blueprint,
    weights: Mapping[str, Tensor],
    source_blocks: Sequence[int],
    design: type[BlocksOfFull] = PredictorNetwork,
) -> PredictorParts:
    network = design(cast(wan.Wan, spare.module), source_blocks)
    state = network.state_dict()
    for name, tensor in state.items():
        if tensor.is_meta:  # it is a part of Full
            state[name] = weights[_name_in_full(name, source_blocks)]
    config = json.loads(spare.metadata["config"]) | {"num_layers": len(source_blocks)}
    blueprint = Blueprint(
        network.to("meta"),
        state,
        source=spare.source,
        blocks=network.blocks,
        attention_ops=spare.attention_ops,
        exact=[network.condition_embedder.time_embedder],
        metadata={"config": json.dumps(config), "full_key": spare.metadata["source_key"]},
    )
    return PredictorParts(blueprint, [name for name in state if name.startswith(EMBEDDINGS)])


def _name_in_full(name: str, source_blocks: Sequence[int]) -> str:
    if not name.startswith("blocks."):
        return name
    _, index, inner = name.split(".", 2)
    return f"blocks.{source_blocks[int(index)]}.{inner}"


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class BlocksAndHead(BlocksOfFull):
    """Predicts a velocity.

    As in TMD (arXiv 2601.09881), Full's last blocks and its head run again, on features that the
    rest of Full computed once.
    """

    def __init__(self, full: wan.Wan, source_blocks: Sequence[int], fusion: nn.Module) -> None:
        super().__init__(full, source_blocks)
        self.fusion = fusion
        self.proj_out: nn.Linear = full.proj_out
        self.scale_shift_table: nn.Parameter = full.scale_shift_table

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        anchor: Tensor,
        cache: KvCache,
        *shown: Tensor,
        known_frames: Tensor | None = None,
        image_features: Tensor | None = None,
        sparse: wan.Sparse | None = None,
        **controls: Tensor,
    ) -> Tensor:
        """The fusion sees the anchor beside the patches of `shown`, or else beside the tokens."""
        grid, call = self.begin(latents, cache, sparse, controls)
        time, modulation = wan.embed_time(
            self, timesteps.reshape(len(latents), -1), call.split, controls
        )
        tokens = wan.embed_patches(self, wan.with_known_frames(latents, known_frames), call.split)
        tokens = wan.with_controls(self, tokens, call.split, controls)
        others = [wan.patchify(self, part, call.split) for part in shown] or [tokens]
        # A deep model's last hidden states are far larger than its embeddings.
        anchor = layer_norm(anchor, anchor.shape[-1:])
        tokens = tokens + self.fusion(torch.cat([*others, anchor], dim=2))
        tokens = self.run_blocks(tokens, modulation, text, image_features, call, cache)
        return wan.unpatchify(self, wan.run_head(self, tokens, time, call), grid)

    def work(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, *rest: Any, **extras: Any
    ) -> Work:
        work = self.work_without_fusion(latents, text, rest[1], extras)
        matrices = (weight for weight in self.fusion.parameters() if weight.ndim == 2)
        work.flops += 2 * work.tokens * sum(weight.numel() for weight in matrices)
        return work


class RefinerNetwork(BlocksAndHead):
    """The `refiner` design."""

    def __init__(self, full: wan.Wan, source_blocks: Sequence[int]) -> None:
        width = full.proj_out.in_features
        super().__init__(full, source_blocks, zero_linear(2 * width, width))


class FinisherNetwork(BlocksAndHead):
    """The `finisher` design. It is shown the latest x0, the previous frame and its own input."""

    def __init__(self, full: wan.Wan, source_blocks: Sequence[int]) -> None:
        width, patch = full.proj_out.in_features, full.proj_out.out_features
        inner = 3 * width // 2
        layers = nn.Linear(3 * patch + width, inner), nn.SiLU(), zero_linear(inner, width)
        super().__init__(full, source_blocks, nn.Sequential(*layers))
