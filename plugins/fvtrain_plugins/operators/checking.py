"""Compares a faster form of the operators with the plain one, in values and gradients."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fvtrain import Random, RunError
from fvtrain_plugins.operators.plain import PLAIN, Operators

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # of the relative error
SAMPLES, GROUPS, EPS = 2, 2, 1e-6
GROUP_TOKENS = 19  # the rows of one backward program, and part of another
NARROW = 16  # the outputs of a linear layer
KEY_COUNTS = (200, 192)  # the second is of the kind at which cuDNN can fail
Call = Callable[..., Tensor]


def errors(
    operators: Operators, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    """Return each operator's largest relative error, against the plain form in fp32."""
    width, tokens = heads * head_size, GROUPS * GROUP_TOKENS

    def draw(name: str, *shape: int) -> Tensor:
        return Random("check", name).normal(shape).to(device)

    x, update = ((draw(name, SAMPLES, tokens, width) + 0.5).to(dtype) for name in ("x", "update"))
    weight, bias = (draw(name, width).to(dtype) for name in ("weight", "bias"))
    table, angles = (
        draw("table", SAMPLES, GROUPS, 6, width),
        draw("angles", tokens, head_size // 2),
    )
    matrix = (draw("matrix", NARROW, width) / width**0.5).to(dtype)
    rotation = torch.polar(torch.ones_like(angles), angles)
    calls: dict[str, tuple[Call, list[Tensor]]] = {
        "modulate": (lambda ops, x, t: ops.modulate(x, *t.unbind(2)[:2], EPS), [x, table]),
        "layer_norm": (lambda ops, *inputs: ops.layer_norm(*inputs, EPS), [x, weight, bias]),
        "rms_norm": (lambda ops, *inputs: ops.rms_rope(*inputs, None, EPS), [x, weight]),
        "rms_rope": (
            lambda ops, *inputs: ops.rms_rope(*inputs, ops.angles(rotation, heads), EPS),
            [x, weight],
        ),
        "add_gated": (lambda ops, x, u, t: ops.add_gated(x, u, t.unbind(2)[2]), [x, update, table]),
        "gelu": (lambda ops, x: ops.gelu(x), [x]),
        "linear_gelu": (_linear_gelu, [x, matrix, draw("offset", NARROW).to(dtype)]),
    }
    by_operator = {}
    for name, (call, inputs) in calls.items():
        expected = outcomes(call, PLAIN, [x.float() for x in inputs])
        by_operator[name] = largest_error(outcomes(call, operators, inputs), expected)
    return by_operator


def _linear_gelu(operators: Operators, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer._parameters = {"weight": weight, "bias": bias}  # type: ignore[dict-item]
    return operators.linear_gelu(layer, x)


def outcomes(call: Call, subject: object, inputs: list[Tensor]) -> list[Tensor]:
    """Return the result without gradient and with it, and then each input's gradient."""
    with torch.no_grad():
        without_gradient = call(subject, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        output = call(subject, *leaves)
    direction = Random("check", "direction").normal(output.shape).bfloat16().to(output)
    return [without_gradient, output.detach(), *torch.autograd.grad(output, leaves, direction)]


def largest_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error. A NaN counts as infinite."""
    pairs = zip(actual, expected, strict=True)
    relative = [(got.float() - wanted).norm() / wanted.norm() for got, wanted in pairs]
    return float(torch.stack(relative).nan_to_num(nan=torch.inf).max())


def attention_error(
    attend: Call, head_size: int, dtype: torch.dtype, device: torch.device, keys: int
) -> float:
    def by_the_formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return torch.softmax(query @ key.mT * head_size**-0.5, 3) @ value

    inputs = [
        Random("check", name).normal((2, tokens, 2, head_size)).to(device, dtype).transpose(1, 2)
        for name, tokens in (("query", 75), ("key", keys), ("value", keys))
    ]
    actual = outcomes(lambda attention, *qkv: attention(*qkv), attend, inputs)
    wide = [x.float() for x in inputs]
    return largest_error(actual, outcomes(lambda plain, *qkv: plain(*qkv), by_the_formula, wide))


def verify(
    subject: str, measure: Callable[[], dict[str, float]], tolerance: float, remedy: str
) -> None:
    """Check kernels at the start of a job, as its GPU, driver or compiler may be new to them."""
    try:
        by_name = measure()
    except Exception as error:  # Triton and the drivers raise many kinds
        raise RunError(f"{subject} cannot run here: {error!r}\n{remedy}") from error
    wrong = [f"{name} by {error:.2g}" for name, error in by_name.items() if error > tolerance]
    if wrong:
        raise RunError(f"{subject} and the plain path differ here: {', '.join(wrong)}; {remedy}")
