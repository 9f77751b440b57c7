"""Chooses the kernel of dense attention, which PyTorch would choose anew for each call."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fvtrain import UsageError

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # all are [B, heads, tokens, head size]
Backend = Literal["flash4", "flash3", "cudnn", "flash2", "efficient"]
KERNELS: dict[Backend, SDPBackend] = {
    "flash4": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# These take the place of PyTorch's own FlashAttention-2: its name for each, and their module.
PACKAGES = {"flash3": ("FA3", "flash_attn_interface"), "flash4": ("FA4", "flash_attn.cute")}
OLDEST_CUDNN = 91500  # 9.15, from which PyTorch trusts its attention
# The fastest first, by the GPU's generation. FlashAttention-2 uses none of Hopper's new units.
PREFERRED: dict[int, tuple[Backend, ...]] = {
    9: ("flash3", "cudnn", "flash4", "flash2", "efficient"),
    10: ("flash4", "cudnn", "flash2", "efficient"),
}
OTHERWISE: tuple[Backend, ...] = ("flash2", "cudnn", "efficient")


@dataclass(frozen=True)
class Gpu:
    generation: int  # the major part of its compute capability
    cudnn: int
    packages: frozenset[str]  # those of `PACKAGES` that are installed
    deterministic: bool = False

    @classmethod
    def at(cls, device: torch.device) -> "Gpu":
        installed = (name for name, (_, module) in PACKAGES.items() if _is_installed(module))
        generation = torch.cuda.get_device_capability(device)[0]
        cudnn = torch.backends.cudnn.version() or 0
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return cls(generation, cudnn, frozenset(installed), is_deterministic)

    def obstacle(self, backend: Backend, dtype: torch.dtype, head_size: int) -> str | None:
        """Say why `backend` cannot be used, or return None."""
        if backend == "efficient":
            return None
        if dtype not in (torch.bfloat16, torch.float16):
            return f"it does not compute in {dtype}"
        if backend not in PREFERRED.get(self.generation, OTHERWISE) or self.generation < 8:
            return f"it does not run on compute capability {self.generation}"
        if backend in PACKAGES and backend not in self.packages:
            return f"{PACKAGES[backend][1]} is not installed"
        if backend == "cudnn" and self.cudnn < OLDEST_CUDNN:
            return f"cuDNN is at {self.cudnn}, and {OLDEST_CUDNN} is needed"
        if backend == "cudnn" and self.deterministic:
            return "its results do not repeat, and run.deterministic is set"
        if backend != "flash2" and head_size not in (64, 128):
            return f"it is used only for heads of 64 or 128, not {head_size}"
        return None

    def usable(self, dtype: torch.dtype, head_size: int) -> list[Backend]:
        """List the back ends that can be used, the fastest first."""
        backends = PREFERRED.get(self.generation, OTHERWISE)
        return [name for name in backends if self.obstacle(name, dtype, head_size) is None]


@dataclass(frozen=True)
class GpuAttention:
    backend: Backend
    generation: int

    def backend_for(self, keys: int, with_gradient: bool) -> Backend:
        # cuDNN's backward on Hopper can give NaN at these lengths (NVIDIA/cudnn-frontend 628).
        is_unsafe = self.generation == 9 and with_gradient and keys % 128 == 64
        return "flash2" if self.backend == "cudnn" and is_unsafe else self.backend

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(KERNELS[self.backend_for(key.shape[2], torch.is_grad_enabled())]):
            return scaled_dot_product_attention(query, key, value)


def activated(backend: Backend, gpu: Gpu) -> GpuAttention:
    """Select `backend` for the whole process, so call it after trying any others."""
    from torch.nn import attention

    if backend in PACKAGES:
        name, module = PACKAGES[backend]
        try:
            attention.activate_flash_attention_impl(name)
        except (ImportError, RuntimeError) as error:
            raise UsageError(f"{module} is installed, but cannot be used: {error}") from None
    elif attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()
    return GpuAttention(backend, gpu.generation)


def first_that_loads(
    backends: list[Backend], gpu: Gpu, note: Callable[[str], None]
) -> GpuAttention:
    """Skip broken packages: FlashAttention-2 ships `flash_attn.cute` without its imports."""
    for backend in backends[:-1]:
        try:
            return activated(backend, gpu)
        except UsageError as error:
            note(f"passing over {backend} attention: {error}")
    return activated(backends[-1], gpu)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent is absent or broken
        return False
