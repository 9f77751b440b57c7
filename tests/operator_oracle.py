"""The operators in float64, from their formulas, and the comparison of a faster form with them."""

import torch

from fvtrain import Random

EPS = 1e-6
# name: samples, groups, tokens in a group, heads, head size
SIZES = {
    "one group": (2, 1, 19, 3, 12),
    "a group for each frame": (2, 3, 5, 2, 10),
    "a group for each token": (1, 7, 1, 1, 6),
    "Wan 1.3B's width": (1, 1, 17, 12, 128),
}


def per_token(by_group, x):
    return by_group.repeat_interleave(x.shape[1] // by_group.shape[1], dim=1)


def standardised(x):
    return (x - x.mean(2, keepdim=True)) / (x.var(2, correction=0, keepdim=True) + EPS).sqrt()


def rms(x, weight):
    return x / (x.square().mean(2, keepdim=True) + EPS).sqrt() * weight


def turned(x, angles, heads):
    matrices = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=2)
    pairs = x.unflatten(2, (heads, -1, 2))
    return torch.einsum("tpij,bthpj->bthpi", matrices.unflatten(2, (2, 2)), pairs).flatten(2)


def attended(query, key, value, heads):
    q, k, v = (each.unflatten(2, (heads, -1)) for each in (query, key, value))
    shares = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5).softmax(3)
    return torch.einsum("bhqk,bkhd->bqhd", shares, v).flatten(2)


def errors(ops, size, dtype, device="cpu"):
    """For each operator, the largest relative error among its results and gradients."""
    samples, groups, per_group, heads, head_size = SIZES[size]
    tokens, width = groups * per_group, heads * head_size

    def draw(name, *shape, dtype=dtype):
        return Random(size, name).normal(shape).to(device, dtype)

    x, update = 3 * draw("x", samples, tokens, width) + 2, draw("update", samples, tokens, width)
    weight, bias = draw("weight", width), draw("bias", width)
    table = draw("table", samples, groups, 6, width, dtype=torch.float32)
    key, value = draw("key", samples, 3, width), draw("value", samples, 3, width)
    angles = draw("angles", tokens, head_size // 2, dtype=torch.float64)
    rotation = ops.angles(torch.polar(torch.ones_like(angles), angles).to(torch.complex64), heads)
    cases = {
        "modulate": (
            [x, table],
            lambda x, t: ops.modulate(x, t[:, :, 3], t[:, :, 4], EPS),
            lambda x, t: (
                standardised(x) * (1 + per_token(t[:, :, 4], x)) + per_token(t[:, :, 3], x)
            ),
        ),
        "layer_norm": (
            [x, weight, bias],
            lambda x, w, b: ops.layer_norm(x, w, b, EPS),
            lambda x, w, b: standardised(x) * w + b,
        ),
        "rms_norm": ([x, weight], lambda x, w: ops.rms_rope(x, w, None, EPS), rms),
        "rms_rope": (
            [x, weight],
            lambda x, w: ops.rms_rope(x, w, rotation, EPS),
            lambda x, w: turned(rms(x, w), angles, heads),
        ),
        "add_gated": (
            [x, update, table],
            lambda x, u, t: ops.add_gated(x, u, t[:, :, 2]),
            lambda x, u, t: x + u * per_token(t[:, :, 2], x),
        ),
        "gelu": (
            [x],
            ops.gelu,
            lambda x: x * (1 + ((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
        ),
        "attend_to_text": (
            [update, key, value],
            lambda q, k, v: ops.attend_to_text(q, *ops.text_keys(k, v, heads), heads),
            lambda q, k, v: attended(q, k, v, heads),
        ),
    }
    # Not contiguous, as a gradient that comes from attention is not.
    direction = draw("direction", tokens, samples, width).transpose(0, 1)

    def outcomes(function, inputs):
        with torch.no_grad():
            quick = function(*inputs)
        leaves = [each.detach().requires_grad_() for each in inputs]
        output = function(*leaves)
        return [quick, output, *torch.autograd.grad(output, leaves, direction.to(output.dtype))]

    found = {}
    for name, (inputs, ours, formula) in cases.items():
        actual, expected = outcomes(ours, inputs), outcomes(formula, [x.double() for x in inputs])
        assert actual[0].dtype == actual[1].dtype == dtype
        each = [(a.double() - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)]
        found[name] = torch.stack(each).max().item()
    return found
