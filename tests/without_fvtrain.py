"""Runs exports' pipelines where fvtrain and its other dependencies cannot be imported.

It reads the jobs from `jobs.pt`, and writes what each has made to `results.pt`.
"""

import sys

for name in ("fvtrain", "fvtrain_plugins", "fvtrain_example", "einops", "pluggy", "av"):
    sys.modules[name] = None

import torch  # noqa: E402
from diffusers import DiffusionPipeline  # noqa: E402

jobs = torch.load("jobs.pt", weights_only=False)
# All at once, as diffusers gives their code one module's name.
pipes = {
    folder: DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)
    for folder, _ in jobs.values()
}
results = {name: pipes[folder](**arguments).frames for name, (folder, arguments) in jobs.items()}
torch.save(results, "results.pt")
