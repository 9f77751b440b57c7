"""The inputs that a video is generated from, besides noise."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor


class Condition:
    """Every tensor has a row for each sample. It is a plain class, as FSDP rebuilds dataclasses.

    `text` is [B, L, D]. `extras` reach the model as keyword arguments; one with five axes is laid
    out as latents are, with a value for each frame. `given` [B, C, G, H, W] holds leading frames
    that are known: the model sees them clean, at timestep 0, and they come out as they are.
    """

    def __init__(
        self, text: Tensor, extras: Mapping[str, Tensor] | None = None, given: Tensor | None = None
    ) -> None:
        self.text, self.extras, self.given = text, dict(extras or {}), given

    @staticmethod
    def of(text: "Condition | Tensor") -> "Condition":
        return text if isinstance(text, Condition) else Condition(text)

    @staticmethod
    def cat(parts: Sequence["Condition"]) -> "Condition":
        """Concatenate conditions into one batch."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if len({(frozenset(part.extras), part.given_frames) for part in parts}) > 1:
            raise ValueError("conditions with other extras or given frames cannot share a batch")
        given = [part.given for part in parts if part.given is not None]
        return Condition(
            torch.cat([part.text for part in parts]),
            {name: torch.cat([part.extras[name] for part in parts]) for name in first.extras},
            torch.cat(given) if given else None,
        )

    def __len__(self) -> int:
        return len(self.text)

    @property
    def given_frames(self) -> int:
        return 0 if self.given is None else self.given.shape[2]

    def rows(self, rows: slice) -> "Condition":
        return self._mapped(lambda tensor: tensor[rows])

    def to(self, device: torch.device) -> "Condition":
        return self._mapped(lambda tensor: tensor.to(device))

    def frames(self, start: int, stop: int) -> "Condition":
        """The condition of a chunk, whose frames are counted from the video's first."""
        for name, extra in self.extras.items():
            if extra.ndim == 5 and extra.shape[2] < stop:
                raise ValueError(f"the extra '{name}' ends before frame {stop} of the video")
        extras = {
            name: extra[:, :, start:stop] if extra.ndim == 5 else extra
            for name, extra in self.extras.items()
        }
        if self.given is None or start >= self.given_frames:
            return Condition(self.text, extras)
        return Condition(self.text, extras, self.given[:, :, start:stop])

    def unconditional(self, negative: Tensor) -> "Condition":
        """The unconditional branch of guidance, which has the text `negative` [1, L, D]."""
        return self.with_text(negative)

    def with_text(self, text: Tensor) -> "Condition":
        """Replace the text. `text` is [1, L, D], or has a row for each sample."""
        return Condition(text.expand_as(self.text), self.extras, self.given)

    def as_shown(self, latents: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the model's inputs, in which the given frames are clean and at timestep 0."""
        if self.given is None:
            return latents, timesteps
        timesteps = timesteps.reshape(len(latents), -1).expand(-1, latents.shape[2]).clone()
        timesteps[:, : self.given_frames] = 0
        return self.with_given(latents), timesteps

    def with_given(self, latents: Tensor) -> Tensor:
        """Replace the leading frames of `latents` by the given ones."""
        if self.given is None:
            return latents
        return torch.cat([self.given.to(latents.dtype), self.without_given(latents)], dim=2)

    def without_given(self, latents: Tensor) -> Tensor:
        """Drop the given frames, which a loss should not cover."""
        return latents if self.given is None else latents[:, :, self.given_frames :]

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Condition":
        extras = {name: change(extra) for name, extra in self.extras.items()}
        given = None if self.given is None else change(self.given)
        return Condition(change(self.text), extras, given)
