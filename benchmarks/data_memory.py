"""The peak memory of `preprocess` and of an epoch of the loader, as the data grows tenfold.

The model is a tiny random Wan2.1 I2V, with its CLIP and its VAE.
"""

import sys
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from eval_memory import peak_of

SHAPES = ((96, 160), (128, 128), (160, 96))
FRAMES, BATCH = 17, 4


def make_input(folder: Path, sets: dict[str, tuple[int, int]]) -> Path:
    """For each name, so many clips of so many samples each. Returns a recipe."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from made_data import noise_clip, write_clip  # type: ignore[import-not-found]
    from tiny_pipeline import save_image_pipeline  # type: ignore[import-not-found]

    for name, (clips, samples) in sets.items():
        for number in range(clips):
            path = folder / name / f"{number}.mp4"
            write_clip(path, noise_clip(number, FRAMES * samples, *SHAPES[number % len(SHAPES)]))
            path.with_suffix(".txt").write_text("a clip")
    recipe = folder / "recipe.toml"
    recipe.write_text(f"""
        run.global_batch = {BATCH}
        checkpoint.enabled = false
        [plugins]
        wan.model = '{save_image_pipeline(folder, "clip")}'
        wan.frames = {FRAMES}
        wan.height = 128
        wan.width = 128
        parquet.path = 'unset'
        sampler = {{}}
        flow_matching = {{}}
    """)
    return recipe


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=24)
    clips = parser.parse_args().clips
    sets = {
        "first": (clips, 2),
        "ten times the clips": (10 * clips, 2),
        "ten times as long": (clips, 20),
    }
    with TemporaryDirectory() as scratch:
        # Elsewhere, as a child's peak starts at the size of the process that forked it.
        with ProcessPoolExecutor(1) as pool:
            recipe = pool.submit(make_input, Path(scratch), sets).result()
        peaks = {}
        for name, (count, samples) in sets.items():
            source, data = Path(scratch, name), Path(scratch, f"data of {name}")
            cutting = ["--buckets", f"--samples-per-clip={samples}", f"--output={data}"]
            epoch = [
                f"--set=run.steps={count * samples // BATCH}",
                f"--set=plugins.parquet.path={data}",
            ]
            peaks[name] = (
                peak_of(["preprocess", str(source), f"--recipe={recipe}", *cutting]),
                peak_of([str(recipe), *epoch, f"--output={scratch}/run on {name}"]),
            )
            ratios = (
                f"{size:,} ({size / first:.3f})"
                for size, first in zip(peaks[name], peaks["first"], strict=True)
            )
            print(f"{name}: preprocess and training take {' and '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
