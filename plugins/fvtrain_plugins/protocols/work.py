"""What a model call costs. A module tells the monitor through `work(*inputs, **extras)`."""

from dataclasses import dataclass


@dataclass
class Work:
    """Sums over the call's samples. FLOPs are those of the forward's matrix products."""

    flops: float
    frames: int
    tokens: int
    pairs: float  # of tokens that attend to each other, over all layers
    dense_pairs: float  # as if each token saw all those up to the end of the call
    chunks: int = 0
