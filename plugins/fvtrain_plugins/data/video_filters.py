"""The FFmpeg filters that a player applies: deinterlacing, tone mapping and gamut conversion."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import av
import numpy as np
from av.filter import Graph

# Transfer functions and primaries, by their numbers in ITU-T H.273.
PQ, HLG = 16, 18
UNTAGGED, BT2020 = 2, 9
PEAK_NITS = {PQ: 10_000, HLG: 1_000}
WHITE_NITS = 203  # of HDR's diffuse white (ITU-R BT.2408)
KNEE = 0.5  # the share of that up to which tone mapping changes nothing
GAMMA = 2.4  # of a display for SDR video (ITU-R BT.1886)

# The chromaticities of red, green and blue.
BT709_GAMUT = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
P3_GAMUT = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
WIDE_GAMUTS = {BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), 11: P3_GAMUT, 12: P3_GAMUT}
D65 = (0.3127, 0.3290)
HALD_LEVEL = 8  # a table of 64 steps for each colour, laid out as a square picture


def deinterlaced(before: Any, frame: Any, after: Any) -> Any:
    """Return `frame`'s first field as a whole picture. Its neighbours tell what has moved."""
    neighbours = [
        other if other is not None and _layout(other) == _layout(frame) else frame
        for other in (before, after)
    ]
    return _filtered("bwdif", "mode=send_frame", [neighbours[0], frame, neighbours[1]])[1]


def needs_grading(primaries: int, transfer: int) -> bool:
    return transfer in PEAK_NITS or primaries in WIDE_GAMUTS


def graded(frame: Any, primaries: int, transfer: int) -> Any:
    """Convert an RGB frame in HDR or with a wide gamut to BT.709."""
    table = av.VideoFrame.from_ndarray(_colour_table(primaries, transfer), format="rgb48le")
    return _filtered("haldclut", "interp=tetrahedral", [frame], [table])[0]


@cache
def _colour_table(primaries: int, transfer: int) -> Any:
    """Build the lookup table. The `scale` filter takes seconds for that, and halves white."""
    steps = np.linspace(0, 1, HALD_LEVEL**2)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(HALD_LEVEL**3, -1, 3)
    gamut = WIDE_GAMUTS.get(BT2020 if primaries == UNTAGGED else primaries, BT709_GAMUT)
    to_bt709 = np.linalg.solve(_to_xyz(BT709_GAMUT), _to_xyz(gamut))
    light = (_light(signal, transfer) @ to_bt709.T).clip(min=0).astype(np.float32)
    if transfer in PEAK_NITS:
        curve = f"tonemap=mobius:param={KNEE}:desat=0:peak={PEAK_NITS[transfer] / WHITE_NITS}"
        frame = av.VideoFrame.from_ndarray(light, format="gbrpf32le")
        light = _filtered("tonemap", curve, [frame])[0].to_ndarray()
    return (light.clip(0, 1) ** (1 / GAMMA) * 65535).round().astype(np.uint16)


def _light(signal: Any, transfer: int) -> Any:
    """Return the light that a display emits, with 1 for white (BT.2100, tables 4 and 5)."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        share = ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    elif transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        share = scene * (scene @ _to_xyz(WIDE_GAMUTS[BT2020])[1])[..., None] ** 0.2
    else:
        return signal**GAMMA
    return share * PEAK_NITS[transfer] / WHITE_NITS


def _to_xyz(gamut: Sequence[tuple[float, float]]) -> Any:
    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*gamut, D65))
    unscaled = np.stack(colours, axis=1)
    return unscaled * np.linalg.solve(unscaled, white)


def _layout(frame: Any) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _filtered(name: str, options: str, *inputs: Sequence[Any]) -> list[Any]:
    """Run one filter on a few frames at each of its inputs, and return its output."""
    graph = Graph()
    node, sink, sources = graph.add(name, options), graph.add("buffersink"), []
    for number, (first, *_) in enumerate(inputs):
        layout = "video_size={}x{}:pix_fmt={}:time_base=1/25".format(*_layout(first))
        colours = f"colorspace={first.colorspace}:range={first.color_range}"
        sources.append(graph.add("buffer", f"{layout}:{colours}"))
        sources[-1].link_to(node, input_idx=number)
    node.link_to(sink)
    graph.configure()
    for source, frames in zip(sources, inputs, strict=True):
        for time, frame in enumerate(frames):
            stamp, frame.pts = frame.pts, time
            source.push(frame)
            frame.pts = stamp
        source.push(None)
    output = []
    with suppress(av.EOFError):
        while True:
            output.append(sink.pull())
    return output
