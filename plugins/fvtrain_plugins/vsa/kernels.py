"""Triton kernels of block-sparse attention, after FlashAttention-2 (Dao, arXiv 2307.08691).

A program owns one tile of one head. It reads and writes that tile's rows in raster order, through
`Tokens`, and loops over some of the `others` in tiled copies. With no atomics, results repeat.
Logits are scaled in fp32 after the product: scaling a bf16 input would spoil large ones.
"""

import triton
import triton.language as tl

from fvtrain_plugins.operators.kernels import narrow

TILE = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    a = narrow(a, b.dtype, WIDEN)
    if WIDEN:  # Triton's interpreter has no bf16 arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def _offsets(rows: tl.tensor, length: int, heads: int, D: tl.constexpr) -> tl.tensor:
    """Where `rows` of this program's sample and head lie in [B, length, heads, D]."""
    sample, head = tl.program_id(1) // heads, tl.program_id(1) % heads
    first = (sample.to(tl.int64) * length * heads + head) * D
    return first + (rows[:, None] * (heads * D) + tl.arange(0, D)[None, :])


@triton.jit
def forward(
    Query: tl.tensor,
    TiledKey: tl.tensor,
    TiledValue: tl.tensor,
    Chosen: tl.tensor,
    Tokens: tl.tensor,
    Sizes: tl.tensor,
    Output: tl.tensor,
    LogSums: tl.tensor,
    scale: float,
    length: int,
    others: int,
    heads: int,
    kept: int,
    D: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    tile, tiles, slots = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE)
    row = tl.program_id(1).to(tl.int64) * tiles + tile
    raster = _offsets(tl.load(Tokens + tile * TILE + slots), length, heads, D)
    tiled = _offsets(slots, others * TILE, heads, D)
    query = tl.load(Query + raster)
    largest = tl.full([TILE], float("-inf"), tl.float32)
    total, output = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    for index in range(kept):
        other = tl.load(Chosen + row * kept + index)
        at = other * (TILE * D) * heads
        logits = _dot(query, tl.trans(tl.load(TiledKey + tiled + at)), None, WIDEN)
        real = slots[None, :] < tl.load(Sizes + other)
        logits = tl.where(real, logits * (scale * LOG2_E), float("-inf"))
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        weights, shrink = tl.exp2(logits - new_largest[:, None]), tl.exp2(largest - new_largest)
        total, largest = total * shrink + tl.sum(weights, 1), new_largest
        output = _dot(weights, tl.load(TiledValue + tiled + at), output * shrink[:, None], WIDEN)
    is_token = slots < tl.load(Sizes + tile)
    tl.store(
        Output + raster, narrow(output / total[:, None], query.dtype, WIDEN), is_token[:, None]
    )
    # Infinity gives a padding row weights of zero in the backward.
    log_sums = tl.where(is_token, largest + tl.log2(total), float("inf"))
    tl.store(LogSums + row * TILE + slots, log_sums)


