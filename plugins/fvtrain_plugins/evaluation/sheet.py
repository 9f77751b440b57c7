"""Shows labelled rows of videos [prompts, 3, F, H, W] side by side, as frames or in motion."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fvtrain import writing
from fvtrain_plugins.sampling.media import to_bytes

SHEET_FRAMES, ANIMATED_FRAMES = 6, 32
CELL, TITLE_HEIGHT, GAP = 48, 22, 10  # pixels
FONT = ImageFont.load_default(14)


def write_sheet(path: Path, rows: Mapping[str, Tensor], prompts: Sequence[str]) -> None:
    """Draw a panel for each prompt, two abreast, with a strip of frames for each row."""
    first = next(iter(rows.values()))
    length, (wide, tall), margin = first.shape[2], _cell_size(first, CELL), _label_width(rows)
    shown = torch.linspace(0, length - 1, min(length, SHEET_FRAMES)).round().long()
    panel = (len(shown) * (wide + 1) + GAP, TITLE_HEIGHT + len(rows) * (tall + 1) + GAP)
    size = (margin + min(2, len(prompts)) * panel[0], (len(prompts) + 1) // 2 * panel[1])
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, prompt in enumerate(prompts):
        left, top = margin + number % 2 * panel[0], number // 2 * panel[1] + TITLE_HEIGHT
        pen.text((left, top - 5), " ".join(prompt.split())[: panel[0] // 8], "black", FONT, "ls")
        for row, (label, videos) in enumerate(rows.items()):
            y = top + row * (tall + 1)
            pen.text((6, y + tall // 2), label, "black", FONT, "lm")
            for column, cell in enumerate(_cells(videos[number, :, shown], (wide, tall))):
                sheet.paste(cell, (left + column * (wide + 1), y))
    with writing(path) as draft:
        sheet.save(draft, "PNG")


def write_animation(path: Path, rows: Mapping[str, Tensor], fps: float) -> None:
    """Play the start of every video at once, in a loop, with a column for each prompt."""
    first = next(iter(rows.values()))[:, :, :ANIMATED_FRAMES]
    (wide, tall), margin = _cell_size(first, 2 * CELL), _label_width(rows)
    labels = Image.new("RGB", (margin + len(first) * (wide + 2), len(rows) * (tall + 2)), "white")
    for row, label in enumerate(rows):
        ImageDraw.Draw(labels).text((6, row * (tall + 2) + tall // 2), label, "black", FONT, "lm")
    frames = [labels.copy() for _ in range(first.shape[2])]
    for row, videos in enumerate(rows.values()):
        for column, video in enumerate(videos[:, :, :ANIMATED_FRAMES]):
            for frame, cell in zip(frames, _cells(video, (wide, tall)), strict=True):
                frame.paste(cell, (margin + column * (wide + 2), row * (tall + 2)))
    # A GIF's 256 colours would lose the texture that it is meant to show.
    playing = {"save_all": True, "append_images": frames[1:], "duration": 1000 / fps, "loop": 0}
    with writing(path) as draft:
        frames[0].save(draft, "PNG", **playing)


def _cell_size(videos: Tensor, least_height: int) -> tuple[int, int]:
    height, width = videos.shape[-2:]
    tall = min(max(least_height, height), 3 * CELL)
    return round(tall * width / height), tall


def _label_width(rows: Mapping[str, Tensor]) -> int:
    return round(max(FONT.getlength(line) for label in rows for line in label.split("\n"))) + 14


def _cells(video: Tensor, size: tuple[int, int]) -> list[Image.Image]:
    frames = to_bytes(video).numpy()
    return [Image.fromarray(frame).resize(size, Image.Resampling.BOX) for frame in frames]
