import os

if not os.environ.get("FVTRAIN_TEST_HUB"):
    os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("FVTRAIN_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for grant in ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
        os.environ.pop(grant, None)

import gc
import tarfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from planning_worker import SharedWorker
from rank_pair import on_two_ranks as on_two_ranks
from tiny_features import save_features
from tiny_pipeline import save_image_pipeline, save_pipeline

gc.set_threshold(50_000)  # at the default of 700, collections take a seventh of the imports' time
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Or every full collection would walk all that has been imported, for a third of a second.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def pytest_runtest_setup(item):
    for target in ("gpu", "slurm", "plans", "hub"):
        if item.get_closest_marker(target) and not os.environ.get(f"FVTRAIN_TEST_{target.upper()}"):
            pytest.skip(f"make {target} runs this")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell. Other processes still flush, and test_outputs checks when."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def plan_in_a_forked_worker(monkeypatch):
    """Its own workers would import everything anew, once this process has been in a job."""
    monkeypatch.setattr("fvtrain_plugins.planning.plan.workers", SharedWorker)


@pytest.fixture
def cli(capsys):
    """Run the command in this process. It must end with `status`; return what it printed."""
    from fvtrain.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture
def videos(monkeypatch):
    """The pixels of each video that goes to the mp4 encoder, in order."""
    from fvtrain_plugins.sampling import media

    seen, encode = [], media.as_mp4
    monkeypatch.setattr(
        media, "as_mp4", lambda video, *rest: seen.append(video) or encode(video, *rest)
    )
    return seen


def _unpacked(name, folder):
    with tarfile.open(Path(__file__).with_name("released") / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(tmp_path):
    """The scratch folder, with all that was stored with release 0.1."""
    return _unpacked("stored.tar.xz", tmp_path)


@pytest.fixture
def released_0_2(tmp_path):
    return _unpacked("v0_2/stored.tar.xz", tmp_path)


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.fixture(scope="session")
def gpu_pipeline(tmp_path_factory):
    """With heads of Wan's size, so that it takes the kernels that Wan does."""
    shape = {"attention_head_dim": 128, "num_attention_heads": 1, "num_layers": 2}
    return save_pipeline(tmp_path_factory.mktemp("gpu_pipeline"), transformer=shape)


@pytest.fixture(scope="session")
def two_expert_pipeline(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("two_experts"), boundary=0.875)


@pytest.fixture(scope="session")
def image_pipeline(tmp_path_factory):
    """Call it with one of `IMAGE_KINDS`."""
    return cache(lambda kind: save_image_pipeline(tmp_path_factory.mktemp("images"), kind))


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    return save_features(tmp_path_factory.mktemp("features"))
