"""The cosine between DMD's gradient with frozen weights in fp8 and in bf16, on nano.

Each recipe trains in float32. At some steps its weights are copied into runs that compute in bf16,
and each of those takes the student's gradient on the same prompts, noise and timesteps.
"""

import json
from argparse import ArgumentParser
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fvtrain import Run, load_recipe, local, train_step

SETTINGS = {
    "one fp8 base for all roles": "dmd_lora",
    "only the teacher in fp8": "dmd",
}
PRECISIONS = {
    "bf16": ["precision.compute=bfloat16"],
    "fp8": ["precision.compute=bfloat16", "precision.frozen=float8"],
    "fp32": ["precision.compute=float32"],
}


def loaded(recipe: str, overrides: list[str]) -> Run:
    run = Run(load_recipe(recipe, overrides))
    run.call("setup")
    return run


def student_gradient(run: Run, trained: Run, step: int) -> Tensor:
    """Return the gradient on the batch of `step`, at the weights of `trained`."""
    for name, role in run.roles.items():
        for key, parameter in role.parameters.items():
            local(parameter).copy_(trained.roles[name].parameters[key].detach())
            parameter.grad = None
    run.step, run.phase = step, "student"
    (batch,) = run.batches(step)[-1]
    terms = [term for result in run.call("student_loss", batch=batch) for term in result.values()]
    torch.autograd.backward(torch.stack(terms).sum())
    gradients = run.roles["student"].local_gradients()
    return torch.cat([gradient.flatten() for gradient in gradients]).double()


def cosines(recipe: str, overrides: list[str], steps: list[int], batches: int) -> dict[str, object]:
    """By step: the mean and the least cosine with bf16's gradient, for fp8 and for fp32."""
    trained = loaded(recipe, overrides)
    runs = {name: loaded(recipe, overrides + more) for name, more in PRECISIONS.items()}
    figures: dict[str, object] = {}
    for step in steps:
        while trained.step < step:
            train_step(trained)
        found: dict[str, list[float]] = {"fp8": [], "fp32": []}
        for later in range(step + 1, step + 1 + batches):
            gradients = {name: student_gradient(run, trained, later) for name, run in runs.items()}
            for name, values in found.items():
                values.append(cosine_similarity(gradients[name], gradients["bf16"], dim=0).item())
        for name, values in found.items():
            figures[f"step {step}, {name}"] = [round(fmean(values), 3), round(min(values), 3)]
    return figures


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[0, 10, 100, 240])
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--guidance", type=float, nargs="+", default=[1.2, 4.5])
    options = parser.parse_args()
    for guidance in options.guidance:
        for label, recipe in SETTINGS.items():
            overrides = [f"plugins.dmd.guidance={guidance}"]
            figures = cosines(recipe, overrides, options.steps, options.batches)
            print(json.dumps({"setting": label, "guidance": guidance} | figures), flush=True)


if __name__ == "__main__":
    main()
