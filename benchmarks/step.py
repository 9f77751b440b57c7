"""One Self-Forcing cycle (5 critic updates, 1 student update): fvtrain against `baseline.py`.

Both start from the same weights, take the same data, noise and exits, checkpoint every block, and
cache the text's keys and values. They take turns, and their losses are compared before any time is
reported. The spread is that of the cycles' own ratios. Memory is the most that one more cycle adds
to weights and optimizer state.

small: nano, batch 16.
wide:  width 512, 4 blocks, 21 frames of 7×7 tokens in 7 chunks, 32 text tokens, batch 1.
wan:   Wan2.1 1.3B at 21×30×52 tokens, with a 1.3B teacher. It needs a GPU.
"""

import json
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from baseline import Baseline, Draws, stock_model
from fvtrain import Random, Run, hookimpl, load_recipe, local, train_step
from fvtrain.threads import threads_for, using_threads
from fvtrain_plugins.api import ROLLOUT, family_of, sampler_of
from fvtrain_plugins.performance.devices import peak_tflops
from fvtrain_plugins.wan.files import save_transformer
from fvtrain_plugins.wan.published import DEFAULTS, PUBLISHED
from fvtrain_plugins.wan.transformer import Wan
from measuring import default_device, hardware, peak_bytes, seconds

WAN = DEFAULTS | PUBLISHED["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"]["transformer/config.json"]
WIDE = WAN | {"num_attention_heads": 4, "num_layers": 4, "ffn_dim": 2048, "text_dim": 512}
# The model's config, the latent's height and width, and the text's length.
SIZES = {"wide": (WIDE, 14, 14, 32), "wan": (WAN, 60, 104, 512)}
SIDES = ("baseline", "fvtrain")
RATE, BETAS = 2e-6, (0.0, 0.999)


class RandomText:
    """A codec for random weights, whose pixels are its latents."""

    provides = ("codec",)
    channels, stride, negative_prompt = 16, (1, 1, 1), ""
    text_shape: tuple[int, int]

    @hookimpl
    def configure(self, run: Run) -> None:
        self.device = run.device

    def encode_text(self, prompts: list[str]) -> Tensor:
        return torch.stack([Random(p).normal(self.text_shape, self.device) for p in prompts])


def fvtrain_run(size: str, device: torch.device, folder: Path) -> Run:
    learner = f"{{lr = {RATE}, betas = {list(BETAS)}, recompute_every = 1}}"
    settings = [f"run.device={device.type}", "run.critic_updates=5", "plugins.ema.start=0"]
    settings += [f"roles.student={learner}", f"roles.critic={learner}"]
    recipe = load_recipe("self_forcing_dmd", settings)
    if size in SIZES:
        config, height, width, length = SIZES[size]
        with Random(size).seeded():
            save_transformer(folder / "transformer", config, Wan.build(config).state_dict())
        shape = {"frames": 21, "height": height, "width": width}
        plugins = {
            "nano": {"enabled": False},
            "random_text": {},
            "wan": {"model": str(folder), "roles": {"student": {"weights": False}}, **shape},
            "sampler": {"chunk_frames": 3},
        }
        recipe.merge({"run": {"global_batch": 1}, "plugins": plugins}, size, folder)
        text_shape = {"text_shape": (length, config["text_dim"])}
        recipe.classes["random_text"] = type("RandomText", (RandomText,), text_shape)
    run = Run(recipe)
    run.call("setup")
    return run


def baseline_like(run: Run) -> Baseline:
    shape, sampler = family_of(run).latent_shape, sampler_of(run)
    models = []
    for name in ("student", "critic", "teacher"):
        module: Any = run.roles[name].module
        weights = {key: local(tensor) for key, tensor in module.state_dict().items()}
        models.append(stock_model(module.config, weights, shape).to(run.device))
    student, critic, teacher = models
    return Baseline(
        student,
        critic,
        teacher,
        lambda model: torch.optim.AdamW(model.parameters(), RATE, BETAS, weight_decay=0.01),
        sampler.timesteps,
        sampler.causal.chunk_frames if sampler.causal else 0,
        sampler.negative,
        run.plugins["dmd"].instance.options.guidance,
        mixed=run.device.type == "cuda",
    )


