"""Turns a model on the meta device into this rank's shards, in the recipe's precision."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from fvtrain.config.settings import PrecisionOptions, RoleOptions
from fvtrain.errors import UsageError, listed
from fvtrain.parallel.ranks import Ranks, first_row, local
from fvtrain.roles.fp8 import FP8, store_in_fp8
from fvtrain.roles.recompute import checkpoint_blocks
from fvtrain.roles.streaming import BlockStream
from fvtrain.tensors.mapped_files import read_rows


@dataclass
class Blueprint:
    """A model before it is sharded. Parameters with `requires_grad` are the ones that learn."""

    module: nn.Module
    # For a module on the meta device. Memory-mapped tensors are read only where a rank needs them.
    weights: dict[str, Tensor] | None = None
    source: str = "the given weights"
    # The units of sharding and of activation checkpointing.
    blocks: nn.ModuleList = field(default_factory=nn.ModuleList)
    # Submodules that always compute in fp32, or the module itself.
    exact: Sequence[nn.Module] = ()
    # Operators besides PyTorch's attention whose outputs `keep_attention` keeps.
    attention_ops: list[object] = field(default_factory=list)
    # Overrides `precision.frozen`.
    frozen_dtype: torch.dtype | None = None
    # Stored in the header of the role's weight files.
    metadata: dict[str, str] = field(default_factory=dict)
    # Submodules of the blocks that `precision.frozen = "float8"` leaves in the compute type.
    never_fp8: list[nn.Module] = field(default_factory=list)
    # Set by placing: the weights that stay in host memory, with `stream`.
    streamed: list[Tensor] = field(default_factory=list, init=False)


def copy_of(blueprint: Blueprint, ranks: Ranks) -> Blueprint:
    """A blueprint with a copy of the module, to be filled from the same weights."""
    shared: list[object] = [blueprint.weights, blueprint.attention_ops]
    if dist.is_initialized():
        shared.append(ranks.sequence_group)
    copies = {id(item): item for item in shared}
    # By hand, as a deep copy of one of the planner's fake tensors would copy its mode too.
    for parameter in blueprint.module.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    for buffer in blueprint.module.buffers():
        copies[id(buffer)] = buffer.clone()
    return deepcopy(blueprint, copies)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, by the names that they had before any wrapping."""
    return dict(module.state_dict(keep_vars=True))


def fill(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's rows of `whole` into `target`."""
    part, first = local(target), first_row(target)
    part.copy_(read_rows(whole, slice(first, first + len(part))) if part.ndim else whole)


def place(
    blueprint: Blueprint,
    options: RoleOptions,
    precision: PrecisionOptions,
    ranks: Ranks,
    learned: Collection[str] = (),
) -> nn.Module:
    """Cast, wrap, shard and fill the model.

    `learned` names parameters that are frozen now, but must compute as they did in training.
    """
    module, weights = blueprint.module, blueprint.weights
    if weights is not None:
        check_fit(named_tensors(module), weights, blueprint.source)
    elif any(parameter.is_meta for parameter in module.parameters()):
        raise UsageError("a blueprint whose module is on the meta device needs `weights`")
    unsaved = _unsaved_buffers(blueprint)
    if ranks.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if precision.tf32 else "highest")
    compute = compute_dtype(precision, ranks.device)
    is_fp8 = precision.frozen == "float8"
    frozen = getattr(torch, precision.frozen) if precision.frozen and not is_fp8 else compute
    output = getattr(torch, precision.output)

    if weights is None and (is_fp8 or options.stream):
        weights = module.state_dict()
    _cast(blueprint, compute, frozen, learned)
    if weights and is_fp8:
        weights = store_in_fp8(_layers_for_fp8(blueprint, learned), weights, compute)
    stream = BlockStream(list(blueprint.blocks), blueprint.exact) if options.stream else None
    _wrap_blocks(blueprint, options)
    if ranks.world > 1 or options.offload or _needs_casts(blueprint, compute):
        _shard(blueprint, ranks, options.offload, compute, getattr(torch, precision.reduce), output)
    else:
        if {compute, output} != {torch.float32}:
            module.register_forward_hook(partial(_cast_output, output))
        if weights is None:
            module.to(ranks.device)
    if weights is None:
        return module

    module.to_empty(device="cpu" if options.offload else ranks.device)
    if stream:
        stream.put_on_host(module, ranks.device, compute)
        blueprint.streamed = stream.weights
    for name, tensor in named_tensors(module).items():
        fill(tensor, weights[name])
    _refuse_non_finite(blueprint, ranks)
    for owner, name, values in unsaved:
        owner.get_buffer(name).copy_(values)
    if options.offload:  # FSDP brings only parameters to the device
        for owner in module.modules():
            for name, buffer in owner.named_buffers(recurse=False):
                setattr(owner, name, buffer.to(ranks.device))
    return module


