"""cuBLAS's product with a GELU, which takes the tanh form where the CPU's takes the exact one."""

import torch
from torch import Tensor
from torch.nn import functional

from simulated_gpu.runtime import as_one_kernel
from simulated_gpu.triton_kernels import launches

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    _library.impl("_addmm_activation", _activated_product, "CUDA")


@as_one_kernel()
def _activated_product(bias: Tensor, left: Tensor, right: Tensor, *, use_gelu: bool) -> Tensor:
    assert use_gelu
    launches["product_with_gelu"] += 1
    product = torch.addmm(bias.float(), left.float(), right.float())
    return functional.gelu(product, approximate="tanh").type_as(left)
