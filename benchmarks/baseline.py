"""A Self-Forcing cycle as a plain loop on stock diffusers blocks, doing upstream's work.

It keeps a zeroed, full-length KV cache with its end position on the device, applies RoPE in
float64, runs a context pass after every chunk, recomputes whole blocks, scores with two teacher
passes and averages on the CPU. It caches the text's keys and values for a rollout. It spares itself
upstream's text encoder, its rebuilding of RoPE tables in each layer, and its gradient path through
earlier chunks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import WanTransformer3DModel
from torch import Tensor
from torch.nn.functional import mse_loss, scaled_dot_product_attention


@dataclass
class Draws:
    """One update's data and random choices."""

    text: Tensor
    noises: list[Tensor]  # one for each step, up to the exit
    score_timesteps: Tensor
    score_noise: Tensor


class Chunk:
    """Travels to the attention processors in the place of the rotary embedding."""

    def __init__(self, rotation: Tensor, start: int, cache: list[dict[str, Tensor]] | None) -> None:
        self.rotation, self.start, self.cache = rotation, start, cache


class SelfAttention:
    def __init__(self, layer: int) -> None:
        self.layer = layer

    def __call__(self, attention: Any, x: Tensor, _: None, __: None, chunk: Chunk) -> Tensor:
        def heads(y: Tensor) -> Tensor:
            return torch.unflatten(y, 2, (attention.heads, -1))

        def rotated(y: Tensor) -> Tensor:
            pairs = torch.view_as_complex(heads(y).double().unflatten(3, (-1, 2)))
            return torch.view_as_real(pairs * chunk.rotation).flatten(3).type_as(y)

        query = rotated(attention.norm_q(attention.to_q(x)))
        key, value = rotated(attention.norm_k(attention.to_k(x))), heads(attention.to_v(x))
        if chunk.cache is not None:
            cache, start, end = chunk.cache[self.layer], chunk.start, chunk.start + x.shape[1]
            end += int(cache["local_end"].item()) - int(cache["global_end"].item())
            if torch.is_grad_enabled():
                pairs = (("key", key), ("value", value))
                key, value = (torch.cat([cache[n][:, :start].detach(), y], 1) for n, y in pairs)
            else:
                cache["key"][:, start:end], cache["value"][:, start:end] = key, value
                key, value = cache["key"][:, :end], cache["value"][:, :end]
            cache["local_end"].fill_(end), cache["global_end"].fill_(end)
        query, key, value = (y.transpose(1, 2) for y in (query, key, value))
        attended = scaled_dot_product_attention(query, key, value)
        output: Tensor = attention.to_out[0](attended.transpose(1, 2).flatten(2))
        return output


class CrossAttention:
    """As in fvtrain, a rollout's calls without gradient project the text once."""

    def __init__(self, layer: int, rope: "Rope") -> None:
        self.layer, self.rope = layer, rope

    def __call__(self, attention: Any, x: Tensor, text: Tensor, *_: None) -> Tensor:
        def heads(y: Tensor) -> Tensor:
            return torch.unflatten(y, 2, (attention.heads, -1)).transpose(1, 2)

        kept = {}
        if self.rope.cache is not None and not torch.is_grad_enabled():
            kept = self.rope.cache[self.layer]
        if "text_key" not in kept:
            kept["text_key"] = heads(attention.norm_k(attention.to_k(text)))
            kept["text_value"] = heads(attention.to_v(text))
        query = heads(attention.norm_q(attention.to_q(x)))
        attended = scaled_dot_product_attention(query, kept["text_key"], kept["text_value"])
        output: Tensor = attention.to_out[0](attended.transpose(1, 2).flatten(2))
        return output


class Rope(torch.nn.Module):
    def __init__(self, stock: Any, shape: tuple[int, ...]) -> None:
        super().__init__()
        cosine, sine = (part[0, :, :, ::2].double() for part in stock(torch.empty(1, *shape)))
        self.table, self.frames = torch.complex(cosine, sine), shape[1]
        self.first_frame = 0
        self.cache: list[dict[str, Tensor]] | None = None

    def forward(self, latents: Tensor) -> Chunk:
        per_frame = len(self.table) // self.frames
        start, self.table = self.first_frame * per_frame, self.table.to(latents.device)
        return Chunk(self.table[start : start + latents.shape[2] * per_frame], start, self.cache)


def stock_model(config: Any, weights: Mapping[str, Tensor], shape: tuple[int, ...]) -> Any:
    with init_empty_weights():
        model = WanTransformer3DModel.from_config(dict(config))
    model.load_state_dict(weights, assign=True)
    model.rope = Rope(model.rope, shape)
    for layer, block in enumerate(model.blocks):
        block.attn1.set_processor(SelfAttention(layer))
        block.attn2.set_processor(CrossAttention(layer, model.rope))
    model.enable_gradient_checkpointing()
    return model


