"""A diffusers scheduler that always visits the sigmas in its config.

`fvtrain export` copies this file into a pipeline whose timesteps no stock scheduler can visit.
"""

from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.configuration_utils import register_to_config


class ListedScheduler(FlowMatchEulerDiscreteScheduler):  # type: ignore[misc]
    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(self, listed_sigmas: list[float], stochastic_sampling: bool = False) -> None:
        super().__init__(stochastic_sampling=stochastic_sampling)

    def set_timesteps(
        self, num_inference_steps: Any = None, device: Any = None, sigmas: Any = None, **_: Any
    ) -> None:
        super().set_timesteps(device=device, sigmas=self.config["listed_sigmas"])
