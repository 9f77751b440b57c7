"""Each small recipe's unbroken run, which the tests of resuming and of layouts compare with."""

import os

import pytest
from filelock import FileLock

import fvtrain
from helpers import MAIN, plugin, train
from shallow import one_block, shallow

# It takes two critic updates to batch or reuse a rollout. These recipes test that, on two blocks.
CRITIC_UPDATES = {MAIN: 2, "self_forcing_dmd": 2}


def job(recipe):
    """The recipe and its overrides. The EMA starts, and the 24 captions run out, on the way."""
    path = shallow(recipe) if recipe in CRITIC_UPDATES else one_block(recipe)
    settings = ["run.steps=4", "run.global_batch=7", "plugins.ema.start=2"]
    if fvtrain.load_recipe(path).values["run"].get("critic_updates"):
        settings.append(f"run={{global_batch=5, critic_updates={CRITIC_UPDATES.get(recipe, 1)}}}")
    if recipe == "self_forcing_dmd":
        settings.append("plugins.rollout.reuse=2")
    return path, [*settings, plugin("extra", "Stateful")]


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """Call it with a recipe for its run folder. One worker trains that, and all of them read it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def folder_of(recipe):
        folder = root / f"unbroken_{recipe}"
        with FileLock(f"{folder}.lock"):
            if not (folder / "checkpoint_final").exists():
                path, settings = job(recipe)
                train(path, folder, *settings)
        return folder

    return folder_of
