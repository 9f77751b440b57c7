"""Trains `moe_finetune`, and prints each expert's held-out loss in its own range of timesteps."""

import tempfile
from argparse import ArgumentParser

import torch

from fvtrain import Run, load_recipe, train
from fvtrain.cli.arguments import add_overrides
from fvtrain_plugins.api import sampler_of
from fvtrain_plugins.model import flow

UNSEEN_STEPS = range(10**6, 10**6 + 120)  # nano's videos never repeat


@torch.no_grad()
def held_out_losses(run: Run) -> dict[str, float]:
    method, student = run.plugins["flow_matching"].instance, sampler_of(run).student
    losses: dict[str, list[float]] = {expert.role.name: [] for expert in student.experts}
    for step in UNSEEN_STEPS:
        (batch,) = run.batches(step)[-1]
        drawn = [row[0] for row in student.draw_timesteps(batch, "held_out", method.timestep)]
        clean, expert = batch.data["latents"], student.at(drawn[0])
        noise, timesteps = batch.normal("noise", clean.shape[1:]), flow.as_timesteps(drawn, clean)
        velocity = expert(flow.add_noise(clean, noise, timesteps), timesteps, batch.data["text"])
        losses[expert.role.name].append((velocity - (noise - clean)).square().mean().item())
    return {name: sum(values) / len(values) for name, values in losses.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_overrides(parser)
    recipe = load_recipe("moe_finetune", ["checkpoint.enabled=false", *parser.parse_args().set])
    start = Run(recipe)
    start.call("setup")
    with tempfile.TemporaryDirectory() as folder:
        before, after = held_out_losses(start), held_out_losses(train(recipe, folder))
    for name in before:
        print(f"{name}: {before[name]:.5f} before, {after[name]:.5f} after")


if __name__ == "__main__":
    main()
