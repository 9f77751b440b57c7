"""The recipes under `wan/`, as far as they can be checked with no weights and no GPU."""

import re
from concurrent.futures import ProcessPoolExecutor

import pytest

from fvtrain import load_plugins, load_recipe
from fvtrain.recipe import walk
from processes import CONTEXT
from write_plans import REAL_SIZE, digest_of, planner_of, rows_on_page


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


def figures_of(name):
    """The peak and the need that docs/plans.md gives."""
    return [float(cell) for cell in rows_on_page()[name].split("|")[3:5]]


@pytest.mark.parametrize("name", REAL_SIZE)
def test_its_plan_is_current_and_fits_the_gpus_that_it_names(name):
    assert digest_of(name) in rows_on_page().get(name, ""), "run make plans"
    planner = planner_of(name)
    assert planner.layout == []
    assert planner.outline.services["family"].latent_shape == (16, 21, 60, 104)
    assert figures_of(name)[1] <= planner.device.gib


# Planning them all takes ten minutes of a core. These have the least room, for their methods.
TIGHTEST = ("wan/finetune_lora", "wan/dmd_14b", "wan/predictor_v4_joint_1gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in TIGHTEST else pytest.mark.plans) for name in REAL_SIZE],
)
def test_planned_again_its_peak_is_the_same_and_fits(name):
    planner = planner_of(name)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        needed = planner.needed_gib(pool)
    assert needed <= planner.device.gib
    assert needed == pytest.approx(figures_of(name)[1], rel=0.02), "run write_plans.py"