def _refuse_non_finite(blueprint: Blueprint, ranks: Ranks) -> None:
    """Each rank checks the shards that it has loaded, so no file is read again."""
    shards = {name: local(weight) for name, weight in blueprint.module.named_parameters()}
    if any(map(is_fake, shards.values())):  # a plan has no values
        return
    broken = [
        name
        for name, shard in shards.items()
        # Unlike `isfinite` this allocates nothing. It has no kernel for types of one byte.
        if shard.numel()
        and shard.itemsize > 1
        and not torch.stack(shard.aminmax()).isfinite().all()
    ]
    if names := sorted({name for rank_names in ranks.gather(broken) for name in rank_names}):
        raise UsageError(
            f"{blueprint.source}: these weights are not finite (NaN or infinity): {listed(names)}. "
            "Use an earlier checkpoint, or another copy of the file"
        )


def _unsaved_buffers(blueprint: Blueprint) -> list[tuple[nn.Module, str, Tensor]]:
    """Non-persistent buffers, each with its module and name. No weight file holds their values."""
    saved, buffers, empty = named_tensors(blueprint.module), [], []
    for path, buffer in blueprint.module.named_buffers(remove_duplicate=False):
        if path in saved:
            continue
        owner, _, name = path.rpartition(".")
        buffers.append((blueprint.module.get_submodule(owner), name, buffer.detach()))
        if buffer.is_meta:
            empty.append(path)
    if empty:
        raise UsageError(
            f"{blueprint.source}: non-persistent buffers are on the meta device, and no weights "
            f"fill them: {listed(empty)}. Make them on the CPU, or compute them in the forward"
        )
    return buffers


def compute_dtype(precision: PrecisionOptions, device: torch.device) -> torch.dtype:
    if precision.compute:
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[precision.compute]
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def _cast(
    blueprint: Blueprint, compute: torch.dtype, frozen: torch.dtype, learned: Collection[str]
) -> None:
    exact = {parameter for part in blueprint.exact for parameter in part.parameters()}
    for name, parameter in blueprint.module.named_parameters():
        if parameter.requires_grad or parameter in exact:
            dtype = torch.float32
        elif name in learned:
            dtype = compute
        else:
            dtype = blueprint.frozen_dtype or frozen
        parameter.data = parameter.to(dtype)


def _layers_for_fp8(blueprint: Blueprint, learned: Collection[str]) -> dict[str, nn.Linear]:
    """The blocks' linear layers of which nothing learns, or ever did."""
    spared = {
        layer for part in (*blueprint.exact, *blueprint.never_fp8) for layer in part.modules()
    }
    in_blocks = set(blueprint.blocks.modules()) - spared
    return {
        path: layer
        for path, layer in blueprint.module.named_modules()
        if type(layer) is nn.Linear
        and layer in in_blocks
        and not any(p.requires_grad or n in learned for n, p in layer.named_parameters(path))
    }


def _needs_casts(blueprint: Blueprint, compute: torch.dtype) -> bool:
    """Whether any weight is held in another type than it computes in. FSDP makes those casts."""
    exact = {parameter for part in blueprint.exact for parameter in part.parameters()}
    held = {p.dtype for p in blueprint.module.parameters() if p not in exact}
    return bool(held - {compute, FP8})


def _cast_output(dtype: torch.dtype, module: nn.Module, inputs: object, output: object) -> object:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, output)


def _wrap_blocks(blueprint: Blueprint, options: RoleOptions) -> None:
    if (options.recompute_stride or options.compile) and not blueprint.blocks:
        raise UsageError("recompute_every or compile is set for a model that lists no blocks")
    if options.recompute_stride:
        checkpoint_blocks(blueprint.blocks, options, blueprint.attention_ops)
    if options.compile:
        # A causal block has a variant for each chunk, and past its limit Dynamo stops compiling.
        torch._dynamo.config.recompile_limit = 256
        for block in blueprint.blocks:
            block.compile()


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
    common: dict[str, Any] = {"mesh": ranks.fsdp_mesh, "reshard_after_forward": True}
    if offload:
        common["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda")
    if blueprint.module in blueprint.exact:
        compute = torch.float32
    for part in blueprint.exact:
        if part is not blueprint.module:
            fsdp.fully_shard(part, mp_policy=policy(torch.float32), **common)
    for block in blueprint.blocks:
        fsdp.fully_shard(block, mp_policy=policy(compute), **common)
    fsdp.fully_shard(blueprint.module, mp_policy=policy(compute, output_dtype=output), **common)


def check_fit(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor], source: str) -> None:
    """Refuse `weights` unless they have exactly the names and shapes of `wanted`."""
    problems = {
        "missing": [name for name in wanted if name not in weights],
        "not in the model": [name for name in weights if name not in wanted],
        "of another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
    }
    parts = [f"{len(names)} {kind} ({listed(names)})" for kind, names in problems.items() if names]
    if parts:
        raise UsageError(f"{source}: the weights do not fit the model's config: {', '.join(parts)}")
