"""Random draws that are a function of an address, so there is no generator state to lose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b

import torch

Address = str | int


class Random:
    """`Random(seed).at("noise", step)` names a draw; the same address gives the same value."""

    def __init__(self, *address: Address) -> None:
        self.address = address

    def at(self, *address: Address) -> "Random":
        return Random(*self.address, *address)

    def bits(self) -> int:
        return int.from_bytes(blake2b(repr(self.address).encode(), digest_size=8).digest())

    def uniform(self) -> float:
        """On [0, 1)."""
        return (self.bits() >> 11) / 2**53

    def integer(self, stop: int) -> int:
        return self.bits() % stop

    def normal(self, shape: Sequence[int], device: torch.device | str = "cpu") -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(self.bits())
        return torch.randn(shape, generator=generator, device=device)

    def shuffled(self, position: int, size: int) -> int:
        """The item at `position` of an endless walk over `size` items, reshuffled each epoch.

        A Feistel network permutes the indices, so memory does not grow with the data.
        """
        epoch, index = divmod(position, size)
        half_bits = ((size - 1).bit_length() + 1) // 2
        side: int = 2**half_bits
        while True:
            left, right = divmod(index, side)
            for round_ in range(4):
                left, right = right, (left + self.at(epoch, round_, right).bits()) % side
            index = left * side + right
            if index < size:
                return index

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seed torch's CPU generator for a while, for code such as a module's constructor."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.bits())
            yield
