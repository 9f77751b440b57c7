"""Small clips and FastVideo-style Parquet files, written without the product's help."""

from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

# Overrides for tests that need a step to have happened, whatever it has learned.
SMALL_STEP = "run={global_batch=2, critic_updates=1}"


def shorten_judge(monkeypatch):
    """Leave nano's judge two of its captions, so that four samples are enough to score."""
    from fvtrain_plugins.nano.plugin import Nano

    monkeypatch.setattr(Nano, "prompts", Nano.prompts[:2])


def write_clip(path, frames, fps=16):
    """`frames` is [F, H, W, 3] in uint8, and is stored without loss."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate=fps, options={"crf": "0"})
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def noise_clip(seed, frames=9, height=16, width=16):
    return np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), dtype=np.uint8)


def noise_image(path, seed=0, height=32, width=32):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(noise_clip(seed, 1, height, width)[0])
    image.save(path)
    return image


def read_rows(folder):
    paths = sorted(Path(folder).rglob("*.parquet"))
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def tensor_in(row, name):
    return np.frombuffer(row[f"{name}_bytes"], row[f"{name}_dtype"]).reshape(row[f"{name}_shape"])


def write_rows(path, rows, group=4):
    """Arrays in `rows` become the three columns of a tensor."""
    flat = []
    for row in rows:
        flat.append({})
        for name, value in row.items():
            if isinstance(value, np.ndarray):
                parts = {
                    "bytes": value.tobytes(),
                    "shape": list(value.shape),
                    "dtype": str(value.dtype),
                }
                flat[-1] |= {f"{name}_{part}": content for part, content in parts.items()}
            else:
                flat[-1][name] = value
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(flat), path, row_group_size=group, compression="zstd")


def video_rows(numbers, shape=(12, 6, 4, 4), **extra):
    """Rows whose latents and text are filled with their own number, plus the frame's."""
    frames = np.arange(shape[1], dtype=np.float32)[:, None, None] / 100
    return [
        {
            "id": str(number),
            "vae_latent": np.full(shape, number, np.float32) + frames,
            "text_embedding": np.full((1, 16), number + 1, np.float32),
            "caption": f"clip {number}",
            **extra,
        }
        for number in numbers
    ]
