"""Claiming, locking and writing. `test_interruptions.py` takes every command through them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from filelock import FileLock

import fvtrain.system.outputs as outputs
from fvtrain import RunError, UsageError, write_file, writing
from fvtrain.system.outputs import claimed, writing_folder, writing_new
from fvtrain.system.signals import Stopped, interrupting
from processes import CONTEXT


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def test_a_file_is_replaced_whole_or_not_at_all():
    write_file(Path("a"), "old")
    with pytest.raises(Stopped) as stop, interrupting(), writing(Path("a")) as draft:
        draft.write_text("new")
        signal.raise_signal(signal.SIGTERM)
    assert (stop.value.status, names(), Path("a").read_text()) == (143, ["a"], "old")


def test_a_file_is_on_the_disk_before_it_has_its_name(monkeypatch):
    flushes = []
    monkeypatch.setattr(
        os, "fsync", lambda file: flushes.append((os.fstat(file).st_ino, Path("a").exists()))
    )
    write_file(Path("a"), "text")
    assert flushes == [(Path("a").stat().st_ino, False), (Path().stat().st_ino, True)]


def test_the_longest_name_can_be_written():
    write_file(Path("é" * 127), "text")
    assert names() == ["é" * 127]


def add_files(folder, job):
    for number in range(40):
        with writing_new(folder / str(name) for name in count()) as (_, draft):
            draft.write_text(f"{job} {number}")
        with writing(folder / "total") as draft:
            draft.write_text(str(int((folder / "total").read_text()) + 1))


def test_jobs_in_one_folder_lose_nothing(tmp_path):
    write_file(tmp_path / "total", "0")
    jobs = [CONTEXT.Process(target=add_files, args=(tmp_path, job)) for job in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    contents = {path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"120", *(f"{job} {number}" for job in range(3) for number in range(40))}


def test_a_claimed_folder_takes_no_second_command():
    with claimed(Path("out")), pytest.raises(UsageError, match="another fvtrain command"):
        claimed(Path("out")).__enter__()
    assert names("out") == []


def test_a_folder_is_filled_whole_or_not_at_all_and_only_once():
    with pytest.raises(ZeroDivisionError), writing_folder(Path("out")) as draft:
        (draft / "a").write_text(str(1 / 0))
    assert names() == []
    with writing_folder(Path("out")) as draft:
        (draft / "a").write_text("text")
    with pytest.raises(UsageError, match="not empty"):
        writing_folder(Path("out")).__enter__()
    assert names("out") == ["a"]


def test_no_write_waits_for_ever_on_a_suspended_job(monkeypatch):
    for name in ("WRITE_SECONDS", "APPEND_SECONDS"):
        monkeypatch.setattr(outputs, name, 0)
    with FileLock(".a.lock"), ThreadPoolExecutor(1) as other_job:
        other_job.submit(outputs.append_file, Path("a"), b"line").result()
        with pytest.raises(RunError, match="for too long"):
            other_job.submit(write_file, Path("a"), "text").result()
    assert Path("a").read_text() == "line"
