"""Runs a test's body on the simulated GPU, in a fork of a process that has done the imports."""

import gc
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, wraps
from importlib import import_module
from io import StringIO
from pathlib import Path

import pytest
import torch

import simulated_gpu
from fvtrain.cli import main
from processes import SLOW_IMPORTS, job_environment
from shallow import one_block, shallow

FORK = multiprocessing.get_context("fork")


def on_simulated_gpu(test):
    """The test's arguments must be picklable."""

    @pytest.mark.simulated_gpu
    @pytest.mark.slow
    @wraps(test)
    def outside(**arguments):
        try:
            simulated_gpu.build()
        except simulated_gpu.Unavailable as reason:
            pytest.skip(f"no simulated GPU: {reason}")
        job = _server().submit(_serve, test.__module__, test.__name__, arguments, Path.cwd())
        if failure := job.result():
            pytest.fail(failure, pytrace=False)

    return outside


def on_any_gpu(test):
    """On the real one under `make gpu`, and else on the simulated one."""
    return pytest.mark.gpu(test) if os.environ.get("FVTRAIN_TEST_GPU") else on_simulated_gpu(test)


def take_the_last_gpu():
    os.environ["LOCAL_RANK"] = str(torch.cuda.device_count() - 1)


@cache
def _server():
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, initializer=simulated_gpu.start)


def _serve(module, name, arguments, folder):
    if module not in sys.modules:
        for each in SLOW_IMPORTS:
            import_module(each)
        shallow("finetune")
        one_block("finetune")
        gc.freeze()
    os.chdir(folder)
    test = getattr(import_module(module), name).__wrapped__
    return in_forks([{}], lambda: test(**arguments))


def in_forks(environments, work):
    """What `work` printed, if it fails in any of the processes, one for each environment."""

    def child(log, environment):
        os.environ.update(environment)
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            sys.exit(1)

    logs = [Path(f"fork_{os.getpid()}_{n}.log").resolve() for n in range(len(environments))]
    children = [
        FORK.Process(target=child, args=pair) for pair in zip(logs, environments, strict=True)
    ]
    for each in children:
        each.start()
    for each in children:
        each.join(300)
        each.kill()
    if any(each.exitcode != 0 for each in children):
        return "\n".join([str(children), *(log.read_text()[-6000:] for log in logs)])
    return None


def on_both_gpus(work):
    """As the two ranks of a job. Call it before this process has computed any gradient."""
    job = job_environment(2)
    failure = in_forks([job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"], work)
    assert failure is None, failure


def run_command(*arguments, status=0):
    """The `cli` fixture's counterpart, which returns standard output and error together."""
    with redirect_stdout(StringIO()) as said, redirect_stderr(said):
        returned = main([str(argument) for argument in arguments])
    assert returned == status, said.getvalue()
    return said.getvalue()
