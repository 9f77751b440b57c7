"""Writes this folder's stored files with the installed fvtrain. It works in the current folder."""

import json
import shutil
import tarfile
from pathlib import Path

from safetensors.torch import save_file

from fvtrain.cli import main
from helpers import read_log
from made_data import noise_clip, write_clip
from released.commands import COMMANDS, HERE, STOP, sample_of
from tiny_pipeline import stock_transformer

SHAPE = {"attention_head_dim": 6, "ffn_dim": 8, "freq_dim": 8, "num_layers": 2}
KEPT = ("main_job", "lora", "export", "parquet", "logs.json", "samples.safetensors")


def fvtrain(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def freeze():
    model = stock_transformer(in_channels=12, out_channels=12, **SHAPE)
    model.save_pretrained(HERE / "model" / "transformer")
    for number in range(4):
        write_clip(f"clips/{number}.mp4", noise_clip(number, frames=6), fps=6)
        Path(f"clips/{number}.txt").write_text("a green disc moving down")
    fvtrain("preprocess", "clips", "--recipe", "finetune", "--output", "parquet")

    for name, command in COMMANDS.items():
        fvtrain(*command, "--output", f"unbroken/{name}")
    logs = {name: read_log(f"unbroken/{name}") for name in COMMANDS}
    Path("logs.json").write_text(json.dumps(logs))
    for name in ("main_job", "lora"):
        fvtrain(*COMMANDS[name], "--output", name, "--stop-after", STOP)
    fvtrain("export", "main_job", "--output", "export")
    samples = {name: sample_of(name).contiguous() for name in ("main_job", "lora", "export")}
    save_file(samples, "samples.safetensors")
    with tarfile.open("stored.tar.xz", "w:xz") as archive:
        for name in KEPT:
            archive.add(name)
    shutil.move("stored.tar.xz", HERE / "stored.tar.xz")


if __name__ == "__main__":
    freeze()
