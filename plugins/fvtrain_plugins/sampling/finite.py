"""Refuses samples that hold NaN or infinity, which would be written as black videos.

Each check waits for the device, so none belongs inside a training step.
"""

import torch
from torch import Tensor

from fvtrain import Run, RunError, UsageError, local
from fvtrain.errors import Diverged
from fvtrain_plugins.api import Condition


class NotFinite(UsageError):
    """A stored model's samples hold NaN or infinity."""


def finite_latents(run: Run, latents: Tensor, condition: Condition) -> Tensor:
    """Return `latents`, or raise an error that names why they are not finite."""
    if _is_finite(latents):
        return latents
    error = Diverged if run.training else NotFinite
    raise error(f"the sampled latents are not finite: {_cause(run, condition)}")


def finite_pixels(video: Tensor) -> Tensor:
    if not _is_finite(video):
        raise RunError("the decoded video is not finite: the VAE is damaged, or has overflowed")
    return video


def _cause(run: Run, condition: Condition) -> str:
    if not _is_finite(condition.text):
        return "the text encoder gives NaN or infinity"
    if condition.given is not None and not _is_finite(condition.given):
        return "the VAE encodes the image to NaN or infinity"
    for role in (role for role in run.roles.values() if role.is_loaded):
        for name, parameter in role.module.named_parameters():
            if not _is_finite(local(parameter)):
                return f"the weight {name} of '{role.name}' holds NaN or infinity"
    advice = "" if run.compute_dtype == torch.float32 else ", or precision.compute=float32"
    return f"the model has overflowed; try an earlier checkpoint, or less guidance{advice}"


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())
