"""Clips and pictures come out as a player or a viewer shows them."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from fvtrain_plugins.data.clips import UnusableClip, read_clip
from fvtrain_plugins.data.footage import open_footage
from fvtrain_plugins.sampling.media import write_video
from made_data import noise_clip

UPRIGHT = noise_clip(0, 1, 16, 32)[0]


def levels(path, shape, fps=1):
    """[F, H, W, 3], from 0 to 255."""
    return ((read_clip(Path(path), shape, fps) + 1) * 127.5).permute(1, 2, 3, 0).numpy()


def whole(path):
    """The first frame, at the size that the file is shown in."""
    with open_footage(Path(path)) as footage:
        height, width = map(round, footage.size)
    return levels(path, (1, height, width))[0]


def encode(path, frames, codec="libx264", rate=25, ticks=None, prepare=None, **options):
    """`ticks` are in 600ths of a second."""
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = frames[0].height, frames[0].width
        stream.pix_fmt = "rgb24" if codec.endswith("rgb") else "yuv420p"
        if ticks:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 600)
        if prepare:
            prepare(stream)
        for number, frame in enumerate(frames):
            if ticks:
                frame.pts, frame.time_base = ticks[number], Fraction(1, 600)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def rgb(pixels):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")


def grey(level):
    return rgb(np.full((32, 32, 3), level, np.uint8))


@pytest.mark.parametrize("start", [0, 900])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_frames_are_chosen_by_their_timestamps(suffix, start):
    ticks = [*range(0, 600, 10), 600, 1300, *range(1800, 2400, 50)]
    frames = [grey(tick // 10) for tick in ticks]
    encode(f"a.{suffix}", frames, "libx264rgb", 60, [start + tick for tick in ticks], crf="0")
    on_show = [max(tick for tick in ticks if tick <= 100 * step) // 10 for step in range(24)]
    assert levels(f"a.{suffix}", (24, 32, 32), 6)[:, 0, 0, 0].round().tolist() == on_show
    with pytest.raises(UnusableClip, match="too short: 24 frames"):
        levels(f"a.{suffix}", (25, 32, 32), 6)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *(("avi", "libx264"), ("avi", "mpeg4"), ("mpg", "mpeg2video"), ("ts", "libx264")),
        *(("webm", "libvpx-vp9"), ("h264", "libx264"), ("wmv", "wmv2"), ("mov", "libx264")),
    ],
)
def test_each_container_keeps_every_frame_in_order(suffix, codec):
    reordered = {} if suffix in ("webm", "wmv") else {"bf": "2"}
    encode(f"a.{suffix}", [grey(20 + 10 * n) for n in range(20)], codec, b="2M", **reordered)
    found = levels(f"a.{suffix}", (20, 32, 32), 25).mean((1, 2, 3))
    assert found == pytest.approx(20 + 10 * np.arange(20), abs=4)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_keeps_its_frames_for_their_own_times(suffix):
    first, *later = (Image.new("RGB", (8, 8), (level,) * 3) for level in (0, 100, 200))
    options = {"append_images": later, "duration": [100, 300, 200], "lossless": True}
    first.save(f"a.{suffix}", save_all=True, **options)
    assert levels(f"a.{suffix}", (6, 8, 8), 10)[:, 0, 0, 0] == pytest.approx(
        [0, 100, 100, 100, 200, 200], abs=0.01
    )


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_videos_eight_orientations_with_wide_pixels(turns, mirrored):
    def tag(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    encode("a.mp4", [rgb(UPRIGHT)], "libx264rgb", prepare=tag, crf="0")
    # FFmpeg's rule: anticlockwise, and then the mirror.
    shown = np.rot90(UPRIGHT.repeat(2, axis=1), turns)[:, :: -1 if mirrored else 1]
    found = whole("a.mp4")
    assert found.shape == shown.shape
    assert np.corrcoef(found.ravel(), shown.ravel())[0, 1] > 0.9


BT_601, BT_709 = (0.299, 0.114), (0.2126, 0.0722)


@pytest.mark.parametrize(
    ("size", "tag", "weights"),
    [
        ((480, 640), 2, BT_601),
        ((720, 960), 2, BT_709),
        ((720, 960), 6, BT_601),
        ((64, 64), 1, BT_709),
    ],
)
def test_colours_follow_the_tag_or_else_the_size(size, tag, weights):
    (red, green, blue), (of_red, of_blue) = (30, 200, 60), weights
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    u, v = (blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)
    samples = np.round([16 + luma * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255])
    planes = samples.astype(np.uint8).repeat(np.array([4, 1, 1]) * size[0] * size[1] // 4)
    frame = av.VideoFrame.from_ndarray(planes.reshape(-1, size[1]), format="yuv420p")
    frame.colorspace = tag
    encode("a.mp4", [frame], prepare=lambda s: setattr(s.codec_context, "colorspace", tag), qp="0")
    assert levels("a.mp4", (1, 8, 8))[0, 4, 4] == pytest.approx([red, green, blue], abs=3)


@pytest.mark.parametrize("side", [128, 720])
def test_what_we_write_is_tagged_and_reads_back(side):
    colour = torch.tensor([30, 200, 60])
    write_video(Path("a.mp4"), (colour / 127.5 - 1).view(3, 1, 1, 1).expand(3, 1, side, side), 6)
    with av.open("a.mp4") as file:
        assert next(file.decode(video=0)).colorspace == 1
    assert levels("a.mp4", (1, 8, 8))[0, 4, 4] == pytest.approx(colour.tolist(), abs=4)


# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_a_pictures_eight_orientations(suffix):
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored.copy()).save(f"a.{suffix}", exif=exif, lossless=True)
        np.testing.assert_allclose(whole(f"a.{suffix}"), UPRIGHT, atol=0.01)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 9, 9, 9])
    image.info["transparency"] = 1
    return image


PICTURES = {
    "half transparent.png": (Image.new("RGBA", (4, 4), (200, 0, 0, 128)), (227, 127, 127)),
    "transparent palette.png": (palette(), (255, 255, 255)),
    "grey.jpg": (Image.new("L", (4, 4), 90), (90, 90, 90)),
    "grey and transparent.png": (Image.new("LA", (4, 4), (0, 51)), (204, 204, 204)),
    "16 bits.png": (Image.new("I;16", (4, 4), 90 * 257), (90, 90, 90)),
    "16 bits.tiff": (Image.new("I;16B", (4, 4), 90 * 257), (90, 90, 90)),
    "floats.tiff": (Image.new("F", (4, 4), 0.4), (102, 102, 102)),
    "print.jpg": (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
    "one bit.bmp": (Image.new("1", (4, 4), 1), (255, 255, 255)),
}


@pytest.mark.parametrize("name", PICTURES)
def test_every_kind_of_pixel(name):
    image, colour = PICTURES[name]
    image.save(name)
    assert whole(name)[2, 2] == pytest.approx(colour, abs=1.01)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (4, 4), (200, 100, 0)).save("a.png", icc_profile=swapped)
    assert whole("a.png")[2, 2] == pytest.approx((0, 100, 200), abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.gif"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_picture_that_is_cut_short_is_unusable(name, kept):
    Image.fromarray(UPRIGHT).save(name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UnusableClip, match="cannot be read"):
        whole(name)
