"""A causal Wan as stock diffusers' model with a mask, in one pass and with no cache."""

import torch
from diffusers import WanTransformer3DModel


def stock_copy(module):
    """In float64, with `module`'s weights."""
    model = WanTransformer3DModel.from_config(module.config).double()
    model.load_state_dict({name: tensor.detach() for name, tensor in module.state_dict().items()})
    for block in model.blocks:  # diffusers would round these through float32
        for name in ("norm1", "norm2", "norm3"):
            norm = getattr(block, name)
            norm.forward = lambda x, norm=norm: torch.nn.functional.layer_norm(
                x.double(), norm.normalized_shape, norm.weight, norm.bias, norm.eps
            )
    return model


def velocity(model, latents, timesteps, text, positions=None, sees=None):
    """`timesteps` are [B] or [B, F]. Frame i lies at `positions[i]`, and `sees[i, j]` frame j."""
    frames, per_frame = latents.shape[2], latents.shape[3] * latents.shape[4] // 4
    timesteps = torch.as_tensor(timesteps).double().reshape(len(latents), -1).expand(-1, frames)
    hooks = []
    if positions is not None:
        hooks.append(model.rope.register_forward_hook(_placed(model, positions, per_frame)))
    if sees is not None:
        mask = sees.repeat_interleave(per_frame, 0).repeat_interleave(per_frame, 1)
        hooks += [
            block.attn1.register_forward_pre_hook(lambda _, given: (*given[:2], mask, given[3]))
            for block in model.blocks
        ]
    try:
        by_token = timesteps.repeat_interleave(per_frame, 1)
        return model(latents.double(), by_token, text.double()).sample
    finally:
        for hook in hooks:
            hook.remove()


def _placed(model, positions, per_frame):
    size = model.rope.t_dim
    angles = torch.tensor(positions).double()[:, None] * 1e4 ** -(torch.arange(0, size, 2) / size)
    angles = angles.repeat_interleave(2, 1).repeat_interleave(per_frame, 0)[None, :, None]

    def replace_time(_, __, waves):
        own = angles.cos(), angles.sin()
        return tuple(torch.cat([a, b[..., size:]], 3) for a, b in zip(own, waves, strict=True))

    return replace_time


def in_window(positions, chunk, window=None, sink=0):
    """Which frames see which, by the manual's rule."""
    frame = torch.tensor(positions)
    end = (frame // chunk + 1)[:, None] * chunk
    is_recent = frame >= end - (window - sink) if window else True
    return (frame < end) & (is_recent | (frame < sink))


def teacher_forced(model, noisy, timesteps, text, clean, chunk):
    """A noisy chunk sees itself, and the clean chunks before it."""
    frames = list(range(clean.shape[2]))
    number = torch.tensor(frames) // chunk
    same, earlier = number[:, None] == number, number[:, None] > number
    sees = torch.cat([torch.cat([same | earlier, ~same & same], 1), torch.cat([earlier, same], 1)])
    timesteps = timesteps.reshape(-1, 1).expand(-1, len(frames))
    both = torch.cat([clean, noisy], 2), torch.cat([timesteps * 0, timesteps], 1)
    return velocity(model, *both, text, frames * 2, sees)[:, :, len(frames) :]


def gradient_error(module, oracle):
    """Over all the weights, relative to the oracle's gradient."""
    expected = {name: each.grad for name, each in oracle.named_parameters()}
    pairs = [(each.grad, expected[name]) for name, each in module.named_parameters()]
    assert [own is None for own, _ in pairs] == [right is None for _, right in pairs]
    own, right = (torch.cat([p[n].flatten() for p in pairs if p[n] is not None]) for n in (0, 1))
    return ((own - right).norm() / right.norm()).item()
