"""Each tracker's real library runs offline, and its own files are read back."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import broken_trackers
from fvtrain.testing import train_on_nano
from fvtrain_plugins.loggers.jsonl import JsonlLog
from fvtrain_plugins.loggers.tracker import Tracker, TrackerOptions
from fvtrain_plugins.sampling.media import write_video
from helpers import ROOT, flags, plugin, quick, read_log, train
from shallow import one_block

pytestmark = pytest.mark.slow

SECRET = "0123456789abcdef0123456789abcdef01234567"
VALIDATION = (
    "plugins.validation={enabled = true, prompts = ['a <red> disc'], seeds = [0], steps = [2]}"
)
VIDEO = "validation/2_steps_prompt0_seed0"


def swanlab_records(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for path in sorted(Path(folder).glob("swanlab/run-*/run-*.swanlab")):
        reader = DataStoreReader()
        reader.open(str(path))
        yield from map(Record.FromString, reader)
        reader.close()


def read_swanlab(folder):
    records = list(swanlab_records(folder))
    scalars = [r.scalar for r in records if r.HasField("scalar") and r.scalar.key == "flow_loss"]
    videos = [r.media.step for r in records if r.HasField("media") and r.media.key == VIDEO]
    ids = {r.start.id for r in records if r.HasField("start")}
    config = next(Path(folder).glob("swanlab/run-*/files/config.yaml")).read_text()
    return [(s.step, s.value.number) for s in scalars], videos, ids, config


def wandb_records(folder):
    """W&B's log: a 7-byte header, then records in parts, within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/wandb/offline-run-*/run-*.wandb")):
        raw, place, parts = path.read_bytes(), 7, b""
        while place + 7 <= len(raw):
            if -place % 2**15 in range(1, 7):
                place += -place % 2**15
                continue
            size, kind = int.from_bytes(raw[place + 4 : place + 6], "little"), raw[place + 6]
            parts, place = parts + raw[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                yield Record.FromString(parts)
                parts = b""


def read_wandb(folder):
    records = list(wandb_records(folder))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    runs = [r.run for r in records if r.HasField("run")]
    losses = [(row["_step"], row["flow_loss"]) for row in rows if "flow_loss" in row]
    return (
        losses,
        [row["_step"] for row in rows if VIDEO in row],
        {r.run_id for r in runs},
        str(runs[0]),
    )


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{folder}/tensorboard").Reload()
    assert all(image.encoded_image_string.startswith(b"GIF") for image in events.Images(VIDEO))
    losses = [(event.step, event.value) for event in events.Scalars("flow_loss")]
    config = str(events.Tensors("recipe")[0].tensor_proto)
    return losses, [image.step for image in events.Images(VIDEO)], {"one folder"}, config


READERS = {"swanlab": read_swanlab, "wandb": read_wandb, "tensorboard": read_tensorboard}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SWANLAB_API_KEY", "WANDB_API_KEY", "LAB_API_KEY"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))


def test_an_overlay_adds_all_three_and_each_continues_its_run(cli):
    Path("lab.toml").write_text("".join(f"[plugins.{name}]\n" for name in READERS))
    arguments = [
        one_block("finetune"),
        "--output",
        "out",
        "--overlay",
        "lab.toml",
        *flags(quick(VALIDATION)),
    ]
    printed = cli(*arguments, "--stop-after", "2").err + cli(*arguments, "--resume").err
    expected = [(entry["student_step"], entry["flow_loss"]) for entry in read_log("out")[1:]]
    for name, read in READERS.items():
        losses, videos, ids, config = read("out")
        assert losses == [(step, pytest.approx(loss, rel=1e-6)) for step, loss in expected], name
        assert videos == [0, 3] and len(ids) == 1 and "flow_matching" in config, name
    assert SECRET not in printed
    assert not [
        p for p in Path("out").rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()
    ]


def test_wandb_gets_each_step_at_once_and_loses_no_late_video():
    script = """
from pathlib import Path
from fvtrain_plugins.loggers.wandb import WandBBackend
Path("wandb").mkdir()
backend = WandBBackend(Path("wandb"), "id", 0, {}, {"mode": "offline"})
backend.scalars(5, {"flow_loss": 1.0})
assert backend.run.step == 6, "step 5 is still open"
backend.video(5, "late", "a.mp4", "")
backend.finish(None)
"""
    write_video(Path("a.mp4"), torch.zeros(3, 2, 16, 16), 6)
    subprocess.run([sys.executable, "-c", script], check=True)
    histories = [record.history for record in wandb_records(".") if record.HasField("history")]
    assert "late" in str(histories[-1])


def test_a_failure_is_marked_and_every_tracker_forgets_the_lost_steps():
    from swanlab.proto.swanlab.run.v1.run_pb2 import RUN_STATE_CRASHED

    settings = ["run.steps=4", "checkpoint.every=2", VALIDATION, "plugins.tensorboard={}"]
    named = "plugins.swanlab={project = 'p', name = 'n', description = 'd', tags = ['t']}"
    fault = [plugin("fault", "Fault"), "plugins.fault.what=raise", "plugins.fault.step=4"]
    with pytest.raises(ZeroDivisionError):
        train(one_block("finetune"), "out", *settings, *fault, named, "plugins.wandb={}")
    records = list(swanlab_records("out"))
    (start,), (finish,) = (
        [getattr(r, kind) for r in records if r.HasField(kind)] for kind in ("start", "finish")
    )
    assert (start.project, start.name, start.description, start.tags) == ("p", "n", "d", ["t"])
    assert finish.state == RUN_STATE_CRASHED and "on purpose" in finish.error
    assert [r.exit.exit_code for r in wandb_records("out") if r.HasField("exit")] == [1]
    dead = {name: READERS[name]("out") for name in ("swanlab", "wandb")}
    for name in dead:  # so that only what the next start writes is read
        for path in [*Path("out", name).glob("run-*"), *Path("out", name).glob("wandb")]:
            shutil.rmtree(path)
    settings += [named, "plugins.wandb={}", "run.global_batch=2"]
    train(one_block("finetune"), "out", *settings, resume=True, allow_changes=True)
    expected = [(entry["student_step"], entry["flow_loss"]) for entry in read_log("out")[1:]]
    for name, read in READERS.items():
        losses, videos, *_ = read("out")
        assert losses == [(step, pytest.approx(loss, rel=1e-6)) for step, loss in expected], name
        assert videos == [0, 4]
    for name, (losses, _, ids, _) in dead.items():
        assert losses[2] != (3, pytest.approx(expected[2][1]))
        assert ids.isdisjoint(READERS[name]("out")[2])


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("NeverStarts", "_API_KEY was refused"),
        ("Raises", "could not log scalars"),
        ("Hangs", "no answer in 1 s"),
        ("Dies", "ended with status 1"),
    ],
)
def test_a_tracker_that_fails_or_hangs_never_stops_training(backend, message, capsys):
    attributes = {"library": "json", "backend": getattr(broken_trackers, backend)}
    logger = type("Lab", (Tracker,), attributes | {"Options": TrackerOptions})
    timeout = 1 if backend == "Hangs" else 60
    assert (
        train_on_nano(logger, "out", {"timeout": timeout}, recipe=one_block("finetune")).step == 2
    )
    assert capsys.readouterr().err.count(message) == 1


