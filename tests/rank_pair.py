"""A two-rank job that runs one function after another, as a new job costs a second to warm up."""

import gc
import os
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from processes import CONTEXT, job_environment


def _serve(environment, pipe):
    gc.freeze()
    os.environ.update(environment)
    while task := pipe.recv():
        folder, function, arguments, options = task
        os.chdir(folder)
        try:
            function(*arguments, **options)
        except BaseException:
            pipe.send(traceback.format_exc())
            raise
        pipe.send(None)


class RankPair:
    def __init__(self):
        self.ranks = {}  # each process, by the pipe to it

    def __call__(self, function, *arguments, **options):
        """Call `function` on both ranks, in the current folder. A failure ends the job."""
        if not self.ranks:
            self._start()
        waiting = set(self.ranks)
        try:
            for pipe in waiting:
                pipe.send((Path.cwd(), function, arguments, options))
            while waiting:
                ready = wait(waiting, timeout=600)
                assert ready, "the ranks hang"
                for pipe in ready:
                    error = pipe.recv()
                    assert error is None, error
                waiting -= set(ready)
        except BaseException:
            for rank in self.ranks.values():
                rank.kill()
            self.ranks = {}
            raise

    def _start(self):
        job = job_environment(2)
        for rank in ("0", "1"):
            pipe, other_end = CONTEXT.Pipe()
            self.ranks[pipe] = CONTEXT.Process(
                target=_serve, args=(job | {"RANK": rank}, other_end)
            )
            self.ranks[pipe].start()
            other_end.close()

    def close(self):
        for pipe in self.ranks:
            pipe.send(None)
        for rank in self.ranks.values():
            rank.join(60)
            rank.kill()


@pytest.fixture(scope="session")
def on_two_ranks():
    pair = RankPair()
    yield pair
    pair.close()