def draws_of_next_step(run: Run) -> list[Draws]:
    shape, dmd, draws = family_of(run).latent_shape, run.plugins["dmd"].instance, []
    for (batch,) in run.batches(run.step + 1):
        steps = range(run.get(ROLLOUT).exit_step(batch) + 1)
        timesteps = dmd.critic.draw_timesteps(batch, "score", dmd.score_timestep)
        draws.append(
            Draws(
                batch.data["text"],
                [batch.normal(f"noise.{step}", shape) for step in steps],
                torch.tensor(timesteps, device=run.device)[:, 0],
                batch.normal("score_noise", shape),
            )
        )
    return draws


def take_turns(run: Run, baseline: Baseline, measure: Callable[..., float]) -> dict[str, float]:
    """One cycle of each, under `measure`. It ends the program if their losses differ."""
    draws, losses = draws_of_next_step(run), {}
    found = {
        "baseline": measure(lambda: losses.update(baseline.cycle(draws)), run.device),
        "fvtrain": measure(partial(train_step, run), run.device),
    }
    gaps = {name: abs(run.metrics[name] / value - 1) for name, value in losses.items()}
    for name, gap in gaps.items():
        if not gap < (5e-2 if baseline.mixed else 1e-4):
            sys.exit(f"{name} is {run.metrics[name]}, and the baseline's is {losses[name]}")
    run.metrics["step_time_s"] = 1
    run.call("after_step")
    return found | {
        "gap": max(gaps.values()),
        "tflop": run.metrics["perf/estimated_tflops_per_gpu"],
    }


def compare(size: str, device: torch.device, cycles: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = fvtrain_run(size, device, Path(folder))
    with using_threads(threads_for(run)):  # for both, as many as training would take
        return _compare(run, baseline_like(run), cycles)


def _compare(run: Run, baseline: Baseline, cycles: int) -> dict[str, Any]:
    warm_up = take_turns(run, baseline, seconds)
    turns = [take_turns(run, baseline, seconds) for _ in range(cycles)]
    peaks = take_turns(run, baseline, peak_bytes)
    means = {side: fmean(turn[side] for turn in turns) for side in SIDES}
    ratios = [turn["baseline"] / turn["fvtrain"] for turn in turns]
    result = {
        "speedup": means["baseline"] / means["fvtrain"],
        "spread": [min(ratios), max(ratios)],
        "cycles": cycles,
        "seconds": means,
        "peak_mib": {side: peaks[side] / 2**20 for side in SIDES},
        "largest_loss_difference": max(turn["gap"] for turn in (warm_up, *turns, peaks)),
        "hardware": hardware(run.device),
    }
    if peak := peak_tflops(hardware(run.device)):
        result["mfu"] = fmean(turn["tflop"] for turn in turns) / means["fvtrain"] / peak
    return result


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default=default_device())
    add("--sizes", nargs="+", choices=["small", *SIZES], default=["small", "wide"])
    add("--cycles", type=int, help="timed cycles (default: 20 for small, else 5)")
    add("--json", action="store_true")
    options = parser.parse_args()
    results = {
        size: compare(size, options.device, options.cycles or (20 if size == "small" else 5))
        for size in options.sizes
    }
    if options.json:
        print(json.dumps(results))
        return
    for size, found in results.items():
        (low, high), hardware_used = found["spread"], found["hardware"]
        print(f"{size}: {found['speedup']:.2f}×, from {low:.2f} to {high:.2f} ({hardware_used})")
        if "mfu" in found:
            print(f"  MFU {found['mfu']:.0%}")
        for side in SIDES:
            print(f"  {side}: {found['seconds'][side]:.2f} s, {found['peak_mib'][side]:.1f} MiB")


if __name__ == "__main__":
    main()
