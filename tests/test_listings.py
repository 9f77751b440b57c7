"""Every file of a folder and every row of a listing is a sample, or is named with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest

from fvtrain import UsageError
from fvtrain_plugins.data.listings import list_items
from fvtrain_plugins.data.media_files import visible_files
from fvtrain_plugins.data.parts import WHOLE, Part
from made_data import read_rows, write_clip


def listed(files, source="set"):
    """`files` are within the folder `set`."""
    for name, content in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(content)
    return list_items(Path(source), text_only=False)


def outcomes(items):
    return {item.name: item.caption or item.problem.partition(":")[0] for item in items}


@pytest.mark.parametrize(
    ("columns", "cells", "part"),
    [
        ("start,end", "1.5,4", Part(1.5, 4)),
        ("Start Time,endTime", '0:01:01.5,"1:10,5"', Part(61.5, 70.5)),
        ("start,end", "1e-05,1.5E+01", Part(0.00001, 15)),
        ("crop", '"[0.0, 30.0, 2.0, 20.0]"', Part(box=(0, 30, 2, 20))),
        ("start_ms,end_ms", "500,2000", Part(0.5, 2)),
        ("start_sec,duration", "2,3", Part(2, 5)),
        ("start_frame,end_frame", "8,24", Part(8, 24, in_frames=True)),
        ("timestamp", "\"['0:00:02.5', '0:00:04']\"", Part(2.5, 4)),
        ("cut,crop", '"[8, 24]","[0, 30, 2, 20]"', Part(8, 24, True, (0, 30, 2, 20))),
        ("start,end,duration", ",,9", WHOLE),
        ("timestamp,end_frame,fps", "2024-05-01,b.png,30", WHOLE),
    ],
)
def test_the_forms_of_a_range(columns, cells, part):
    (item,) = listed({"metadata.csv": f"video,caption,{columns}\na.mp4,one,{cells}\n"})
    assert item.part == part


def test_a_row_may_have_a_caption_for_each_of_its_ranges():
    row = {"path": "a.mp4", "timestamp": [[0, 2], [5, 9]], "caption": ["one", "two"]}
    items = listed({"metadata.jsonl": json.dumps(row)})
    assert [(item.caption, item.part) for item in items] == [
        ("one", Part(0, 2)),
        ("two", Part(5, 9)),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("start,end\na.mp4,one,4,4", "line 2: the range ends at 4, and not after"),
        ("start,end\na.mp4,one,-1,4", "start must be a time"),
        ('start,end\na.mp4,one,0,"1,200"', "end must be a time"),
        ("start_frame\na.mp4,one,1.5", "must be a frame's number"),
        ("start,start_time\na.mp4,one,1,2", "differ"),
        ('crop\na.mp4,one,"[9, 0, 0, 9]"', "crop must be"),
        ('crop\na.mp4,one,"[0.1, 0.9, 0.1, 0.9]"', "in pixels"),
        ("from,to\na.mp4,one,0,1\na.mp4,two,1,2", "line 3 names a.mp4 again, with another 'from'"),
    ],
)
def test_an_unclear_range_is_refused(text, expected):
    with pytest.raises(UsageError, match=expected):
        listed({"metadata.csv": f"video,caption,{text}"})


def test_preprocess_encodes_each_range_as_it_would_a_clip_of_its_own(cli):
    frames = np.repeat(np.uint8([30, 220]), 6 * 16 * 16 * 3).reshape(12, 16, 16, 3)
    for name, own in {"all": frames, "dark": frames[:6], "light": frames[6:]}.items():
        write_clip(f"{name}.mp4", own, fps=6)
    rows = ["all.mp4,0,1", "all.mp4,1,2", "dark.mp4,,", "light.mp4,,", "all.mp4,6,12"]
    lines = (f"{row},a red disc moving up\n" for row in rows)
    Path("a.csv").write_text("".join(["video,start,end,caption\n", *lines]))
    cli("preprocess", "a.csv", "--recipe", "finetune", "--output", "data")
    first, second, dark, light = (row["vae_latent_bytes"] for row in read_rows("data"))
    assert first == dark != light == second
    assert "range goes past its end" in Path("data/skipped.jsonl").read_text()


THUMBNAIL, UNLISTED = "it is a clip's thumbnail", "it is not listed"
TABLE = "file_name,text\na.mp4,one\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"a.mp4": "", "a.jpg": "", "a.gif": "", "a.txt": "one"},
            {"a.mp4": "one", "a.jpg": THUMBNAIL, "a.gif": THUMBNAIL},
        ),
        (
            {"a.mp4": "", "a.jpg": "", "a.txt": "one", "a.jpg.txt": "two"},
            {"a.mp4": "one", "a.jpg": "two"},
        ),
        (
            {"a.mp4": "", "a.txt": "one", "b.txt": "two", "README.txt": "hello"},
            {"a.mp4": "one", "b.txt": "it is a caption with no clip"},
        ),
        ({"a.xyz": "", "a.xyz.txt": "one"}, {"a.xyz": "one"}),
        ({"a/1.png": "", "a/2.png": "", "a.txt": "one"}, {"a": "one"}),
        ({"a/1.png": "", "metadata.csv": "video_path,caption\na,one"}, {"a": "one"}),
        (
            {"a.mp4": "", "a.jpg": "", "b.mp4": "", "metadata.csv": TABLE},
            {"a.mp4": "one", "b.mp4": UNLISTED},
        ),
        ({"train/a.mp4": "", "metadata.csv": TABLE}, {"a.mp4": "one"}),
        (
            {"x/a.mp4": "", "x/metadata.csv": TABLE, "b.mp4": "", "b.txt": "two"},
            {"x/a.mp4": "one", "b.mp4": "two"},
        ),
        (
            {"a.mp4": "", "a.webp": "", "captions.json": '{"a": "one"}'},
            {"a.mp4": "one"},
        ),
    ],
)
def test_what_becomes_of_each_file(files, expected):
    items = listed(files)
    assert outcomes(items) == expected and len(items) == len(expected)
    assert all(item.video.exists() for item in items)


def test_linked_folders_are_walked_once():
    for name in ("set/own/a.mp4", "disk/b.mp4", "neighbour/c.mp4"):
        Path(name).parent.mkdir(parents=True)
        Path(name).touch()
    links = {"set/alias": "own", "set/far": "../disk", "set/up": "..", "disk/back": "../set"}
    for link, target in (links | {"set/loop.mp4": "loop.mp4"}).items():
        Path(link).symlink_to(target)
    assert [item.name for item in listed({})] == ["far/b.mp4", "loop.mp4", "own/a.mp4"]
    Path("set/gone").symlink_to("../unmounted")
    with pytest.raises(UsageError, match=r"gone is a link to \.\./unmounted, which is not there"):
        listed({})
    assert list(visible_files(Path("set"), "?.mp4", follow_links=False)) == [Path("set/own/a.mp4")]
