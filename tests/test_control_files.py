"""Controls' files: the forms that they take, their place beside clips, and their refusals."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fvtrain
from fvtrain import UsageError
from fvtrain_plugins.api import family_of
from fvtrain_plugins.controls.actions import Actions
from fvtrain_plugins.controls.camera import Camera
from fvtrain_plugins.data.control_tables import read_table
from helpers import build, flags
from made_data import noise_clip, read_rows, tensor_in, write_clip
from shallow import one_block
from steered import ALL, cameras, keys, matrices_of, poses, steered_wan, write_controls

ACTIONS = Actions(Actions.Options(keys=["w", "jump"], values=["mouse_x"])).control
CAMERA = Camera(Camera.Options()).control
ROWS = [[1, 0, 0.25], [0, 1, -3]]
BY_COLUMN = {"mouse_x": [0.25, -3], "w": [1, 0], "jump": [0, 1]}
BY_ROW = [{"w": 1, "jump": 0, "mouse_x": 0.25}, {"jump": True, "w": False, "mouse_x": -3}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "w,jump,mouse_x\n1,0,0.25\n0,1,-3\n"),
        ("a.csv", "\ufeff,Mouse X,W,Jump\r\n0,2.5e-1,True,False\r\n1, -3,FALSE,TRUE\r\n\r\n"),
        ("a.csv", "frame;w;jump;mouse_x;note\n0;1;0;0.25;ok\n1;0;1;-3;"),
        ("a.tsv", "w\tjump\tmouse_x\n1\t0\t0.25\n0\t1\t-3"),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(BY_COLUMN)),
        ("a.json", json.dumps(BY_ROW)),
        ("a.jsonl", "\n".join(map(json.dumps, BY_ROW))),
    ],
)
def test_every_form_of_text_gives_the_same_rows(name, text):
    Path(name).write_text(text, newline="")
    assert read_table(ACTIONS, Path(name)).tolist() == ROWS


def test_numpys_files_do_too():
    np.save("a.npy", np.array(ROWS, np.float16))
    np.savez("a.npz", **BY_COLUMN)
    assert [read_table(ACTIONS, Path(f"a.{kind}")).tolist() for kind in ("npy", "npz")] == [
        ROWS
    ] * 2
    np.save("objects.npy", np.array(BY_COLUMN))
    with pytest.raises(UsageError, match=r"objects\.npy is damaged, or holds Python objects"):
        read_table(ACTIONS, Path("objects.npy"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "w,jump\n1,0", "a.csv lacks mouse_x, but actions has the columns w, jump"),
        ("a.csv", "w,jump,mouse_x,fire\n1,0,0,0", "a.csv also has fire"),
        ("a.csv", "w;jump;mouse_x\n1;0;0,25", "a.csv, line 2: mouse_x is '0,25', and not a number"),
        ("a.csv", "w,jump,mouse_x\n1,0", "a.csv, line 2: mouse_x is ''"),
        ("a.csv", "w,jump,mouse_x\n1,0,0\n0,0,nan", "a.csv: frame 1 has an empty or infinite"),
        ("a.csv", "w,jump,mouse_x\n255,0,0", "a.csv: the key 'w' must be from 0 to 1"),
        ("a.csv", "1,0,0", "a.csv: no column named w or jump"),
        ("a.csv", "w,jump,mouse_x", "a.csv has no rows"),
        ("a.json", "[[1, 0]]", r"a.json has the shape \[1, 2\], but actions takes rows of 3"),
        ("a.json", "[[1, 0, 0], [1]]", "a.json must hold numbers alone, and as many in each"),
        ("a.json", json.dumps(BY_COLUMN | {"w": [1]}), r"w has the shape \[1\], not \[2\]"),
        ("a.txt", "w", "a.txt is no table of actions"),
    ],
)
def test_a_bad_table_is_refused_by_name(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_table(ACTIONS, Path(name))


def test_a_camera_may_have_one_lens_and_must_make_sense():
    camera = cameras(0, 3)
    np.savez("one.npz", viewmats=camera["viewmats"], Ks=camera["Ks"][0])
    assert read_table(CAMERA, Path("one.npz"))[:, 16].tolist() == [0.5] * 3
    for wrong, message in (
        ({"Ks": camera["Ks"] * 832}, "Ks must be in units of the picture's width"),
        ({"viewmats": camera["viewmats"].swapaxes(1, 2)}, "frame 0 .* may be transposed"),
        ({"viewmats": camera["viewmats"][:, :3]}, r"viewmats has the shape \[3, 3, 4\]"),
    ):
        np.savez("bad.npz", **camera | wrong)
        with pytest.raises(UsageError, match=f"bad.npz: .*{message}"):
            read_table(CAMERA, Path("bad.npz"))


def test_the_arrows_drive_the_camera_ahead_and_turn_it_right():
    row = torch.tensor(CAMERA.rest, dtype=torch.float64)
    for down in [{"right"}] * 30 + [{"up"}] * 10:
        row = CAMERA.on_keys(row, down)
    to_world = row[:16].view(4, 4).inverse()
    assert to_world[:3, 2].tolist() == pytest.approx([1, 0, 0], abs=1e-9)  # it looks along x
    assert to_world[:3, 3].tolist() == pytest.approx([0.8, 0, 0], abs=1e-9)
    assert ACTIONS.on_keys(row, {"up", "left"}).tolist() == [1, 0, 0]


@pytest.fixture
def preprocess(cli, pipeline):
    model = [each for each in steered_wan(pipeline, ALL) if "roles" not in each]

    def run(*arguments, source="clips", status=0):
        recipe = ["--recipe", one_block("finetune"), *flags(model)]
        return cli("preprocess", source, *recipe, "--output", "data", *arguments, status=status)

    run.model = model
    return run


def clip(frames=13, fps=16, **size):
    write_clip("clips/a.mp4", noise_clip(0, frames, **size), fps)
    Path("clips/a.txt").write_text("a cat")
    return write_controls("clips/a", 0, frames, fps=fps)


def test_controls_follow_their_clip_through_its_rate_range_and_crop(preprocess):
    clip(frames=70, fps=32, width=20)
    control = noise_clip(5, 70, width=20)
    write_clip("clips/a_control.mp4", control, 32)
    Path("clips/list.csv").write_text("path,caption,start_frame,end_frame\na.mp4,a cat,6,70")
    preprocess("--samples-per-clip", 2, source="clips/list.csv")
    rows, codec = read_rows("data"), family_of(build_on(preprocess.model)).codec
    assert len(rows) == 2
    for first, row in zip((6, 32), rows, strict=True):
        # A frame is taken for every two, and 12 actions lead into the last three latent frames.
        pressed = keys(0, 70)[first : first + 24].reshape(12, 2, 4).mean(1)
        expected = np.concatenate([np.zeros((1, 16)), pressed.reshape(3, 16)])
        assert np.array_equal(tensor_in(row, "actions")[..., 0, 0].T, expected)

        camera = {name: x[first : first + 25 : 8].copy() for name, x in cameras(0, 70).items()}
        camera["Ks"][:, 0, 0] *= 20 / 16  # the crop has narrowed the view
        camera["viewmats"] = camera["viewmats"] @ np.linalg.inv(camera["viewmats"][0])
        stored = tensor_in(row, "camera")[:16, :, 0, 0].T
        assert np.allclose(stored, matrices_of(camera)[0].flatten(1), atol=1e-6)

        pixels = torch.tensor(control[first : first + 26 : 2, :, 2:18]).permute(3, 0, 1, 2)
        latents = codec.normalise(codec.encode(pixels[None] / 127.5 - 1))[0]
        assert np.allclose(tensor_in(row, "control"), latents, atol=1e-5)


def build_on(model, *settings):
    data = ["plugins.nano_videos.enabled=false", "plugins.parquet.path=data", "run.global_batch=1"]
    return build(one_block("finetune"), *model, *data, *settings)


def test_files_are_found_by_ending_or_folder_and_a_change_is_noticed(preprocess):
    files = clip()
    Path("clips/actions").mkdir()
    shutil.move(files["actions"], "clips/actions/a.csv")
    shutil.move(files["camera"], "clips/a.camera.npz")
    assert "1 samples in data; 0 skipped" in preprocess().out
    (batch,) = build_on(preprocess.model, "plugins.wan.frames=5").batches(1)[0]
    assert batch.data["actions"][0, :, 1].flatten().tolist() == keys(0, 13)[:4].flatten().tolist()
    assert batch.data["control"].shape == batch.data["latents"].shape
    with pytest.raises(UsageError, match=r"has the actions \['left', .* but the model takes \['a'"):
        build_on(preprocess.model, "plugins.actions.keys=['a', 'd', 'w', 's']")
    np.savez("clips/a.camera.npz", **cameras(1, 13))
    assert "their controls have changed" in preprocess(status=2).err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: write_controls("clips/a", 0, 12, ["actions"]), "a_actions.csv has 12 rows, but"),
        (lambda: write_controls("clips/a", 0, 14, ["camera"]), "a_camera.npz has 14 rows, but"),
        (lambda: write_controls("clips/a", 0, 14, ["control"], 16), "a_control.mp4 cannot be used"),
        (lambda: write_clip("clips/a_control.mp4", noise_clip(0, 13, 32)), "it is 16×32, but"),
        (lambda: Path("clips/a_actions.csv").unlink(), "has no actions, .* put a_actions.csv"),
        (lambda: np.save("clips/a_actions.npy", keys(0, 13)), "has two files of actions"),
    ],
)
def test_preprocess_refuses_a_control_that_does_not_fit(preprocess, spoil, message):
    clip()
    spoil()
    assert re.search(message, preprocess(status=2).err)


def test_sampling_refuses_a_control_that_does_not_fit(cli, pipeline):
    model = [one_block("self_forcing_dmd"), *flags(steered_wan(pipeline, ALL))]
    files = write_controls("a", 0, 13, fps=16)
    write_controls("long", 0, 17, fps=16)

    def sample(status, **others):
        named = [f"--control={name}={file}" for name, file in (files | others).items() if file]
        return cli("sample", *model, "--prompt", "a cat", *named, "--output", "out", status=status)

    assert (
        "long_actions.csv has 17 rows, but the video has 13"
        in sample(2, actions="long_actions.csv").err
    )
    assert "long_control.mp4 has more than 13 frames" in sample(2, control="long_control.mp4").err
    assert (
        "has no control, which the model takes; give --control control=FILE"
        in sample(2, control=None).err
    )
    assert "no control 'depth'" in sample(2, depth="a_control.mp4").err
    assert "cannot read" in sample(2, camera="gone.npz").err
    assert not Path("out").exists()
    assert "nothing steers these videos; give --control camera=FILE" in sample(0, camera=None).err


def test_a_camera_may_have_a_row_for_each_latent_frame(pipeline):
    model = fvtrain.load(one_block("self_forcing_dmd"), overrides=steered_wan(pipeline, ["camera"]))
    lens, views = cameras(0, 1)["Ks"][0], poses(0, 13)
    every, fourth = (
        model.generate("a cat", controls={"camera": {"viewmats": x, "Ks": lens}}, latents=True)
        for x in (views, views[::4])
    )
    assert torch.equal(every, fourth)
