"""One process for the dry runs of many tests. Its first dry run takes seconds longer."""

import os
from concurrent.futures import Executor
from functools import cache
from pathlib import Path

import pytest

from processes import one_worker

_pool = cache(one_worker)


def _call_in(folder, function, arguments):
    os.chdir(folder)
    return function(*arguments)


class SharedWorker(Executor):
    def submit(self, function, *arguments):
        return _pool().submit(_call_in, Path.cwd(), function, arguments)


@pytest.fixture(autouse=True)
def plan_in_a_forked_worker(monkeypatch):
    """Imported into a test file, it takes the place of conftest's fixture."""
    monkeypatch.setattr("fvtrain_plugins.planning.plan.workers", SharedWorker)
