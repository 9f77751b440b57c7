"""Activation checkpointing that can keep attention outputs, which cost most to recompute."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from fvtrain.config.settings import RoleOptions
from fvtrain.roles.host_activations import OffloadedCall, OffloadedCalls
from fvtrain.roles.recomputed_call import RecomputedCall

SDPA_OPS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_active_store: ContextVar["_AttentionStore | None"] = ContextVar("attention_store", default=None)


def keeping_attention() -> AbstractContextManager[object]:
    """A model puts this around its attention calls, to let `keep_attention` see them.

    PyTorch's selective checkpointing would pass all of a block's operators through Python.
    """
    if torch.compiler.is_compiling():
        return nullcontext()
    return _active_store.get() or nullcontext()


class _AttentionStore(TorchDispatchMode):
    """Stores some operators' results in the forward, or hands them back in the recomputation."""

    def __init__(self, operators: list[Any], results: deque[Any], recomputing: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators, self.results, self.recomputing = operators, results, recomputing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.operators and self.recomputing and self.results:
            return self.results.popleft()
        result = func(*args, **kwargs or {})
        if func in self.operators and not self.recomputing:
            self.results.append(tree_map_only(Tensor, Tensor.detach, result))
        return result

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _active_store.set(self)
        try:
            yield
        finally:
            _active_store.reset(token)


def checkpoint_blocks(blocks: nn.ModuleList, options: RoleOptions, more_ops: list[Any]) -> None:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    kept_ops = [getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default for name in SDPA_OPS]
    kept_ops += more_ops

    def selective_contexts() -> tuple[Any, ...]:
        return tuple(create_selective_checkpoint_contexts(kept_ops))

    contexts = selective_contexts if options.keep_attention else noop_context_fn
    offloaded_calls = OffloadedCalls()

    def call(block: nn.Module, *inputs: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return block(*inputs, **keywords)
        if options.compile or torch.compiler.is_compiling():
            return checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts, **keywords)
        results: deque[Any] = deque()

        def make_context(recomputing: bool) -> AbstractContextManager[object]:
            if not options.keep_attention:
                return nullcontext()
            return _AttentionStore(kept_ops, results, recomputing).activated()

        tensors = [value for value in (*inputs, *keywords.values()) if isinstance(value, Tensor)]
        if not options.offload_activations:
            return RecomputedCall(partial(block, *inputs, **keywords), tensors, make_context)()
        tensors[0] = tensors[0].detach().new_empty(0)  # or the call would hold on to it
        function = OffloadedCall(block, inputs, keywords, results, offloaded_calls)
        return RecomputedCall(function, tensors, make_context)()

    for index in range(0, len(blocks), options.recompute_stride):
        blocks[index] = checkpoint_wrapper(blocks[index], checkpoint_fn=call)
