"""The CPU time of each command and Python call, on a small and a large input.

Each is a new process on one thread, and is given as a multiple of `python -c "import torch"`.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from pathlib import Path
from shutil import copytree
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import av
import numpy as np

from scale_report import make_run

INPUTS = Path("../inputs")  # from each trial's own folder
PROMPT = "a red disc moving left"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PATH": str(Path(sys.executable).parent),  # so that `submit` finds no Slurm to ask
    "PYTHONDONTWRITEBYTECODE": "",
}


def cpu_seconds(command: str) -> float:
    """Run `fvtrain WORDS` or Python code. The processes that it waits for count too."""
    words = ["-m", *command.split()] if command.startswith("fvtrain ") else ["-c", command]
    with TemporaryFile("w+") as log:
        job = subprocess.Popen([sys.executable, *words], stdout=log, stderr=log, env=ENVIRONMENT)
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{log.read()}\nthis has failed: {command}")
    return usage.ru_utime + usage.ru_stime


@cache
def prompts(count: int) -> Path:
    path = INPUTS / f"prompts_{count}.txt"
    path.write_text("".join(f"{PROMPT}, take {number}\n" for number in range(count)))
    return path


@cache
def model(blocks: int) -> str:
    """The flag for a random model like nano, with that many blocks."""
    from fvtrain_plugins.nano.untrained import CONFIG
    from fvtrain_plugins.wan.files import save_transformer
    from fvtrain_plugins.wan.transformer import Wan

    folder, config = INPUTS / f"model_{blocks}", CONFIG | {"num_layers": blocks}
    save_transformer(folder / "transformer", config, Wan(config).state_dict())
    return f"--set=plugins.wan.model={folder}"


@cache
def stopped_run(blocks: int) -> Path:
    """A run of three steps that has made two. Its first checkpoint is in shards."""
    folder = INPUTS / f"run_{blocks}"
    keys = "--set=run.steps=3 --set=run.global_batch=1 --set=checkpoint.every=1"
    cpu_seconds(f"fvtrain finetune {model(blocks)} {keys} --stop-after=2 --output={folder}")
    return folder


def own_copy(run: Path) -> str:
    return copytree(run, "run", symlinks=True)


@cache
def clips(count: int, height: int, seconds: int) -> Path:
    """H.264 clips of a pan over coloured tiles, at 16:9 and 30 frames a second."""
    folder, width = INPUTS / f"clips_{count}_{height}_{seconds}", height * 16 // 9
    folder.mkdir()
    tiles = np.random.default_rng(0).integers(256, size=(height // 8, width // 8, 3), dtype="u1")
    picture = tiles.repeat(8, 0).repeat(8, 1)
    with av.open(folder / "0.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = height, width
        for frame in range(30 * seconds):
            pixels = av.VideoFrame.from_ndarray(np.roll(picture, 2 * frame, 1), format="rgb24")
            container.mux(stream.encode(pixels))
        container.mux(stream.encode())
    for number in range(count):
        (folder / f"{number}.txt").write_text(f"{PROMPT}, take {number}")
        if number:
            (folder / f"{number}.mp4").hardlink_to(folder / "0.mp4")
    return folder


@cache
def logged_runs(count: int) -> str:
    video, folders = INPUTS / f"{count}.mp4", [INPUTS / f"log_{count}_{n}" for n in range(count)]
    video.write_bytes(os.urandom(30_000))
    for number, folder in enumerate(folders):
        make_run(folder, number, video, Namespace(steps=2000, metrics=20))
    return " ".join(map(str, folders))


def launch_script(lines: int) -> str:
    variables = "".join(f"RATE_{number}=1e-5\n" for number in range(lines))
    Path("run.sh").write_text(
        f"{variables}torchrun fastvideo/training/wan_training_pipeline.py --data_path data "
        "--model_path Wan-AI/Wan2.1-T2V-1.3B-Diffusers --max_train_steps 9 --learning_rate $RATE_0"
    )
    return "run.sh"


def train(recipe: str, *keys: str) -> Callable[[int], str]:
    flags = "".join(f" --set={key}" for key in keys)
    return lambda steps: f"fvtrain {recipe} --set=run.steps={steps}{flags}"


def in_python(source: object, calls: str = "") -> str:
    return f"import fvtrain, itertools; model = fvtrain.load('{source}'); {calls}"


class Case(NamedTuple):
    unit: str
    sizes: tuple[int, ...]
    command: Callable[[int], str]  # it also makes the input, which is not timed


CAUSAL, MAIN = "self_forcing_dmd", "predictor_v4_joint"
PROMPTS, ENDING = "--set=plugins.prompts.path=", "plugins.before_after"
PREPROCESS = "fvtrain preprocess --recipe=dmd --output=out"
CASES = {
    "check": Case("prompts", (20, 200_000), lambda n: f"fvtrain check dmd {PROMPTS}{prompts(n)}"),
    "train": Case("steps", (1, 40), train("dmd")),
    "train-causal": Case("steps", (1, 40), train(CAUSAL)),
    "train-predictor": Case("steps", (1, 40), train(MAIN, f"{ENDING}.enabled=false")),
    "train-ending": Case("samples", (48, 480), lambda n: train(MAIN, f"{ENDING}.samples={n}")(1)),
    "resume": Case("blocks", (8, 128), lambda n: f"fvtrain resume {own_copy(stopped_run(n))}"),
    "sample": Case(
        "videos", (1, 100), lambda n: f"fvtrain sample {CAUSAL} --prompts={prompts(n)} --output=out"
    ),
    "eval": Case("samples", (96, 1920), lambda n: f"fvtrain eval {CAUSAL} --samples={n}"),
    "export": Case("blocks", (8, 128), lambda n: f"fvtrain export {stopped_run(n)} --output=out"),
    "consolidate": Case(
        "blocks",
        (8, 128),
        lambda n: f"fvtrain consolidate {own_copy(stopped_run(n) / 'checkpoint_step_00001')}",
    ),
    "plan": Case(
        "frames",
        (81, 333),
        lambda n: f"fvtrain plan wan/{CAUSAL} --gpus=8 --memory=999 --set=plugins.wan.frames={n}",
    ),
    "preprocess": Case("clips of 360p", (10, 300), lambda n: f"{PREPROCESS} {clips(n, 360, 2)}"),
    "preprocess-long": Case(
        "seconds of 1080p",
        (2, 30),
        lambda n: f"{PREPROCESS} {clips(1, 1080, n)} --fps=30 --samples-per-clip=999",
    ),
    "teacher-videos": Case(
        "prompts",
        (2, 100),
        lambda n: f"fvtrain teacher-videos dmd --prompts={prompts(n)} --output=out",
    ),
    "report": Case("runs", (2, 40), lambda n: f"fvtrain report {logged_runs(n)} --output=out.html"),
    "import": Case("lines", (20, 5000), lambda n: f"fvtrain import {launch_script(n)}"),
    "doctor": Case("blocks", (8, 32), lambda n: f"fvtrain doctor dmd {model(n)}"),
    "recipes": Case("", (1,), lambda n: "fvtrain recipes"),
    "plugins": Case("", (1,), lambda n: "fvtrain plugins"),
    "fetch": Case("prompts", (20, 200_000), lambda n: f"fvtrain fetch dmd {PROMPTS}{prompts(n)}"),
    "submit": Case(
        "blocks",
        (8, 32),
        lambda n: f"fvtrain submit dmd {model(n)} --nodes=1 --gpus-per-node=8 --dry-run",
    ),
    "sweep": Case(
        "runs",
        (2, 16),
        lambda n: f"fvtrain sweep dmd --set=run.steps=1 --seeds={n} --samples=96 --jobs=1",
    ),
    "load": Case("blocks", (8, 128), lambda n: in_python(stopped_run(n))),
    "generate": Case(
        "frames", (6, 600), lambda n: in_python(CAUSAL, f"model.generate('{PROMPT}', frames={n})")
    ),
    "stream": Case(
        "chunks",
        (3, 300),
        lambda n: in_python(CAUSAL, f"list(itertools.islice(model.stream('{PROMPT}'), {n}))"),
    ),
}


def multiple_of_torch(case: Case, size: int, scratch: Path, repeats: int) -> float:
    """Each trial has a new folder, and is divided by an import that is timed just before it."""
    ratios = []
    for _ in range(repeats):
        with TemporaryDirectory(dir=scratch) as folder, chdir(folder):
            command, unit = case.command(size), cpu_seconds("import torch")
            ratios.append(cpu_seconds(command) / unit)
    return median(ratios)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="of a small input (default: 3)")
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case '{unknown[0]}'; choose from {', '.join(CASES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    cpu_seconds("fvtrain check dmd")  # fills the page cache, and writes bytecode
    print(f"import torch: {median(cpu_seconds('import torch') for _ in range(3)):.2f} s\n")
    print(f"| Case | Input | Small | Large | Time grows | Input grows |\n{'|---' * 6}|")
    with TemporaryDirectory() as scratch:
        Path(scratch, INPUTS.name).mkdir()
        for name in options.names or CASES:
            case = CASES[name]
            small, *larger = case.sizes[:1] if options.small else case.sizes
            first = multiple_of_torch(case, small, Path(scratch), options.repeats)
            cells = [f"{small:,} {case.unit}" if case.unit else "", f"{first:.1f}", "", "", ""]
            for large in larger:
                last = multiple_of_torch(case, large, Path(scratch), 1)
                cells[0] = f"{small:,} and {large:,} {case.unit}"
                cells[2:] = f"{last:.1f}", f"{last / first:.1f}×", f"{large / small:,.0f}×"
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
