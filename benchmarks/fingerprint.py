"""The time to fingerprint 28 GB of bf16 weights on one thread, as one rank of 1 and of 8.

Wan 14B's tensors all map the same file, so this is the arithmetic. The reading is the loader's own.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
from safetensors.torch import load_file

from fvtrain import fingerprint, write_tensors
from fvtrain.config.settings import RunOptions, Settings
from fvtrain.parallel.ranks import Ranks

WIDTH, FFN, BLOCKS = 5120, 13824, 40

T = TypeVar("T")


class OneOfMany(Ranks):
    def connect(self) -> None:
        pass

    def gather(self, value: T, group: object = None) -> list[T]:
        return [value]


def main() -> None:
    torch.set_num_threads(1)
    shapes = [(WIDTH, WIDTH)] * 8 + [(FFN, WIDTH), (WIDTH, FFN)]
    with TemporaryDirectory() as folder:
        path = Path(folder, "block.safetensors")
        write_tensors(path, {str(n): torch.randn(s).bfloat16() for n, s in enumerate(shapes)}, {})
        block = load_file(path)
        model = {f"{index}.{name}": block[name] for index in range(BLOCKS) for name in block}
        print(f"{sum(tensor.nbytes for tensor in model.values()) / 1e9:.1f} GB")
        for world in (1, 8):
            started = time.perf_counter()
            fingerprint(model, OneOfMany(Settings(run=RunOptions(device="cpu")), world, 0))
            print(f"one rank of {world}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
