"""Video Sparse Attention against dense attention: the whole operation, forward plus backward.

On a CPU: 8×32×32 tokens, 2 heads of 128, fp32. On a GPU: Wan's 21×30×52 tokens, 12 heads of 128,
bf16, against every SDPA back end and against flex_attention with the same mask.
"""

import itertools
import json
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fvtrain_plugins.performance.timing import median_seconds
from fvtrain_plugins.vsa.attention import SparseAttention
from fvtrain_plugins.vsa.tiles import Tiling
from measuring import default_device, hardware, peak_bytes

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
GPU_BACKENDS = ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")


def coarse_branch(tiling: Tiling, kept: int, *qkv: Tensor) -> tuple[Tensor, Tensor]:
    """In plain PyTorch: the coarse output per token, and which tiles each tile keeps."""
    sums = qkv[0].new_zeros(*qkv[0].shape[:2], tiling.count, qkv[0].shape[3], dtype=torch.float32)
    q, k, v = (sums.index_add(2, tiling.tile_of_token, x.float()) for x in qkv)
    q, k, v = (x / tiling.sizes[:, None] for x in (q, k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    chosen = scores.topk(kept).indices
    keeps = torch.zeros_like(scores, dtype=torch.bool).scatter_(3, chosen, True)
    return (scores.softmax(3) @ v)[:, :, tiling.tile_of_token], keeps


def masked(tiling: Tiling, kept: int, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    coarse, keeps = coarse_branch(tiling, kept, q, k, v)
    mask = keeps[:, :, tiling.tile_of_token][..., tiling.tile_of_token]
    return scaled_dot_product_attention(q, k, v, mask) + gate * coarse


def flex_baseline(tiling: Tiling, kept: int) -> Attend:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    side = tiling.tokens.shape[1]
    slots = tiling.tokens.flatten().long()
    real = (torch.arange(side, device=slots.device) < tiling.sizes[:, None]).flatten()
    places = slots.masked_fill(~real, len(slots)).argsort()[: len(tiling.tile_of_token)]
    blocks = {"fwd_BLOCK_M": side, "fwd_BLOCK_N": side}
    # Its default backward on Hopper takes blocks that are larger than a tile.
    compiled = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs")
    flex = cast(Callable[..., Tensor], compiled)

    def listed(keeps: Tensor) -> tuple[Tensor, Tensor]:
        return keeps.sum(3).int(), keeps.int().argsort(dim=3, descending=True, stable=True).int()

    def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        coarse, keeps = coarse_branch(tiling, kept, q, k, v)
        full = tiling.sizes == side
        mask = BlockMask.from_kv_blocks(
            *listed(keeps & ~full),
            *listed(keeps & full),
            BLOCK_SIZE=side,
            mask_mod=lambda sample, head, query, key: real[key],
        )
        fine = flex(*(x[:, :, slots] for x in (q, k, v)), block_mask=mask, kernel_options=blocks)
        return fine[:, :, places] + gate * coarse.type_as(gate)

    return attend


def dense_baseline(backend: str | None) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend or "FLASH_ATTENTION")):
            return scaled_dot_product_attention(q, k, v)

    return attend


def both_passes(attend: Attend, inputs: list[Tensor], gradient: Tensor) -> list[Tensor]:
    output = attend(*inputs)
    return [output, *torch.autograd.grad(output, inputs, gradient, allow_unused=True)]


def check(name: str, results: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    for part, got, wanted in zip(
        ("out", "dq", "dk", "dv", "dgate"), results, expected, strict=True
    ):
        error = ((got[:, :1].float() - wanted).norm() / wanted.norm()).item()
        if not error < tolerance:
            sys.exit(f"{name}: {part} is off by {error:.2g} from the masked dense form")


def tune(work: Callable[[], object], head_size: int, device: torch.device) -> None:
    from triton.runtime.errors import OutOfResources

    from fvtrain_plugins.vsa.launch import SETTINGS

    keys = [key for key in SETTINGS if key[1] == head_size]
    for key in keys:
        choices = {"num_warps": (4, 8), "num_stages": (2, 3, 4, 5), "STEP": (32, 64)}
        names, timed = list(SETTINGS[key]), []
        for values in itertools.product(*(choices[name] for name in names)):
            SETTINGS[key] = dict(zip(names, values, strict=True))
            try:
                timed.append((median_seconds({"": work}, device, 5)[""], values))
            except OutOfResources:
                continue
        SETTINGS[key] = dict(zip(names, min(timed)[1], strict=True))
        print(f"fastest for {key}: {SETTINGS[key]}", file=sys.stderr)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default=default_device())
    add("--grid", type=int, nargs=3, metavar=("T", "H", "W"))
    add("--heads", type=int)
    add("--head-size", type=int, default=128)
    add("--sparsity", type=float, default=0.9)
    add("--rounds", type=int, default=9)
    add("--tune", action="store_true", help="first search the Triton kernels' launch settings")
    add("--json", action="store_true")
    options = parser.parse_args()
    device, gpu = options.device, options.device.type == "cuda"
    if options.tune and not gpu:
        parser.error("--tune needs a GPU")
    frames, rows, columns = options.grid or ((21, 30, 52) if gpu else (8, 32, 32))
    tiling = Tiling((frames, rows, columns), (4, 4, 4), device)
    shape = (1, len(tiling.tile_of_token), options.heads or (12 if gpu else 2), options.head_size)
    torch.manual_seed(0)
    dtype = torch.bfloat16 if gpu else torch.float32
    *inputs, gradient = (
        torch.randn(shape, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
        for _ in range(5)
    )
    sparse = SparseAttention(tiling, options.sparsity, "triton" if gpu else "torch")
    variants: dict[str, Attend] = {"vsa": sparse}
    if gpu:
        variants["flex_attention"] = flex_baseline(tiling, sparse.kept)
    for backend in GPU_BACKENDS if gpu else (None,):
        variants[f"dense {backend or 'sdpa'}".lower()] = dense_baseline(backend)
    work = {
        name: partial(both_passes, attend, inputs, gradient) for name, attend in variants.items()
    }

    if options.tune:
        tune(work["vsa"], options.head_size, device)
    first_head = [x[:, :1].detach().float().requires_grad_() for x in inputs]
    expected = both_passes(
        partial(masked, tiling, sparse.kept), first_head, gradient[:, :1].float()
    )
    check("vsa", work["vsa"](), expected, 2e-2 if gpu else 1e-4)
    for name in list(work)[1:]:
        try:
            results = work[name]()
        except RuntimeError as error:
            print(f"{name} cannot run here, and is left out: {error!s:.300}", file=sys.stderr)
            del work[name]
            continue
        if name == "flex_attention":
            check(name, results, expected, 2e-2)

    times = median_seconds(work, device, options.rounds)
    dense = min((name for name in times if name.startswith("dense")), key=times.__getitem__)
    peaks = {name: peak_bytes(call, device) / 2**20 for name, call in work.items()}
    report = {
        "speedup": times[dense] / times["vsa"],
        "memory_ratio": peaks["vsa"] / peaks[dense],
        "sparsity": options.sparsity,
        "shape": shape,
        "hardware": hardware(device),
        "seconds": times,
        "peak_mib": peaks,
    }
    if options.tune:
        from fvtrain_plugins.vsa.launch import SETTINGS

        tuned = (key for key in SETTINGS if key[1] == options.head_size)
        report["settings"] = {key[0]: SETTINGS[key] for key in tuned}
    if "flex_attention" in times:
        report["speedup_over_flex"] = times["flex_attention"] / times["vsa"]
    if options.json:
        print(json.dumps(report))
        return
    print(f"{report['hardware']}; [B, tokens, heads, D] = {shape}; results checked")
    for name, elapsed in times.items():
        print(f"{name:<26}{elapsed * 1000:>10.1f} ms{peaks[name]:>10.0f} MiB above the inputs")
    print(f"{report['speedup']:.2f}× {dense}, in {report['memory_ratio']:.2f}× its memory")


if __name__ == "__main__":
    main()
