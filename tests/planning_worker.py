"""One process for the dry runs of many tests. Its first dry run takes seconds longer."""

import os
from concurrent.futures import Executor
from functools import cache
from pathlib import Path

from processes import one_worker

_pool = cache(one_worker)


def _call_in(folder, function, arguments):
    os.chdir(folder)
    return function(*arguments)


class SharedWorker(Executor):
    def submit(self, function, *arguments):
        return _pool().submit(_call_in, Path.cwd(), function, arguments)
