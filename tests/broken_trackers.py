"""Tracker back ends that misbehave."""

import os
import time


class Sound:
    def __init__(self, folder, run_id, step, config, options):
        self.folder = folder

    def scalars(self, step, values):
        pass

    def finish(self, error):
        (self.folder / "ended").write_text(str(error))


class NeverStarts(Sound):
    def __init__(self, *_):
        raise ConnectionError(f"the key {os.environ['LAB_API_KEY']} was refused")


class Raises(Sound):
    def scalars(self, step, values):
        raise ConnectionError("no route")


class Hangs(Sound):
    def scalars(self, step, values):
        time.sleep(600)


class Dies(Sound):
    def scalars(self, step, values):
        os._exit(1)