@pytest.mark.parametrize(
    ("library", "key", "value"),
    [
        *(("swanlab", "project", name) for name in ("a b", "视频", "a+b.c", "a" * 100, "a" * 101)),
        *(("swanlab", "workspace", name) for name in ("a.b", "a-b")),
        *(("swanlab", "tags", [f"{n}" for n in range(count)]) for count in (30, 31)),
        *(("wandb", "project", name) for name in ("a b", "a/b", "a:b", "a" * 128, "a" * 129)),
        *(("wandb", "tags", [tag]) for tag in ("", "a" * 64, "a" * 65)),
    ],
)
def test_check_refuses_just_what_the_library_does(cli, library, key, value):
    in_swanlab = {"project": ("project", "name"), "workspace": ("project", "workspace")}
    table, name = in_swanlab.get(key, ("experiment", key))
    own = (
        {table: {name: value}} if library == "swanlab" else {key.replace("tags", "run_tags"): value}
    )
    settings, status = import_module(library).Settings, 0
    try:
        settings(**own)
    except Exception:
        status = 2
    override = f"plugins.{library}.{key}={json.dumps(value)}"
    said = cli("check", "finetune", "--set", override, status=status).err
    assert (f"{library} refuses it" in said) == bool(status)


def test_the_log_is_right_after_a_kill_at_any_byte():
    lines = [b'{"student_step": %d, "loss": 0.5}\n' % step for step in (9, 10, 11, 12)]
    whole, saved, path = b"".join(lines), len(b"".join(lines[:2])), Path("train_log.jsonl")
    run = SimpleNamespace(is_main=True, directory=Path(), step=10, note=pytest.fail)
    for length in range(saved, len(whole) + 1):
        path.write_bytes(whole[:length])
        (log := JsonlLog()).on_start(run)
        for step in (11, 12):
            log.log_metrics(run, {"student_step": step, "loss": 0.5})
        assert path.read_bytes() == whole, length


def test_a_run_whose_log_stays_unwritten_does_not_end_well():
    Path("train_log.jsonl").symlink_to("/dev/full")
    run, log = SimpleNamespace(is_main=True, directory=Path(), note=print), JsonlLog()
    log.log_metrics(run, {"student_step": 1})
    with pytest.raises(OSError, match=r"No space.*train_log"):
        log.teardown(run, None)


def test_a_key_has_no_place_in_a_recipe(cli):
    printed = cli("check", "finetune", "--set", f"plugins.swanlab.api_key={SECRET}", status=2).err
    assert "unknown key" in printed and SECRET not in printed
