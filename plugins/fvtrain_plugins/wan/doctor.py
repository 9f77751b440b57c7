"""For `fvtrain doctor` and the benchmarks: one block of Wan 1.3B, in the middle of a rollout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fvtrain import Random
from fvtrain_plugins.doctor.machine import Finding, Machine, compared
from fvtrain_plugins.model.causal import Causal
from fvtrain_plugins.model.rolling_cache import RollingCache
from fvtrain_plugins.operators.attention import Gpu, first_that_loads
from fvtrain_plugins.operators.checking import TOLERANCE, largest_error
from fvtrain_plugins.operators.fused import Fused
from fvtrain_plugins.operators.on_cpu import OnCpu
from fvtrain_plugins.operators.plain import Operators
from fvtrain_plugins.wan.attention import rotations
from fvtrain_plugins.wan.block import Block, Call
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.wan.sequence import TokenSplit
from fvtrain_plugins.wan.transformer import Grid

CONFIG = DEFAULTS | PUBLISHED["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["transformer/config.json"]
HEAD_SIZE, FFN = CONFIG["attention_head_dim"], CONFIG["ffn_dim"]
WIDTH = CONFIG["num_attention_heads"] * HEAD_SIZE
CHUNK, TEXT_TOKENS = 3, 512
GRID_480P, SMALL_GRID = (3, 30, 52), (3, 6, 8)  # a chunk's frames, rows and columns of tokens


class BlockTrial:
    """Calling it runs the block on chunk `CHUNK`, with the text and the earlier chunks cached."""

    @torch.no_grad()
    def __init__(self, grid: Grid, device: torch.device, dtype: torch.dtype) -> None:
        with Random("block").seeded():
            self.block = Block(CONFIG).to(device, dtype)
        frames, tokens = grid[0], grid[0] * grid[1] * grid[2]
        self.rotation = rotations(CHUNK * frames, grid, HEAD_SIZE, device)
        self.x = Random("x").normal((1, tokens, WIDTH)).to(device, dtype)
        self.modulation = Random("time").normal((1, 1, 6, WIDTH)).to(device)
        text = Random("text").normal((1, TEXT_TOKENS, WIDTH)).to(device, dtype)
        call = Call(self.rotation, TokenSplit(tokens, None))
        _, key_value, self.text = self.block(self.x, self.modulation, text, call, (), True)
        self.cache = RollingCache(Causal(frames), (CHUNK + 1) * frames)
        for _ in range(CHUNK):
            self.cache.append([key_value])
        keys = (CHUNK + 1) * tokens
        self.flops = 4 * tokens * WIDTH * (3 * WIDTH + FFN + TEXT_TOKENS + keys)

    @torch.no_grad()
    def __call__(self, operators: Operators) -> Tensor:
        split, heads = TokenSplit(self.x.shape[1], None), WIDTH // HEAD_SIZE
        call = Call(self.rotation, split, operators=operators, heads=heads)
        output: Tensor = self.block(
            self.x, self.modulation, self.text, call, self.cache.room(0, 1)
        )[0]
        return output


def block(machine: Machine) -> Iterator[Finding]:
    plain = Operators()
    fast: Operators = OnCpu()
    if machine.has_gpu:
        gpu = Gpu.at(machine.device)
        # The check of attention reports a package that does not load.
        attend = first_that_loads(gpu.usable(machine.dtype, HEAD_SIZE), gpu, note=lambda _: None)
        plain, fast = Operators(attend), Fused(attend)
    trial = BlockTrial(GRID_480P if machine.has_gpu else SMALL_GRID, machine.device, machine.dtype)
    remedy = "--set plugins.wan.operators=plain"
    error = largest_error([trial(fast)], [trial(plain).float()])
    finding = compared("a Wan 1.3B block", error, TOLERANCE[machine.dtype], remedy)
    seconds = machine.seconds(lambda: trial(fast))
    finding.figures |= machine.rate(trial.flops, seconds)
    finding.figures["speedup"] = machine.seconds(lambda: trial(plain)) / seconds
    if machine.has_gpu and finding.figures["speedup"] < 1:
        finding.advice = f"the plain operators are faster here: {remedy}"
    yield finding
