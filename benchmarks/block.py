"""What one Wan 1.3B block launches and moves, and how often a rollout gathers weights.

It runs rank 0 of `wan/self_forcing_dmd` on tensors that have no values, on the path that a GPU
takes. The block is counted in a denoising step of chunk 3, with the text cached. `megabytes` are
the inputs and outputs of every kernel but the matrix products and attention. The gathers are those
of a whole rollout of four steps. On a GPU it also times the block.
"""

import json
from argparse import ArgumentParser
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fvtrain import Batch, Run, hookimpl, load_recipe
from fvtrain.training.step import train_step
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.doctor.check_machine import this_machine
from fvtrain_plugins.planning.fake_step import fake_job
from fvtrain_plugins.planning.stand_ins import dry_run_recipe
from fvtrain_plugins.wan import doctor

RANKS, DEPTH, CHUNK = 64, 30, 3
PRODUCTS = ("addmm", "mm", "bmm", "scaled_dot_product")
ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "device")


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_block, self.gathers = False, 0
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if "allgather" in name:
            self.gathers += 1
        if not self.in_block or func.is_view or name in ALLOCATIONS:
            return result
        self.kernels[name] += 1
        if not (name in PRODUCTS or PRODUCTS[-1] in name):
            read = args[1:] if name == "copy_" else (args, kwargs)  # copy_ only writes to its first
            moved = (leaf for leaf in tree_leaves((read, result)) if isinstance(leaf, Tensor))
            self.bytes[name] += sum(tensor.nbytes for tensor in moved)
        return result


class CountedRollout:
    """Stands in for the loss, so that the rollout runs within a real update."""

    @hookimpl
    def student_loss(self, run: Run, batch: Batch) -> dict[str, Tensor]:
        sampler, self.counting = sampler_of(run).sampler, Counting()
        block, calls = run.roles["student"].blocks[1].get_submodule("_checkpoint_wrapped_module"), 0
        counted_call = CHUNK * (len(sampler.timesteps) + 1) + 1

        def enter(*_: object) -> None:
            nonlocal calls
            self.counting.in_block, calls = calls == counted_call, calls + 1

        def leave(*_: object) -> None:
            self.counting.in_block = False

        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
        with torch.no_grad(), self.counting:
            run.call("make_sample", batch=batch)
        return {}


def count(overrides: list[str], depth: int = DEPTH) -> dict[str, Any]:
    settings = ["plugins.dmd.enabled=false", "run.critic_updates=0", "!roles.critic"]
    settings += ["!plugins.wan.roles.teacher", "plugins.rollout.exit_step=3"]
    settings += ["precision.compute=bfloat16"]
    recipe = load_recipe("wan/self_forcing_dmd", [*settings, *overrides])
    recipe.override("plugins.counted={}")
    recipe.classes["counted"] = CountedRollout
    run = Run(dry_run_recipe(recipe, {DEPTH: depth}), world=RANKS)
    with fake_job(run):
        run.call("setup")
        train_step(run)
    counting: Counting = run.plugins["counted"].instance.counting
    return {
        "kernels": counting.kernels.total(),
        "megabytes": counting.bytes.total() / 1e6,
        "gathers_per_rollout": counting.gathers,
        "by_operator": {
            name: {"kernels": kernels, "megabytes": counting.bytes[name] / 1e6}
            for name, kernels in counting.kernels.items()
        },
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    text = "change the recipe, as in plugins.wan.operators=plain"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    report = count(options.set)
    if torch.cuda.is_available():
        machine = this_machine()
        (timed,) = doctor.block(machine)
        if timed.problem:
            raise SystemExit(timed.problem)
        report["timed"] = timed.figures | {"hardware": machine.name}
    if options.json:
        print(json.dumps(report))
        return
    for name, counts in report.pop("by_operator").items():
        print(f"{name:<48}{counts['kernels']:>4}{counts['megabytes']:>9.1f} MB")
    for name, value in report.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