@dataclass
class Baseline:
    student: Any
    critic: Any
    teacher: Any
    optimizer: Callable[[Any], torch.optim.Optimizer]
    timesteps: list[float]
    chunk_frames: int
    negative: Tensor
    guidance: float
    mixed: bool  # bf16 autocast

    def __post_init__(self) -> None:
        self.optimizers = {model: self.optimizer(model) for model in (self.student, self.critic)}
        self.average = [p.detach().cpu().clone() for p in self.student.parameters()]

    def cycle(self, draws: list[Draws]) -> dict[str, float]:
        critic_losses = [self._update(self.critic, self._critic_loss(d)) for d in draws[:-1]]
        dmd_loss = self._update(self.student, self._dmd_loss(draws[-1]))
        for average, parameter in zip(self.average, self.student.parameters(), strict=True):
            average.mul_(0.99).add_(parameter.detach().cpu(), alpha=0.01)
        return {"critic_loss": sum(critic_losses) / len(critic_losses), "dmd_loss": dmd_loss}

    def _update(self, model: Any, loss: Tensor) -> float:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        self.optimizers[model].step()
        self.optimizers[model].zero_grad()
        return loss.item()

    def _velocity(self, model: Any, x: Tensor, timesteps: Tensor | float, text: Tensor) -> Tensor:
        timesteps = torch.as_tensor(timesteps, device=x.device).expand(len(x))
        cache = model.rope.cache
        if cache and "text_key" in cache[0] and not torch.is_grad_enabled():
            text = text[:, :0]  # nothing would read its embedding
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.mixed):
            velocity: Tensor = model(x, timesteps, text, return_dict=False)[0]
        return velocity.float()

    def _rollout(self, draws: Draws) -> Tensor:
        rope, config, noise = self.student.rope, self.student.config, draws.noises[0]
        size = len(noise), len(rope.table), config.num_attention_heads, config.attention_head_dim
        dtype = torch.bfloat16 if self.mixed else torch.float32
        rope.cache = [
            {name: noise.new_zeros(size, dtype=dtype) for name in ("key", "value")}
            | {name: noise.new_zeros(1, dtype=torch.long) for name in ("local_end", "global_end")}
            for _ in self.student.blocks
        ]
        chunks, learning = [], torch.is_grad_enabled()
        for rope.first_frame in range(0, noise.shape[2], self.chunk_frames):
            frames = slice(rope.first_frame, rope.first_frame + self.chunk_frames)
            x0 = torch.zeros_like(noise[:, :, frames])
            for step, (timestep, fresh) in enumerate(
                zip(self.timesteps, draws.noises, strict=False)
            ):
                sigma = timestep / 1000
                noisy = (1 - sigma) * x0 + sigma * fresh[:, :, frames]
                with torch.set_grad_enabled(learning and step == len(draws.noises) - 1):
                    x0 = noisy - sigma * self._velocity(self.student, noisy, timestep, draws.text)
            chunks.append(x0)
            with torch.no_grad():
                self._velocity(self.student, x0, 0.0, draws.text)
        return torch.cat(chunks, dim=2)

    def _noised(self, sample: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        sigma = draws.score_timesteps.view(-1, 1, 1, 1, 1) / 1000
        return (1 - sigma) * sample.detach() + sigma * draws.score_noise, sigma

    def _critic_loss(self, draws: Draws) -> Tensor:
        with torch.no_grad():
            sample = self._rollout(draws)
        noisy, _ = self._noised(sample, draws)
        velocity = self._velocity(self.critic, noisy, draws.score_timesteps, draws.text)
        return mse_loss(velocity, draws.score_noise - sample)

    def _dmd_loss(self, draws: Draws) -> Tensor:
        sample = self._rollout(draws)
        noisy, sigma = self._noised(sample, draws)
        with torch.no_grad():
            fake, conditional, unconditional = (
                noisy - sigma * self._velocity(model, noisy, draws.score_timesteps, text)
                for model, text in (
                    (self.critic, draws.text),
                    (self.teacher, draws.text),
                    (self.teacher, self.negative.expand_as(draws.text)),
                )
            )
            real = unconditional + self.guidance * (conditional - unconditional)
            direction = (fake - real) / (sample - real).abs().mean((1, 2, 3, 4), keepdim=True)
        return mse_loss(sample.double(), (sample.double() - direction).detach()) / 2
