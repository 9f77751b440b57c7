"""Writes the images that `i2v_dmd` is distilled on, and their prompt file."""

from pathlib import Path

from PIL import Image

from fvtrain.randomness import Random
from fvtrain_plugins import nano
from fvtrain_plugins.nano.image_judge import SwerveImages, drawn
from fvtrain_plugins.sampling.media import to_bytes

COUNT = 96


def main(folder: Path = Path(nano.__file__).parent) -> None:
    (folder / "images").mkdir(exist_ok=True)
    lines = ["image,prompt"]
    for number in range(COUNT):
        name, image = f"images/{number:02d}.png", drawn(Random("training image", number))
        Image.fromarray(to_bytes(image[:, None])[0].numpy()).save(folder / name, optimize=True)
        lines += [f"{name},{prompt}" for prompt in SwerveImages.prompts]
    (folder / "images.csv").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
