"""Clips and pictures come out as a player or a viewer shows them."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from av.filter import Graph
from PIL import Image, ImageCms, ImageFile

from fvtrain_plugins.data.footage import open_footage, read_clip, stated_size
from fvtrain_plugins.data.media_files import UnusableClip
from fvtrain_plugins.data.parts import Part
from fvtrain_plugins.data.sizes import LARGE_FRAME, Size, fitted
from fvtrain_plugins.sampling.media import write_video
from made_data import noise_clip

UPRIGHT = noise_clip(0, 1, 16, 32)[0]
EXACT_HEIC = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}


def levels(path, shape, fps=1, **part):
    """[F, H, W, 3], from 0 to 255."""
    return (
        ((read_clip(Path(path), shape, fps, Part(**part)) + 1) * 127.5).permute(1, 2, 3, 0).numpy()
    )


def whole(path):
    """The first frame, at the size that the file is shown in."""
    with open_footage(Path(path)) as footage:
        height, width = map(round, footage.size)
    return levels(path, (1, height, width))[0]


def encode(path, frames, codec="libx264", rate=25, ticks=None, prepare=None, **options):
    """`ticks` are in 600ths of a second."""
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].height, frames[0].width
        encoder.pix_fmt = "rgb24" if codec.endswith("rgb") else "yuv420p"
        if ticks:
            stream.time_base = encoder.time_base = Fraction(1, 600)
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


def test_a_tag_that_is_no_utf8_does_not_stop_a_clip():
    encode(
        "a.mp4", [grey(90)], prepare=lambda stream: stream.container.metadata.update(title="cafX")
    )
    stored = Path("a.mp4").read_bytes()
    assert stored.count(b"cafX") == 1
    Path("a.mp4").write_bytes(stored.replace(b"cafX", "café".encode("latin-1")))
    assert levels("a.mp4", (1, 32, 32)) == pytest.approx(90, abs=2)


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
    actual = levels(f"a.{suffix}", (20, 32, 32), 25).mean((1, 2, 3))
    assert actual == pytest.approx(20 + 10 * np.arange(20), abs=4)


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
    actual = whole("a.mp4")
    assert actual.shape == shown.shape
    assert np.corrcoef(actual.ravel(), shown.ravel())[0, 1] > 0.9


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


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff", "heic"])
def test_a_pictures_eight_orientations(suffix):
    exact = EXACT_HEIC if suffix == "heic" else {"lossless": True}
    for orientation, stored in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored.copy()).save(f"a.{suffix}", exif=exif.tobytes(), **exact)
        np.testing.assert_allclose(whole(f"a.{suffix}"), UPRIGHT, atol=0.01)
        assert stated_size(Path(f"a.{suffix}")) == UPRIGHT.shape[:2]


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


@pytest.mark.parametrize("name", ["a.png", "a.heic"])
def test_a_colour_profile_is_applied(name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (4, 4), (200, 100, 0)).save(name, icc_profile=swapped, **EXACT_HEIC)
    assert whole(name)[2, 2] == pytest.approx((0, 100, 200), abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.gif", "a.heic"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_picture_that_is_cut_short_is_unusable(name, kept):
    Image.fromarray(UPRIGHT).save(name)
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(UnusableClip, match="cannot be read"):
        whole(name)
    if name in ("a.png", "a.jpg"):
        with pytest.raises(UnusableClip, match="cannot be read"):
            stated_size(Path(name))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_whole_pictures_size_is_found_without_decoding_it(name, monkeypatch):
    Image.fromarray(UPRIGHT).save(name)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert stated_size(Path(name)) == (16, 32)


PQ, HLG = 16, 18
# Linear BT.709 in BT.2020 (ITU-R BT.2087), and in Display P3.
TO_PRIMARIES = {
    9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    12: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
}


def signal_of(colour, primaries, transfer):
    """How a camera records what BT.709 shows as `colour`, by BT.2100's forward functions."""
    light = np.array(TO_PRIMARIES[primaries]) @ (np.array(colour) / 255) ** 2.4
    if transfer == PQ:
        power = (light * 0.0203) ** (2610 / 16384)
        return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)
    if transfer == HLG:
        scene = light * 0.203 / (light * 0.203 @ [0.2627, 0.678, 0.0593]) ** (0.2 / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        return np.where(scene > 1 / 12, upper, (3 * scene) ** 0.5)
    return light ** (1 / 2.4)


def write_signals(signals, full_range=False, **tags):
    """A frame of each, in ten bits and with BT.2020's matrix."""
    tags |= {"colorspace": 9, "color_range": 1 + full_range}
    frames = []
    for red, green, blue in signals:
        luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
        black, span, swing = (0, 1023, 1023) if full_range else (64, 876, 896)
        chroma = np.array([(blue - luma) / 1.8814, (red - luma) / 1.4746])
        frames.append(av.VideoFrame(32, 32, "yuv420p10le"))
        for plane, code in zip(
            frames[-1].planes, [black + span * luma, *(512 + swing * chroma)], strict=True
        ):
            plane.update(np.full(plane.buffer_size // 2, round(code), np.uint16).tobytes())

    def prepare(stream):
        stream.codec_context.pix_fmt = "yuv420p10le"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    encode("a.mp4", frames, prepare=prepare, qp="0")


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("primaries", "transfer"), [(9, PQ), (9, HLG), (9, 1), (12, 1)])
def test_hdr_and_wide_gamuts_keep_their_midtones(primaries, transfer, full_range):
    colours = [(180, 70, 50), (50, 150, 80), (60, 80, 170), (118, 118, 118), (20, 20, 20)]
    signals = [signal_of(colour, primaries, transfer) for colour in colours]
    write_signals(signals, full_range, color_primaries=primaries, color_trc=transfer)
    np.testing.assert_allclose(levels("a.mp4", (5, 8, 8), 25)[:, 4, 4], colours, atol=4)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdrs_white_is_bright_and_its_highlights_are_not_clipped(transfer):
    signals = [signal_of([level] * 3, 9, transfer) for level in (255, 320, 450)]
    write_signals(signals, color_primaries=9, color_trc=transfer)
    white, brighter, brightest = levels("a.mp4", (3, 8, 8), 25).mean((1, 2, 3))
    assert 220 < white < brighter - 5 < brightest - 10


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_an_hdr_still_is_tone_mapped(transfer):
    stored = (255 * signal_of((180, 70, 50), 9, transfer)).round().astype(int)
    tags = {"color_primaries": 9, "transfer_characteristics": transfer}
    Image.new("RGB", (16, 16), tuple(stored)).save("a.heic", **EXACT_HEIC, **tags)
    assert whole("a.heic")[2, 2] == pytest.approx((180, 70, 50), abs=6)


def test_an_avif_is_read_by_its_tags():
    stored = (255 * signal_of((180, 70, 50), 9, PQ)).round().astype(int)
    Image.new("RGB", (16, 16), tuple(stored)).save("plain.avif", quality=100)
    assert whole("plain.avif")[2, 2] == pytest.approx(stored, abs=2)
    content = Path("plain.avif").read_bytes()
    start = content.index(b"colrnclx") + 8
    Path("a.avif").write_bytes(content[:start] + bytes([0, 9, 0, PQ]) + content[start + 4 :])
    assert whole("a.avif")[2, 2] == pytest.approx((180, 70, 50), abs=8)


@pytest.mark.parametrize("top_first", [False, True])
def test_interlaced_video_shows_each_frames_first_field(top_first):
    moments = np.zeros((12, 64, 128, 3), np.uint8)
    for time, picture in enumerate(moments):
        picture[:, 8 * time : 8 * time + 24] = 255
    woven = moments[::2].copy()
    woven[:, int(top_first) :: 2] = moments[1::2, int(top_first) :: 2]
    graph = Graph()
    graph.link_nodes(
        graph.add_buffer(width=128, height=64, format="rgb24", time_base=Fraction(1, 25)),
        graph.add("setfield", "tff" if top_first else "bff"),
        graph.add("buffersink"),
    ).configure()
    frames = [graph.push(rgb(item)) or graph.pull() for item in woven]
    encode("a.mp4", frames, qp="4", flags="+ildct")
    assert np.abs(levels("a.mp4", (6, 64, 128), 25) - moments[::2]).mean() < 2


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
    ],
)
def test_white_shows_through_a_transparent_video(name, codec, layout):
    pixels = np.full((32, 32, 4), (200, 0, 0, 128), np.uint8)
    frames = [av.VideoFrame.from_ndarray(pixels, format="rgba") for _ in range(2)]
    encode(
        name, frames, codec, prepare=lambda stream: setattr(stream.codec_context, "pix_fmt", layout)
    )
    assert levels(name, (2, 8, 8), 25)[1, 4, 4] == pytest.approx((227, 127, 127), abs=4)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_a_damaged_frame_is_never_shown(name, codec):
    options = {"g": "4", "bf": "0", "sc_threshold": "1000000000" if codec == "mpeg4" else "0"}
    encode(name, [rgb(item) for item in noise_clip(0, 12, 64, 64)], codec, **options)
    good, content = levels(name, (12, 8, 8), 25), bytearray(Path(name).read_bytes())
    with av.open(name) as file:
        packet = list(file.demux(video=0))[8]
        start = content.index(bytes(packet)) + packet.size // 4
    content[start : start + packet.size // 2] = bytes(packet.size // 2)
    Path(name).write_bytes(content)
    assert (levels(name, (6, 8, 8), 25) == good[:6]).all()
    with pytest.raises(UnusableClip, match=r"damaged|cannot be read"):
        levels(name, (9, 8, 8), 25)


def write_counting(name):
    """Five seconds at 10 fps. Frame n has the level 5n."""
    stills = [Image.new("RGB", (32, 32), (5 * number,) * 3) for number in range(50)]
    if name == "frames":
        Path(name).mkdir()
        for number, still in enumerate(stills):
            still.save(f"frames/shot_{number}.png")
    elif name == "a.gif":
        stills[0].save(name, save_all=True, append_images=stills[1:], duration=100)
    else:
        encode(name, [rgb(still) for still in stills], rate=10, qp="4", g="7", bf="2")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.gif", "frames"])
def test_a_range_gives_its_own_frames_and_no_more(name):
    write_counting(name)
    for part in ({"start": 3.3, "end": 3.9}, {"start": 33, "end": 39, "in_frames": True}):
        actual = levels(name, (6, 8, 8), 10, rate=10, **part).mean((1, 2, 3))
        assert actual == pytest.approx(5 * np.arange(33, 39), abs=2)
        with pytest.raises(UnusableClip, match="too short: 6 frames"):
            levels(name, (7, 8, 8), 10, rate=10, **part)
    with pytest.raises(UnusableClip, match="range goes past its end"):
        levels(name, (1, 8, 8), 10, rate=10, start=33, end=39.5)


def test_a_clip_that_was_already_cut_to_its_range_is_taken_whole():
    write_counting("a.mp4")
    for start in (2, 120):
        actual = levels("a.mp4", (50, 8, 8), 10, start=start, end=start + 5).mean((1, 2, 3))
        assert actual == pytest.approx(5 * np.arange(50), abs=2)


def test_a_folder_of_frames_without_a_rate_gives_each_once():
    write_counting("frames")
    assert levels("frames", (50, 8, 8), 16).mean((1, 2, 3)) == pytest.approx(
        range(0, 250, 5), abs=0.01
    )


def test_a_box_is_cut_from_the_upright_picture():
    stored = [rgb(np.rot90(UPRIGHT, -1))]
    encode("a.mp4", stored, "libx264rgb", prepare=lambda s: s.set_display_rotation(90), crf="0")
    actual = levels("a.mp4", (1, 8, 20), box=(10, 30, 2, 10))[0]
    np.testing.assert_allclose(actual, UPRIGHT[2:10, 10:30], atol=0.01)
    with pytest.raises(UnusableClip, match="crop lies outside"):
        levels("a.mp4", (1, 8, 20), box=(10, 33, 2, 10))


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "open-gop=1:keyint=8:scenecut=0:b-adapt=0"}),
        ("libx265", {"x265-params": "keyint=8:min-keyint=8:log-level=none:pools=1"}),
        ("mpeg2video", {"g": "9", "bf": "2", "b": "2M", "sc_threshold": "1000000000"}),
    ],
)
def test_open_groups_of_pictures_are_not_taken_for_damage(codec, options):
    for name in ("a.mp4", "a.ts"):
        encode(name, [grey(20 + 3 * number) for number in range(70)], codec, **options)
    actual = levels("a.mp4", (10, 8, 8), 25, start=2).mean((1, 2, 3))
    assert actual == pytest.approx(20 + 3 * np.arange(50, 60), abs=2.5)
    content = Path("a.ts").read_bytes()
    Path("late.ts").write_bytes(content[len(content) // 188 // 3 * 188 :])
    first, *_, last = levels("late.ts", (20, 8, 8), 25).mean((1, 2, 3))
    assert first > 60 and last - first == pytest.approx(57, abs=4)


def test_dolby_visions_own_colours_are_refused():
    encode("a.mp4", [grey(90)], "libx265", **{"x265-params": "log-level=none:pools=1"})
    Path("b.mp4").write_bytes(Path("a.mp4").read_bytes().replace(b"hev1", b"dvhe"))
    whole("a.mp4")
    with pytest.raises(UnusableClip, match="Dolby Vision"):
        whole("b.mp4")


def test_a_large_frame_is_resized_in_strips_to_the_values_of_one_call():
    pixels = torch.randint(256, (1500, 2000, 3), dtype=torch.uint8).permute(2, 0, 1)
    assert pixels.numel() > LARGE_FRAME
    whole = torch.nn.functional.interpolate(
        pixels[None].float(), (96, 128), mode="bilinear", antialias=True
    )
    assert torch.equal(fitted(pixels, Size(1500, 2000), 96, 128), whole[0] / 127.5 - 1)
