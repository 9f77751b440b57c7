"""A LoRA on a 14B model with random weights: streamed under a card's cap, against resident.

It trains one expert of `wan/moe_finetune_lora` for two steps, and reports the second. Each variant
has a process of its own. The resident one has no cap, and so needs about 45 GiB.
"""

import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from diffusers import WanTransformer3DModel

from fvtrain import Recipe, load_recipe, train, write_tensors
from fvtrain.parallel.devices import host_peak_bytes
from fvtrain_plugins.data.columns import pack
from fvtrain_plugins.performance.devices import DEVICES
from fvtrain_plugins.planning.memory import GIB
from fvtrain_plugins.planning.plan import Planner
from measuring import default_device, hardware

CARD = DEVICES["RTX4090"]
CONTEXT_GIB = 0.5  # CUDA's own, which the allocator's cap does not cover
VARIANTS = {
    "streamed": [],
    "resident": ["roles.student={stream=false, offload_activations=false}"],
}


def write_model(folder: Path, heads: int, blocks: int) -> None:
    """All blocks have the same weights, so only one is ever in memory."""
    shape = {"num_attention_heads": heads, "ffn_dim": heads * 13824 // 40, "num_layers": 1}
    model = WanTransformer3DModel(**shape)
    configs = {
        "transformer": dict(model.config) | {"num_layers": blocks},
        "vae": {"z_dim": 16, "latents_mean": [0] * 16, "latents_std": [1] * 16},
        "text_encoder": {"d_model": 4096},
    }
    for part, config in configs.items():
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text(json.dumps(config))
    one = model.bfloat16().state_dict()
    weights = {
        name.replace("blocks.0.", f"blocks.{block}."): tensor
        for block in range(blocks)
        for name, tensor in one.items()
    }
    write_tensors(folder / "transformer/diffusion_pytorch_model.safetensors", weights, {})


def recipe_for(folder: Path, options: Namespace, variant: str) -> Recipe:
    frames, height, width = options.shape
    overrides = [
        f"run={{steps=2, log_every=1, device='{options.device}'}}",
        "checkpoint.enabled=false",
        "plugins.moe_boundary.enabled=false",
        "plugins.sampler.guidance=1.0",
        f"plugins.wan={{model='{folder}/model', frames={frames}, height={height}, width={width}}}",
        f"plugins.parquet.path={folder}/data.parquet",
    ]
    return load_recipe("wan/moe_finetune_lora", overrides + VARIANTS[variant])


def measure(folder: Path, options: Namespace, variant: str) -> dict[str, float]:
    if variant == "streamed" and options.device == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1, (CARD.gib - CONTEXT_GIB) * GIB / total))
    metrics = train(recipe_for(folder, options, variant), folder / variant).metrics
    figures = {name: metrics[name] for name in ("step_time_s", "peak_memory_gib", "flow_loss")}
    return figures | {"host_gib": host_peak_bytes() / GIB}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default=default_device())
    add("--heads", type=int, default=40)
    add("--blocks", type=int, default=40)
    add("--shape", type=int, nargs=3, default=(81, 480, 832), metavar=("F", "H", "W"))
    add("--child", nargs=2, metavar=("DIR", "VARIANT"), help="measure only that, in this process")
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(Path(options.child[0]), options, options.child[1])))
        return
    with TemporaryDirectory() as scratch:
        folder, (frames, height, width) = Path(scratch), options.shape
        write_model(folder / "model", options.heads, options.blocks)
        latents = torch.randn(16, (frames + 3) // 4, height // 8, width // 8)
        row = pack("vae_latent", latents) | pack("text_embedding", torch.randn(64, 4096))
        pq.write_table(pa.Table.from_pylist([row | {"caption": ""}]), folder / "data.parquet")
        plan = Planner(recipe_for(folder, options, "streamed"), 1, CARD).report()
        results = {}
        for variant in VARIANTS:
            command = [sys.executable, *sys.argv, "--child", scratch, variant]
            printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            results[variant] = json.loads(printed.splitlines()[-1])
    planned = {name: plan[name] for name in ("step_peak_gib", "host_peak_gib", "host_gib")}
    cost = results["streamed"]["step_time_s"] / results["resident"]["step_time_s"] - 1
    summary = {"streaming_cost": cost, "hardware": hardware(torch.device(options.device))}
    print(json.dumps(results | {"planned": planned} | summary))


if __name__ == "__main__":
    main()
