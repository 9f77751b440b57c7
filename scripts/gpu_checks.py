"""`make gpu`: all that one GPU can show, in parts of under five minutes, the most valuable first.

It goes on past a failure, and adds each part's outcome to one file as soon as it is known. It needs
only the standard library, and runs the checkout in this interpreter without installing it there.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
LIMIT_SECONDS = 290
KEPT_CHARACTERS = 6000  # of a part's output
PYTEST = "-m pytest -q -p no:cacheprovider --numprocesses 4 --dist worksteal -m gpu"
DESCRIBE = """
import json, torch, triton
from fvtrain_plugins.wan import plugin, transformer  # and so all that they need
import av, ftfy, peft, rapidjson, tomli_w, xdist
if not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU")
versions = {"torch": torch.__version__, "triton": triton.__version__, "cuda": torch.version.cuda}
print(json.dumps({"gpu": torch.cuda.get_device_name(), **versions}))
"""


class Part(NamedTuple):
    subject: str
    arguments: str  # Python's. The command prints its figures last, as a line of JSON
    # For some of those figures, the range that is aimed at. Missing it is no failure.
    targets: dict[str, tuple[float, float]] = {}


PARTS = {
    "kernels": Part(
        "the kernels against their oracles and plain paths",
        f"{PYTEST} tests/test_operators.py tests/test_vsa_kernels.py tests/test_gpu_operators.py",
    ),
    "main_job": Part(
        "the main job in bf16, through a save, an exact resume, a sample and an export",
        "-m fvtrain doctor predictor_v4_joint --set run.deterministic=true --output SCRATCH --json",
    ),
    "cycle": Part(
        "a 1.3B cycle with random weights: its time and MFU, against the baseline",
        "benchmarks/step.py --sizes wan --cycles 2 --json",
        {"wan.mfu": (0.45, 1), "wan.speedup": (1.4, 1000)},
    ),
    "peak": Part(
        "plan's peak for that cycle, against the true one",
        "benchmarks/peak.py --size wan",
        {"plan_error": (0, 0.1)},
    ),
    "small_card": Part(
        "a 14B model's LoRA under a 24 GB cap, and what streaming costs there",
        "benchmarks/small_card.py",
        {"streaming_cost": (-1, 0.15)},
    ),
    "recipes": Part(
        "each small recipe's exact resume, offload, compiling, and the commands",
        f"{PYTEST} tests/test_gpu_training.py tests/test_gpu_commands.py "
        "tests/test_streaming.py tests/test_fp8.py tests/test_gpu_controls.py",
    ),
    "full_size": Part(
        "both stages of the real main job for one GPU, and sampling, with random weights",
        "scripts/full_size.py",
    ),
    "attention": Part(
        "each attention back end, matrix products and a 1.3B block, checked and timed",
        "-m fvtrain doctor --json",
    ),
    "vsa": Part(
        "sparse attention, against dense attention and flex_attention",
        "benchmarks/vsa.py --json",
    ),
    "vae": Part("the VAE, against diffusers' own, bf16 and a tiny decoder", "benchmarks/vae.py"),
    "vsa_tuning": Part(
        "the fastest launch settings for the sparse kernels",
        "benchmarks/vsa.py --tune --json",
    ),
    "main_job_scores": Part(
        "what 50 steps of the main job score in bf16",
        "-m fvtrain predictor_v4_joint --set run.steps=50 --output SCRATCH/run",
    ),
}


def environment_for_checkout(site: Path, wheels: Path | None) -> dict[str, str]:
    """Install the checkout's entry points and `wheels` into `site`, and return the environment."""
    example = CHECKOUT / "plugins" / "example"
    groups, of_example = (
        tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]["entry-points"]
        for folder in (CHECKOUT, example)
    )
    groups["fvtrain.plugins"] |= of_example["fvtrain.plugins"]
    record = site / "fvtrain-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: fvtrain\nVersion: 0\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, entries in groups.items():
            lines = (f"{name} = {target}" for name, target in entries.items())
            print(f"[{group}]", *lines, sep="\n", file=file)
    if wheels:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.run([*pip, "--no-compile", "--target", site, *wheels.glob("*.whl")], check=True)
    paths = [CHECKOUT / "core", CHECKOUT / "plugins", example, site, os.environ.get("PYTHONPATH")]
    settings = {"FVTRAIN_TEST_GPU": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    return os.environ | settings


def run_python(arguments: list[str], environment: dict[str, str], limit: float) -> dict[str, Any]:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=CHECKOUT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:  # its workers too, or they would keep the GPU's memory
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    result = {"outcome": outcome, "seconds": round(time.monotonic() - started, 1)}
    for line in output.splitlines():
        with suppress(ValueError):
            if line.startswith("{"):
                result["figures"] = json.loads(line)
    return result | {"output": output[-KEPT_CHARACTERS:]}


def against_targets(part: Part, figures: dict[str, Any]) -> dict[str, Any]:
    results = {}
    for name, (low, high) in part.targets.items():
        value: Any = figures
        for key in name.split("."):
            value = (value or {}).get(key)
        is_met = value is not None and low <= value <= high
        results[name] = {"value": value, "target": [low, high], "met": is_met}
    return results


def run_part(part: Part, environment: dict[str, str], limit: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [word.replace("SCRATCH", scratch) for word in part.arguments.split()]
        result = run_python(arguments, environment, limit)
    return result | {"targets": against_targets(part, result.get("figures", {}))}


def main(arguments: list[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    add("--results", type=Path, default=Path("runs/gpu.json"), metavar="FILE")
    add("--wheels", type=Path, metavar="DIR", help="wheels of libraries that this Python lacks")
    add("--limit", type=float, default=LIMIT_SECONDS, metavar="SECONDS", help="for each part")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"no part is named {unknown[0]}; there are {', '.join(PARTS)}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheel")
    path, names = options.results, options.parts or list(PARTS)
    results = json.loads(path.read_bytes()) if path.exists() else {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        environment = environment_for_checkout(Path(site), options.wheels)
        machine = run_python(["-c", DESCRIBE], environment, LIMIT_SECONDS)
        if machine["outcome"] != "passed":
            parser.error(f"{sys.executable} cannot run the checks:\n{machine['output'][-500:]}")
        for name in names:
            print(f"{name}: {PARTS[name].subject}", flush=True)
            result = run_part(PARTS[name], environment, options.limit)
            results[name] = result | {"machine": machine["figures"]}
            path.write_text(json.dumps(results, indent=1))
            _show(result)
    print(f"the results are in {path}")
    return int(any(results[name]["outcome"] != "passed" for name in names))


def _show(result: dict[str, Any]) -> None:
    print(f"  {result['outcome']} in {result['seconds']:.0f} s")
    for name, target in result["targets"].items():
        outcome = "met" if target["met"] else "missed"
        print(f"  {name} is {target['value']}: its target is {outcome}")
    if result["outcome"] != "passed":
        print(*(f"  | {line}" for line in result["output"].splitlines()[-15:]), sep="\n")


if __name__ == "__main__":
    sys.exit(main())
