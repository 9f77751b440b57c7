"""`plugins.prompts.cache` holds what a rank will draw, and `plan` counts it."""

import json
import os
from pathlib import Path

import pytest

from fvtrain import Batch, load_recipe
from fvtrain_plugins.performance.devices import DEVICES
from fvtrain_plugins.planning import plan
from fvtrain_plugins.planning.dry_run import Cost
from helpers import assert_same_run, train
from processes import on_ranks
from shallow import one_block

PROMPTS = [f"a red disc moving left {number}" for number in range(500)]
OWN_FILE = ["plugins.prompts.path=prompts.txt", "run={steps=2, global_batch=2, critic_updates=1}"]
CACHED = [*OWN_FILE, "plugins.prompts.cache=true"]


@pytest.fixture(autouse=True)
def prompt_file(in_scratch_folder):
    Path("prompts.txt").write_text("\n".join(PROMPTS))


def note_cached_and_drawn(recipe):
    run = train(recipe, "out", *CACHED, "checkpoint.enabled=false")
    cached = sorted(run.services["data"].cached)
    batches = (batch for step in (1, 2) for update in run.batches(step) for batch in update)
    drawn = sorted(prompt for batch in batches for prompt in batch.data["prompts"])
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps([cached, drawn]))


@pytest.mark.slow
def test_each_rank_encodes_only_what_it_draws():
    on_ranks(2, note_cached_and_drawn, one_block("dmd"))
    (first, drawn), (second, other) = (json.loads(Path(f"{n}.json").read_text()) for n in (0, 1))
    assert first == drawn and second == other and len({*first, *second}) == 8


@pytest.mark.slow
def test_it_changes_no_result_even_if_it_comes_with_a_resume():
    train(one_block("dmd"), "plain", *OWN_FILE)
    train(one_block("dmd"), "cached", *OWN_FILE, stop_after=1)
    run = train(one_block("dmd"), "cached", *CACHED, resume=True)
    assert_same_run("plain", "cached")
    beyond = Batch(run, 9, 0, range(2)).data
    assert beyond["text"].equal(run.services["codec"].encode_text(beyond["prompts"]))


@pytest.mark.parametrize(
    ("lines", "prompts", "tokens"), [(0, 800, 150), (10, 10, 101), (3000, 800, 101)]
)
def test_plan_counts_it_for_the_real_main_job(monkeypatch, lines, prompts, tokens):
    Path("real.txt").write_text("\n".join(f"{number:0300}" for number in range(lines)))
    path = [f"plugins.prompts.path={'real' if lines else 'absent'}.txt"]
    monkeypatch.setattr(plan, "dry_run", lambda *_, **__: Cost(flops=1, peak=0, state={}))

    def host_gib(*overrides):
        recipe = load_recipe("wan/predictor_v4_joint", [*path, *overrides])
        return plan.Planner(recipe, 64, DEVICES["H100"]).report(0.4)["host_gib"]

    added = host_gib("plugins.prompts.cache=true") - host_gib()
    assert added == pytest.approx(1.1 * prompts * tokens * 4096 * 4 / 2**30)
