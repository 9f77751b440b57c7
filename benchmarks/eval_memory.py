"""The peak memory of `fvtrain eval`, and that with ten times the samples.

Arguments go to `eval`. With none, it scores a tiny random Wan pipeline by tiny random networks.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory


def tiny_job(folder: Path) -> list[str]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from fvtrain import load_recipe, train
    from tiny_features import save_features  # type: ignore[import-not-found]
    from tiny_pipeline import save_pipeline  # type: ignore[import-not-found]

    prompts = folder / "prompts.txt"
    prompts.write_text("a cat runs\na dog runs\na bird\na red fish")
    pipeline = save_pipeline(folder / "pipeline")
    model = f"plugins.wan={{model='{pipeline}', frames=5, height=64, width=64}}"
    off = [
        f"plugins.{name}.enabled=false"
        for name in ("nano", "validation", "collapse_watch", "before_after")
    ]
    train(
        load_recipe("dmd", [model, *off, f"plugins.prompts.path={prompts}", "run.steps=1"]),
        folder / "run",
    )
    settings = [*save_features(folder), "plugins.scores.teacher_steps=2"]
    return [str(folder / "run"), f"--prompts={prompts}", *(f"--set={key}" for key in settings)]


def peak_of(arguments: list[str]) -> int:
    """Of an fvtrain command, in the unit of `ru_maxrss`."""
    command = [sys.executable, "-m", "fvtrain", *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} has failed")
    return usage.ru_maxrss


def peak_memory(arguments: list[str], samples: int, cache: Path) -> int:
    """The cache is new, so that the reference is made too."""
    flags = [f"--samples={samples}", f"--set=plugins.scores.cache={cache}"]
    return peak_of(["eval", *arguments, *flags])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=64)
    options, arguments = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        if not arguments:
            # Elsewhere, as a child's peak starts at the size of the process that forked it.
            with ProcessPoolExecutor(1) as pool:
                arguments = pool.submit(tiny_job, Path(scratch)).result()
        few, many = (
            peak_memory(arguments, samples, Path(scratch, f"cache_{samples}"))
            for samples in (options.samples, 10 * options.samples)
        )
    print(f"peak memory: {few:,} and {many:,}; ratio {many / few:.3f}")


if __name__ == "__main__":
    main()