@triton.jit
def query_gradient(
    Query: tl.tensor,
    TiledKey: tl.tensor,
    TiledValue: tl.tensor,
    Chosen: tl.tensor,
    Tokens: tl.tensor,
    Sizes: tl.tensor,
    Output: tl.tensor,
    LogSums: tl.tensor,
    Gradient: tl.tensor,
    Deltas: tl.tensor,
    OfQuery: tl.tensor,
    scale: float,
    length: int,
    others: int,
    heads: int,
    kept: int,
    D: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """Also store each row's sum of output × gradient in `Deltas`, for the next kernel."""
    tile, tiles, slots = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE)
    row = tl.program_id(1).to(tl.int64) * tiles + tile
    raster = _offsets(tl.load(Tokens + tile * TILE + slots), length, heads, D)
    tiled = _offsets(slots, others * TILE, heads, D)
    query, gradient = tl.load(Query + raster), tl.load(Gradient + raster)
    deltas = tl.sum(tl.load(Output + raster).to(tl.float32) * gradient.to(tl.float32), 1)
    tl.store(Deltas + row * TILE + slots, deltas)
    log_sums = tl.load(LogSums + row * TILE + slots)
    d_query = tl.zeros([TILE, D], tl.float32)
    for index in range(kept):
        other = tl.load(Chosen + row * kept + index)
        at = other * (TILE * D) * heads
        key = tl.load(TiledKey + tiled + at)
        logits = _dot(query, tl.trans(key), None, WIDEN) * (scale * LOG2_E)
        real = slots[None, :] < tl.load(Sizes + other)
        weights = tl.exp2(tl.where(real, logits - log_sums[:, None], float("-inf")))
        d_weights = _dot(gradient, tl.trans(tl.load(TiledValue + tiled + at)), None, WIDEN)
        d_query = _dot(weights * (d_weights - deltas[:, None]), key, d_query, WIDEN)
    raster = _offsets(tl.load(Tokens + tile * TILE + slots), length, heads, D)
    tl.store(OfQuery + raster, d_query * scale, (slots < tl.load(Sizes + tile))[:, None])


@triton.jit
def key_value_gradients(
    TiledQuery: tl.tensor,
    Key: tl.tensor,
    Value: tl.tensor,
    Choosers: tl.tensor,
    Starts: tl.tensor,
    Tokens: tl.tensor,
    Sizes: tl.tensor,
    LogSums: tl.tensor,
    TiledGradient: tl.tensor,
    Deltas: tl.tensor,
    OfKey: tl.tensor,
    OfValue: tl.tensor,
    scale: float,
    length: int,
    others: int,
    heads: int,
    kept: int,
    D: tl.constexpr,
    WIDEN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The query tiles that chose key tile t are `Choosers[Starts[t] : Starts[t + 1]]`.

    They are taken `STEP` rows at a time, because the two results fill half of the registers.
    """
    tile, tiles, slots = tl.program_id(0), tl.num_programs(0), tl.arange(0, TILE)
    first_row, part = tl.program_id(1).to(tl.int64) * others, tl.arange(0, STEP)
    raster = _offsets(tl.load(Tokens + tile * TILE + slots), length, heads, D)
    tiled = _offsets(part, others * TILE, heads, D)
    key, value = tl.load(Key + raster), tl.load(Value + raster)
    d_key, d_value = tl.zeros([TILE, D], tl.float32), tl.zeros([TILE, D], tl.float32)
    bounds = Starts + tl.program_id(1).to(tl.int64) * (tiles + 1) + tile
    PARTS: tl.constexpr = TILE // STEP
    for index in range(tl.load(bounds) * PARTS, tl.load(bounds + 1) * PARTS):
        chooser = tl.load(Choosers + first_row * kept + index // PARTS)
        first = tl.multiple_of((chooser - index // PARTS) * TILE + index * STEP, STEP)
        at, rows = first * D * heads, first_row * TILE + first + part
        query, gradient = tl.load(TiledQuery + tiled + at), tl.load(TiledGradient + tiled + at)
        logits = _dot(key, tl.trans(query), None, WIDEN) * (scale * LOG2_E)
        # Padding keys need no mask here: their rows stay apart, and are not stored.
        weights = tl.exp2(logits - tl.load(LogSums + rows)[None, :])
        d_value = _dot(weights, gradient, d_value, WIDEN)
        d_weights = _dot(value, tl.trans(gradient), None, WIDEN)
        d_logits = weights * (d_weights - tl.load(Deltas + rows)[None, :])
        d_key = _dot(d_logits, query, d_key, WIDEN)
    raster = _offsets(tl.load(Tokens + tile * TILE + slots), length, heads, D)
    is_token = (slots < tl.load(Sizes + tile))[:, None]
    tl.store(OfKey + raster, d_key * scale, is_token)
    tl.store(OfValue + raster, d_value, is_token)
