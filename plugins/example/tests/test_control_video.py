from pathlib import Path

import av
import pytest
import torch

import fvtrain
from fvtrain.cli import main
from fvtrain_example import control_video

RECIPE = """
extends = "finetune"
run = {steps = 2, global_batch = 2}
[plugins]
nano_videos.enabled = false
parquet.path = "data"
sampler.steps = 2
control_video = {}
"""


def write_clip(path, seed):
    frames = torch.randint(256, (6, 16, 16, 3), generator=torch.manual_seed(seed)).byte()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate=6, options={"crf": "0"})
        stream.codec_context.height = stream.codec_context.width = 16
        stream.codec_context.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.numpy(), format="rgb24")))
        container.mux(stream.encode())


def test_it_is_short():
    assert len(Path(control_video.__file__).read_text().splitlines()) < 80


@pytest.mark.slow
def test_from_clips_to_an_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clips").mkdir()
    Path("recipe.toml").write_text(RECIPE)
    for number in range(2):
        write_clip(f"clips/{number}.mp4", number)
        write_clip(f"clips/{number}_control.mp4", 10 + number)
        Path(f"clips/{number}.txt").write_text("a red disc moving up")
    for command in (
        "preprocess clips --recipe recipe.toml --output data",
        "recipe.toml --output run --set roles.student.lr=0.1",
        "export run --output export",
        "sample export --prompt disc --control control=clips/0_control.mp4 --output videos",
    ):
        assert main(command.split()) == 0

    def video(source, number):
        controls = {"control": f"clips/{number}_control.mp4"}
        return fvtrain.load(source).generate("a red disc moving up", controls=controls)

    assert Path("videos/00000.mp4").exists()
    assert torch.equal(video("export", 0), video("run", 0))
    assert (video("export", 0) - video("export", 1)).abs().max() > 1e-3
