"""Runs functions in other processes, forked from a server that has done the slow imports."""

import gc
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

# Only installed modules: the server does not see this folder, and passes over what it cannot find.
SLOW_IMPORTS = [
    *(
        "fvtrain.training.loop",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "pytest",
    ),
    *("diffusers.pipelines.wan.pipeline_wan_i2v", "diffusers.pipelines.wan.pipeline_wan"),
    *(entry.module for entry in entry_points(group="fvtrain.plugins")),
    *(entry.module for entry in entry_points(group="fvtrain.commands")),
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(SLOW_IMPORTS)


def one_worker():
    return ProcessPoolExecutor(1, CONTEXT, initializer=gc.freeze)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def job_environment(world):
    return {"WORLD_SIZE": str(world), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def _enter(environment, function, arguments):
    gc.freeze()
    os.environ.update(environment)
    with Path(f"rank_{environment['RANK']}.err").open("w") as log:
        os.dup2(log.fileno(), 2)
    function(*arguments)


def start(world, function, *arguments):
    job = job_environment(world)
    ranks = [
        CONTEXT.Process(target=_enter, args=(job | {"RANK": str(rank)}, function, arguments))
        for rank in range(world)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def finish(ranks):
    """Each rank's exit status and standard error."""
    for rank in ranks:
        rank.join(600)
        rank.kill()
    return [rank.exitcode for rank in ranks], [
        Path(f"rank_{n}.err").read_text() for n in range(len(ranks))
    ]


def on_ranks(world, function, *arguments):
    codes, errors = finish(start(world, function, *arguments))
    assert codes == [0] * world, "\n".join(errors)


def command(*arguments):
    from fvtrain.cli import main

    raise SystemExit(main([str(argument) for argument in arguments]))
