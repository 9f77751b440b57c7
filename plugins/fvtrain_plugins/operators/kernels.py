"""Triton kernels that read each token once and write it once, and compute in fp32 between.

A forward program owns one row. A backward program owns up to `ROWS` rows of one group, and writes
its own sums of the parameters' gradients. There are no atomics, so results repeat.

No kernel is specialised on a count of rows. Triton would compile anew by whether 16 divides it, and
the code that a run checks at its start would not be the code that it trains with.
"""

import triton
import triton.language as tl


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, WIDEN: tl.constexpr) -> tl.tensor:
    if WIDEN and x.dtype == tl.float32 and dtype == tl.bfloat16:  # the interpreter only truncates
        x = (x.to(tl.uint32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def _load(Row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(Row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _store(Row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, WIDEN: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[0])
    tl.store(Row + columns, narrow(x, Row.dtype.element_ty, WIDEN), mask=columns < WIDTH)


@triton.jit
def _program_rows(group_rows: int, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A backward program's group, its first row, and how many rows it has."""
    pieces = tl.cdiv(group_rows, ROWS)
    group, skipped = tl.program_id(0) // pieces, tl.program_id(0) % pieces * ROWS
    group = group.to(tl.int64)
    return group, group * group_rows + skipped, tl.minimum(ROWS, group_rows - skipped)


@triton.jit
def _standardised(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    centred = tl.where(tl.arange(0, x.shape[0]) < WIDTH, x - tl.sum(x) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    return centred * factor, factor


@triton.jit
def _rotated(x: tl.tensor, Angles: tl.tensor, SIGN: tl.constexpr, HEAD: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = x.shape[0] // 2
    angles = tl.load(Angles + tl.arange(0, x.shape[0]) % HEAD)
    cosine, sine = tl.split(tl.reshape(angles, (PAIRS, 2)))
    even, odd = tl.split(tl.reshape(x, (PAIRS, 2)))
    sine *= SIGN
    return tl.reshape(tl.join(even * cosine - odd * sine, even * sine + odd * cosine), x.shape)


@triton.jit(do_not_specialize=["group_rows"])
def norm_forward(
    X: tl.tensor,
    Shift: tl.tensor,
    Scale: tl.tensor,
    Output: tl.tensor,
    offset: float,
    eps: float,
    group_rows: int,
    stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = (tl.program_id(0) // group_rows).to(tl.int64)
    normed, _ = _standardised(_load(X + row * WIDTH, WIDTH, BLOCK), eps, WIDTH)
    scale = offset + _load(Scale + group * stride, WIDTH, BLOCK)
    shift = _load(Shift + group * stride, WIDTH, BLOCK)
    _store(Output + row * WIDTH, normed * scale + shift, WIDTH, WIDEN)


@triton.jit(do_not_specialize=["group_rows"])
def norm_backward(
    X: tl.tensor,
    Scale: tl.tensor,
    Gradient: tl.tensor,
    OfX: tl.tensor,
    Sums: tl.tensor,
    offset: float,
    eps: float,
    group_rows: int,
    stride: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    group, first, count = _program_rows(group_rows, ROWS)
    scale = offset + _load(Scale + group * stride, WIDTH, BLOCK)
    d_shift, d_scale = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for index in range(count):
        start = (first + index) * WIDTH
        gradient = _load(Gradient + start, WIDTH, BLOCK)
        normed, factor = _standardised(_load(X + start, WIDTH, BLOCK), eps, WIDTH)
        d_shift += gradient
        d_scale += gradient * normed
        d_normed = gradient * scale
        along = tl.sum(d_normed) + normed * tl.sum(d_normed * normed)
        _store(OfX + start, (d_normed - along / WIDTH) * factor, WIDTH, WIDEN)
    Sums += tl.program_id(0).to(tl.int64) * 2 * WIDTH
    _store(Sums, d_shift, WIDTH, WIDEN)
    _store(Sums + WIDTH, d_scale, WIDTH, WIDEN)


@triton.jit(do_not_specialize=["tokens"])
def rms_rope_forward(
    X: tl.tensor,
    Weight: tl.tensor,
    Rotation: tl.tensor,
    Output: tl.tensor,
    eps: float,
    tokens: int,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    """A `HEAD` of 0 means no rotation."""
    row = tl.program_id(0).to(tl.int64)
    x = _load(X + row * WIDTH, WIDTH, BLOCK)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * _load(Weight, WIDTH, BLOCK)
    if HEAD > 0:
        x = _rotated(x, Rotation + tl.program_id(0) % tokens * HEAD, 1, HEAD)
    _store(Output + row * WIDTH, x, WIDTH, WIDEN)


@triton.jit(do_not_specialize=["tokens"])
def rms_rope_backward(
    X: tl.tensor,
    Weight: tl.tensor,
    Rotation: tl.tensor,
    Gradient: tl.tensor,
    OfX: tl.tensor,
    Sums: tl.tensor,
    eps: float,
    tokens: int,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    sample, first, count = _program_rows(tokens, ROWS)
    weight, d_weight = _load(Weight, WIDTH, BLOCK), tl.zeros([BLOCK], tl.float32)
    for index in range(count):
        start = (first + index) * WIDTH
        gradient, x = _load(Gradient + start, WIDTH, BLOCK), _load(X + start, WIDTH, BLOCK)
        if HEAD > 0:
            token = first + index - sample * tokens
            gradient = _rotated(gradient, Rotation + token * HEAD, -1, HEAD)
        factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        normed = x * factor
        d_weight += gradient * normed
        d_normed = gradient * weight
        along = normed * (tl.sum(d_normed * normed) / WIDTH)
        _store(OfX + start, (d_normed - along) * factor, WIDTH, WIDEN)
    _store(Sums + tl.program_id(0).to(tl.int64) * WIDTH, d_weight, WIDTH, WIDEN)


@triton.jit(do_not_specialize=["group_rows"])
def add_gated_forward(
    X: tl.tensor,
    Update: tl.tensor,
    Gate: tl.tensor,
    Output: tl.tensor,
    group_rows: int,
    stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    group = (tl.program_id(0) // group_rows).to(tl.int64)
    gated = _load(Update + start, WIDTH, BLOCK) * _load(Gate + group * stride, WIDTH, BLOCK)
    _store(Output + start, _load(X + start, WIDTH, BLOCK) + gated, WIDTH, WIDEN)


@triton.jit(do_not_specialize=["group_rows"])
def add_gated_backward(
    Update: tl.tensor,
    Gate: tl.tensor,
    Gradient: tl.tensor,
    OfUpdate: tl.tensor,
    Sums: tl.tensor,
    group_rows: int,
    stride: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    group, first, count = _program_rows(group_rows, ROWS)
    gate, d_gate = _load(Gate + group * stride, WIDTH, BLOCK), tl.zeros([BLOCK], tl.float32)
    for index in range(count):
        start = (first + index) * WIDTH
        gradient = _load(Gradient + start, WIDTH, BLOCK)
        d_gate += gradient * _load(Update + start, WIDTH, BLOCK)
        _store(OfUpdate + start, gradient * gate, WIDTH, WIDEN)
    _store(Sums + tl.program_id(0).to(tl.int64) * WIDTH, d_gate, WIDTH, WIDEN)
