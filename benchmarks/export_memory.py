"""How much more peak memory `fvtrain export` takes for a model ten times as large.

The models are random, with Wan-1.3B's blocks: two of them, and then twenty.
"""

import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from eval_memory import peak_of

WIDTH, INNER = 1536, 8960
LARGEST_MIB = 6 * WIDTH * WIDTH * 4 / 2**20  # the time projection, a little above the FFN's
LORA = [
    "--set=plugins.lora.rank=32",
    "--set=plugins.stored_weights.roles.student=HERE/lora.safetensors",
]
TUNED = "--set=plugins.wan.roles.student.weights=HERE/tuned.pt"
FORMS = {
    "pipeline and model.pt": [],
    "pipeline, LoRA merged, bf16": [*LORA, "--dtype=bf16", "--no-model-pt"],
    "comfy, from a .pt": [TUNED, "--format=comfy"],
    "comfy adapter": [*LORA, "--format=comfy", "--adapter"],
    "extracted at rank 32": [TUNED, "--extract-lora=32"],
}


def make_model(folder: Path, depth: int) -> None:
    import torch

    from fvtrain import Location, write_tensors
    from fvtrain_plugins.wan.files import save_self_forcing, save_transformer
    from fvtrain_plugins.wan.transformer import Wan

    nano = json.loads(
        Location("fvtrain_plugins:nano/weights/transformer/config.json").path.read_text()
    )
    sizes = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": INNER}
    config = nano | sizes | {"num_layers": depth}
    weights = Wan(config).state_dict()
    save_transformer(folder / "transformer", config, weights)
    save_self_forcing(folder / "tuned.pt", {"generator": {n: x * 1.01 for n, x in weights.items()}})
    factors = {
        f"blocks.{block}.attn1.to_q.lora_{side}.weight": torch.randn(shape)
        for block in range(depth)
        for side, shape in (("A", (32, WIDTH)), ("B", (WIDTH, 32)))
    }
    write_tensors(folder / "lora.safetensors", factors, {})


def peaks_in_mib(depth: int) -> dict[str, float]:
    peaks = {}
    with TemporaryDirectory() as scratch:
        # In another process, as a child's peak starts at the size of the process that forked it.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(make_model, Path(scratch), depth).result()
        for name, flags in FORMS.items():
            arguments = [flag.replace("HERE", scratch) for flag in flags]
            model, output = f"--set=plugins.wan.model={scratch}", Path(scratch, "export")
            peak = peak_of(["export", "causal_init", model, *arguments, f"--output={output}"])
            peaks[name] = peak / (2**20 if sys.platform == "darwin" else 2**10)
            shutil.rmtree(output)
    return peaks


def main() -> None:
    small, large = peaks_in_mib(2), peaks_in_mib(20)
    for name in FORMS:
        rise = large[name] - small[name]
        print(
            f"{name}: {small[name]:.0f} and {large[name]:.0f} MiB, a rise of "
            f"{rise / LARGEST_MIB:.2f} times the largest tensor"
        )


if __name__ == "__main__":
    main()
