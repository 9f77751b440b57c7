"""The command lines behind the stored runs."""

from pathlib import Path

import torch

from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.sampling.request import Request
from fvtrain_plugins.sampling.source import open_source
from helpers import MAIN, flags, quick

HERE = Path(__file__).parent
STOP = 2
TINY = ["plugins.wan.model=released:model", "run.steps=4", "run.global_batch=2"]
EMA = "plugins.ema.start=1"
UNTRAINED = [
    "plugins.wan.roles={student.weights=false, critic.weights=false}",
    "plugins.predictor_v4={init=false, source_blocks=[1]}",
]
PARQUET = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=parquet"]
COMMANDS = {
    "main_job": [MAIN, *flags(quick(*TINY, EMA, *UNTRAINED))],
    "lora": ["dmd_lora", *flags(quick(*TINY, EMA, "plugins.lora={rank=2, alpha=6}"))],
    "from_parquet": ["finetune", *flags(quick(*TINY, *PARQUET))],
}


def sample_of(source) -> torch.Tensor:
    run = open_source(str(source))
    run.call("setup")
    sampler = sampler_of(run).sampler
    request = Request.of(run, ["a red ring moving up"], seed=3)
    return request.latents(sampler, sampler.default_schedule)
