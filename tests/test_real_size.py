"""The recipes under `wan/`, as far as they can be checked with no weights and no GPU."""

import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from fvtrain import load_plugins, load_recipe, shipped_recipes
from fvtrain.recipe import walk
from fvtrain_plugins.commands.recipes import heading
from fvtrain_plugins.performance.devices import DEVICES
from fvtrain_plugins.performance.plan import Planner
from processes import CONTEXT

REAL_SIZE = [name for name in shipped_recipes() if name.startswith("wan/")]


@pytest.mark.parametrize("name", REAL_SIZE)
def test_it_uses_the_same_methods_as_its_small_twin(name):
    data = {"nano", "nano_videos", "parquet", "before_after", "validation", "collapse_watch"}
    twin = re.sub(r"^wan/|_14b$|_\dgpu$|(?<=finetune)_lora$", "", name)
    real, small = (load_plugins(load_recipe(each)).keys() - data for each in (name, twin))
    assert real == small | ({"lora"} if name.endswith("_lora") else set())


@pytest.mark.parametrize("name", REAL_SIZE)
def test_it_names_no_file_but_the_users_own_videos(name):
    values = [value for _, value in walk(load_recipe(name).values) if isinstance(value, str)]
    assert {value for value in values if "../" in value} <= {"../../data/latents"}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_SIZE)
def test_its_planned_peak_fits_the_gpus_that_it_names(name):
    gpus, kind = re.search(r"For (\d+) (\w+?)s?\.", heading(shipped_recipes()[name])).groups()
    planner = Planner(load_recipe(name), int(gpus), DEVICES[kind])
    assert planner.layout == []
    assert planner.outline.services["family"].latent_shape == (16, 21, 60, 104)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        needed = planner.needed_gib(pool)
    print(f"{name}: {needed:.1f} GiB")
    assert 10 < needed <= DEVICES[kind].gib
