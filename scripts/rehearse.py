"""Runs the manual's commands for the real main job, on stand-ins for the released weights.

    make rehearse [PROMPTS=my_prompts.txt]

It installs a wheel outside the checkout, fetches from a Hub on loopback, and stops that. The Slurm
of `local_slurm.sh`, which has no network, then runs stage 1, `doctor`, and the main job with a stop
and a resume. `sample` and `export` follow. All of it runs on this machine's GPU, or else on the
simulated one. The models have Wan2.1-1.3B's width, text size and VAE, with random weights and two
blocks.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
import venv
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from diffusers import WanPipeline

import simulated_gpu
from fvtrain import Location
from fvtrain_plugins.wan.files import save_self_forcing
from local_hub import serving
from random_pipeline import transformer, write_pipeline

CHECKOUT = Path(__file__).resolve().parents[1]
# What a job says as it starts on the GPU's path. These attention kernels do not take fp32.
ON_THE_GPU_PATH = re.compile(r"steps on cuda.*triton operators, (cudnn|flash)", re.DOTALL)
# All that differs from the real job, besides the prompts.
SMALLER = [
    "run={steps = 2, global_batch = 2, log_every = 1}",
    "plugins.wan={frames = 21, height = 64, width = 96}",
    "plugins.predictor_v4.source_blocks=[0, 1]",
]


def write_repositories(root: Path) -> None:
    write_pipeline(root / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", blocks=2)
    teacher = root / "Wan-AI/Wan2.1-T2V-14B-Diffusers/transformer"
    transformer(2, blocks=2).save_pretrained(teacher, max_shard_size="300MB")
    checkpoints = root / "gdhe17/Self-Forcing/checkpoints"
    checkpoints.mkdir(parents=True)
    full = {"generator_ema": transformer(3, blocks=2).state_dict()}
    save_self_forcing(checkpoints / "self_forcing_dmd.pt", full)


def install(work: Path) -> Path:
    """An environment with the wheel. It borrows this one's libraries, to need no network."""
    build = ["-m", "build", "--wheel", "--no-isolation", "--outdir", work / "dist", CHECKOUT]
    subprocess.run([sys.executable, *map(str, build)], check=True, capture_output=True)
    venv.create(work / "venv")
    into = [sys.executable, "-m", "pip", "--python", str(work / "venv/bin/python"), "install"]
    wheel = str(next((work / "dist").glob("*.whl")))
    subprocess.run([*into, "--quiet", "--no-index", "--no-deps", wheel], check=True)
    site = next(work.glob("venv/lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return work / "venv/bin/fvtrain"


class Installation:
    def __init__(self, work: Path, prompts: Path) -> None:
        self.work, self.program = work, install(work)
        self.environment = os.environ | {"HF_HOME": str(work / "hf"), "OMP_NUM_THREADS": "1"}
        for name in ("PYTHONPATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "FVTRAIN"):
            self.environment.pop(name, None)
        # Slurm would give both of its pretend nodes the same real GPU, which NCCL refuses.
        self.nodes = "1" if torch.cuda.is_available() else "2"
        if not torch.cuda.is_available():
            self.environment |= {"PYTHONPATH": simulated_gpu.SITE}
        overrides = [*SMALLER, f"plugins.prompts.path={prompts}"]
        self.smaller = [part for override in overrides for part in ("--set", override)]

    def fvtrain(self, *arguments: str, **environment: str) -> str:
        print(f"\n$ fvtrain {shlex.join(arguments)}", flush=True)
        result = subprocess.run(
            [self.program, *arguments],
            cwd=self.work,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(result.stdout, end="", flush=True)
        if result.returncode:
            sys.exit(f"that failed, with status {result.returncode}")
        return result.stdout

    def submit(self, folder: str, *arguments: str) -> str:
        """Waits for the job that writes to `folder`, and returns its log."""
        output = self.fvtrain("submit", *arguments, "--nodes", self.nodes, "--gpus-per-node", "1")
        job = re.findall(r"submitted job (\d+)", output)[0]
        while subprocess.run(["squeue", "--noheader", "--jobs", job], capture_output=True).stdout:
            time.sleep(2)
        log = (self.work / folder / "slurm" / f"{job}.out").read_text()
        print(log, end="", flush=True)
        expect(ON_THE_GPU_PATH.search(log), f"job {job} did not take the GPU's path")
        return log

    def train(self, folder: str, ending: str, *arguments: str) -> None:
        self.submit(folder, *arguments)
        expect((self.work / folder / ending).is_dir(), f"the job did not write {ending}")


def expect(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)


def rehearse(work: Path, prompts: Path) -> None:
    write_repositories(work / "hub")
    user = Installation(work, prompts)
    with serving(work / "hub") as hub:
        user.fvtrain("fetch", "wan/predictor_v4_joint", *user.smaller, HF_ENDPOINT=hub.address)
    stage1, run = "runs/predictor_v4_stage1", "runs/predictor_v4_joint"
    user.train(stage1, "checkpoint_final", "wan/predictor_v4_stage1", *user.smaller)
    main_job = ["wan/predictor_v4_joint", "--from", stage1, *user.smaller]
    report = user.submit("runs/doctor", "doctor", *main_job)
    expect("\nok      step time" in report and "FAILED" not in report, "doctor found a fault")
    user.train(run, "checkpoint_step_00001", *main_job, "--stop-after", "1")
    user.train(run, "checkpoint_final", run)
    offline = {"HF_ENDPOINT": hub.address}  # now a closed port
    user.fvtrain(
        "sample", run, "--prompt", "a cat on a skateboard", "--output", "videos", **offline
    )
    user.fvtrain("export", run, "--output", "exported", **offline)
    WanPipeline.from_pretrained(work / "exported")
    place = "a GPU" if torch.cuda.is_available() else "the simulated GPU"
    print(f"\nevery command worked on {place}, and stock diffusers loads the export")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    nano_prompts = Location("fvtrain_plugins:nano/captions.txt").path
    text = "any file of prompts (default: nano's)"
    parser.add_argument("prompts", nargs="?", type=Path, default=nano_prompts, help=text)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work in this new folder")
    options = parser.parse_args()
    if not options.prompts.is_file():
        parser.error(f"{options.prompts} is no file")
    if not torch.cuda.is_available():
        try:
            simulated_gpu.build()
        except simulated_gpu.Unavailable as reason:
            parser.error(f"there is no GPU, and no simulated one: {reason}")
    if "FVTRAIN_TEST_SLURM" not in os.environ:
        slurm = str(CHECKOUT / "scripts" / "local_slurm.sh")
        os.execv(slurm, [slurm, sys.executable, *sys.argv])
    if options.keep:
        options.keep.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        rehearse((options.keep or Path(scratch)).resolve(), options.prompts.resolve())


if __name__ == "__main__":
    main()
