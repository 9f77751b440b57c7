"""Turns a model on the meta device into this rank's shards, in the recipe's precision."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fvtrain.errors import UsageError, listed
from fvtrain.ranks import Ranks, first_row, local
from fvtrain.recompute import checkpoint_blocks
from fvtrain.settings import PrecisionOptions, RoleOptions


@dataclass
class Blueprint:
    """A model before it is sharded. Parameters with `requires_grad` are the ones that learn."""

    module: nn.Module
    # For a module on the meta device. Memory-mapped tensors are read only where a rank needs them.
    weights: dict[str, Tensor] | None = None
    source: str = "the given weights"
    # The units of sharding and of activation checkpointing.
    blocks: nn.ModuleList = field(default_factory=nn.ModuleList)
    # Submodules that always compute in fp32.
    exact: Sequence[nn.Module] = ()
    # Operators besides PyTorch's attention whose outputs `keep_attention` keeps.
    attention_ops: list[Any] = field(default_factory=list)
    # Overrides `precision.frozen`.
    frozen_dtype: torch.dtype | None = None
    # Stored in the header of the role's weight files.
    metadata: dict[str, str] = field(default_factory=dict)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, by the names that they had before any wrapping."""
    return dict(module.state_dict(keep_vars=True))


def fill(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's rows of `whole` into `target`."""
    part, first = local(target), first_row(target)
    part.copy_(whole[first : first + len(part)] if part.ndim else whole)


def place(
    blueprint: Blueprint,
    options: RoleOptions,
    precision: PrecisionOptions,
    ranks: Ranks,
    learned: Collection[str] = (),
) -> nn.Module:
    """`learned` names parameters that are frozen now, but must compute as they did in training."""
    module, weights = blueprint.module, blueprint.weights
    if weights is not None:
        check_fit(named_tensors(module), weights, blueprint.source)
    if ranks.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision.tf32 else "highest")
    native = ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    compute = getattr(torch, precision.compute or ("bfloat16" if native else "float32"))
    frozen = getattr(torch, precision.frozen) if precision.frozen else compute
    exact = {parameter for part in blueprint.exact for parameter in part.parameters()}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad or parameter in exact:
            dtype = torch.float32
        else:
            dtype = compute if name in learned else blueprint.frozen_dtype or frozen
        parameter.data = parameter.to(dtype)

    if (options.recompute_every or options.compile) and not blueprint.blocks:
        raise UsageError("recompute_every or compile is set for a model that lists no blocks")
    if options.recompute_every:
        checkpoint_blocks(blueprint.blocks, options, blueprint.attention_ops)
    if options.compile:
        # A causal block has a variant for each chunk, and past its limit Dynamo stops compiling.
        torch._dynamo.config.recompile_limit = 256
        for block in blueprint.blocks:
            block.compile()
    output = getattr(torch, precision.output)
    if ranks.world > 1 or options.offload or {compute, frozen, output} != {torch.float32}:
        dtypes = (compute, getattr(torch, precision.reduce), output)
        _shard(blueprint, ranks, options.offload, *dtypes)
    elif weights is None:
        module.to(ranks.device)
    if weights is not None:
        module.to_empty(device="cpu" if options.offload else ranks.device)
        for name, tensor in named_tensors(module).items():
            fill(tensor, weights[name])
    return module


def _shard(
    blueprint: Blueprint,
    ranks: Ranks,
    offload: bool,
    compute: torch.dtype,
    reduce: torch.dtype,
    output: torch.dtype,
) -> None:
    from torch.distributed import fsdp

    # It fires for any linear layer's output, and only an edit in place would do harm.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    # Casting inputs would turn timestep 937.5 into 936, so models cast their own.
    policy = partial(fsdp.MixedPrecisionPolicy, reduce_dtype=reduce, cast_forward_inputs=False)
    # Without resharding, the root would keep a stale copy after a forward with no gradient.
    common: dict[str, Any] = {"mesh": ranks.mesh, "reshard_after_forward": True}
    if offload:
        common["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
    for part in blueprint.exact:
        fsdp.fully_shard(part, mp_policy=policy(torch.float32), **common)
    for block in blueprint.blocks:
        fsdp.fully_shard(block, mp_policy=policy(compute), **common)
    fsdp.fully_shard(blueprint.module, mp_policy=policy(compute, output_dtype=output), **common)


def check_fit(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str) -> None:
    """Refuse weights that are not, name for name and shape for shape, those that are wanted."""
    problems = {
        "missing": [name for name in wanted if name not in weights],
        "not in the model": [name for name in weights if name not in wanted],
        "of another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    found = [f"{len(names)} {kind} ({listed(names)})" for kind, names in problems.items() if names]
    if found:
        raise UsageError(f"{source}: the weights do not fit the model's config: {', '.join(found)}")
