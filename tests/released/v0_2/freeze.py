"""Writes `stored.tar.xz` with the installed fvtrain. It works in the current folder."""

import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

from safetensors.torch import save_file

from fvtrain.training import loop
from helpers import read_log
from made_data import noise_clip, noise_image, write_clip
from processes import command, on_ranks
from released.commands import sample_of
from released.freeze import fvtrain
from released.v0_2.commands import COMMANDS, EVAL, PREPROCESS, RANKS, STOP, VBENCH
from tiny_pipeline import save_image_pipeline, save_pipeline

SAMPLED = ("main_job", "lora", "long_tuning", "buckets", "export")


def until_a_signal(*arguments):
    train_step = loop.train_step

    def step(run):
        if run.step + 1 == STOP:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(run)

    loop.train_step = step
    command(*arguments)


def write_inputs():
    save_pipeline(Path("pipeline"), transformer={"num_layers": 1})
    save_image_pipeline(Path("unbroken"), "clip").rename("image_pipeline")
    for number, shape in enumerate([(9, 16, 64), (9, 16, 64), (5, 64, 16), (5, 32, 32)]):
        write_clip(f"clips/{number}.mp4", noise_clip(number, *shape))
        Path(f"clips/{number}.txt").write_text(f"clip {'abcd'[number]}")
    noise_image("image.png", height=32, width=32)
    Path("images.csv").write_text("image,prompt\nimage.png,a cat\nimage.png,a dog\n")


def freeze():
    write_inputs()
    fvtrain(*PREPROCESS)
    for name, arguments in COMMANDS.items():
        fvtrain(*arguments, "--output", f"unbroken/{name}")
        on_ranks(RANKS.get(name, 1), until_a_signal, *arguments, "--output", name)
    logs = {name: read_log(f"unbroken/{name}") for name in COMMANDS}
    Path("logs.json").write_text(json.dumps(logs))
    fvtrain("export", "main_job", "--output", "export")
    fvtrain(*EVAL)
    fvtrain(*VBENCH)
    save_file({name: sample_of(name).contiguous() for name in SAMPLED}, "samples.safetensors")

    shutil.rmtree("unbroken")
    kept = [path for path in sorted(Path().iterdir()) if path.suffix != ".err"]
    with tarfile.open(Path(__file__).with_name("stored.tar.xz"), "w:xz") as archive:
        for path in kept:
            archive.add(path)


if __name__ == "__main__":
    freeze()
