"""`plan` infers work that repeats, unless an outside plugin is selected. That is the oracle."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fvtrain import load_recipe
from fvtrain_plugins.planning.dry_run import dry_run
from fvtrain_plugins.planning.fake_step import measure_step
from fvtrain_plugins.planning.fakes import Replay, fake_tensors
from fvtrain_plugins.planning.meter import Meter
from fvtrain_plugins.planning.model_calls import skip_repeated_calls
from fvtrain_plugins.planning.progress import plan_progress
from helpers import quick
from planning_worker import SharedWorker
from shallow import one_block, shallow

OUTSIDE = """
import torch
from fvtrain import hookimpl

class Idle:
    pass

class Late:
    calls = 0

    @hookimpl
    def student_loss(self):
        self.calls += 1
        if self.calls == 2:
            torch.empty(2**30, dtype=torch.uint8)
"""


def outside(name):
    Path("outside.py").write_text(OUTSIDE)
    return f"plugins.outside.plugin_file={Path('outside.py').resolve()}:{name}"


def step_figures(name, world, exit_step, *overrides):
    recipe = load_recipe(name, quick(*overrides))
    return SharedWorker().submit(measure_step, recipe, world, {}, exit_step, True, True).result()


class Layer(nn.Linear):
    """Counts its calls, has a workspace, and leaves its result in its argument."""

    calls = 0

    def forward(self, x, cache, copies=1):
        self.calls += 1
        y = super().forward(torch.cat([x, *cache.history] * copies))
        cache.latest = y, y[:1].t(), x
        return y.sum(0)


class History:
    def __init__(self, *history):
        self.history, self.latest = list(history), None


def test_only_a_call_that_is_the_same_in_all_is_skipped_and_it_leaves_the_same():
    def layout(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()

    def calls(skipping):
        seen, skipped = [], []
        with fake_tensors() as mode, Meter(Replay(mode)).watching() as meter, torch.no_grad():
            layer = Layer(8, 8)
            if skipping:
                skip_repeated_calls([layer], meter)

            def call(rows=4, history=(), **options):
                x, cache = torch.empty(rows, 8), History(*(torch.empty(n, 8) for n in history))
                start, calls_before = meter.mark(), layer.calls
                result = layer(x, cache, **options)
                y, view, given = cache.latest
                assert given is x and view.untyped_storage() is y.untyped_storage()
                figures = meter.flops, meter.live, meter.peak_since(start)
                seen.append((*figures, *map(layout, (result, y, view))))
                skipped.append(layer.calls == calls_before)

            for change in [{}, {"rows": 5}, {"history": [2]}, {"history": [3]}, {"copies": 2}] * 2:
                call(**change)
            with torch.enable_grad():
                call()
            with torch.autocast("cpu"):
                call()
            kept = []
            layer.register_forward_hook(lambda *_: kept.append(torch.empty(3)))
            call()
            call()
        return seen, skipped

    seen, skipped = calls(skipping=True)
    assert seen == calls(skipping=False)[0]
    assert skipped == [False] * 5 + [True] * 5 + [False] * 4


ONE_UPDATE = ("run.critic_updates=1", "plugins.wan.frames=4")
CASES = {
    "self_forcing_dmd": (2, "roles.student.keep_gathered=true", *ONE_UPDATE),
    "predictor_v4_joint": (1, *ONE_UPDATE),
    "dmd_vsa": (1, "run.critic_updates=1"),
    "long_tuning": (1, "run.critic_updates=1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_skipped_calls_change_no_figure_anywhere_in_the_step(name):
    world, *overrides = CASES[name]
    case = shallow(name) if "predictor" in name else one_block(name), world, 1, *overrides
    assert step_figures(*case) == step_figures(*case, outside("Idle"))


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2])
def test_an_inferred_second_micro_batch_is_as_a_real_one(world):
    def peak(figures):
        peaks = {key[1]: size for key, size in figures.items() if key[0] == "peak"}
        return max(size for place, size in peaks.items() if "micro_batch" in place.path)

    def flops(figures):
        return {key: count for key, count in figures.items() if key[0] == "flops"}

    muon = "plugins.muon={}", "roles.student.optimizer=muon"  # FLOPs outside the micro-batches
    case = shallow("finetune"), world, 0, "run.micro_batch=1", "plugins.wan.frames=1", *muon
    inferred, real = step_figures(*case), step_figures(*case, outside("Idle"))
    assert len(inferred) < len(real)  # it has met fewer regions
    assert flops(inferred) == flops(real)
    assert peak(inferred) == pytest.approx(peak(real), rel=1e-3)
    assert peak(step_figures(*case, f"run.global_batch={world}")) < 0.99 * peak(real)


@pytest.mark.slow
def test_what_an_outside_plugin_does_only_in_the_second_micro_batch_is_seen():
    figures = step_figures(one_block("finetune"), 1, 0, "run.micro_batch=1", outside("Late"))
    assert max(size for key, size in figures.items() if key[0] == "peak") > 2**30


class Recording(SharedWorker):
    def __init__(self):
        self.exits = []

    def submit(self, function, *arguments):
        self.exits.append(arguments[3])
        return super().submit(function, *arguments)


GAN = ("plugins.gan={layers=[7], channels=16}", "plugins.prompts.enabled=false")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "runs_at_the_worst_exit"), [((), 1), ((*GAN, "plugins.nano_videos={}"), 2)]
)
def test_a_teacher_is_measured_at_the_cheapest_exit_unless_it_passes_gradient(
    overrides, runs_at_the_worst_exit
):
    def planned(pool, *more):
        deep = "plugins.wan.roles.teacher.model=fvtrain_plugins:nano/weights"
        settings = quick(deep, "run.critic_updates=1", *overrides, *more)
        return dry_run(load_recipe(one_block("dmd"), settings), 1, pool)

    pool = Recording()
    assert planned(pool) == planned(SharedWorker(), outside("Idle"))
    assert pool.exits.count(max(pool.exits)) == runs_at_the_worst_exit


@pytest.mark.slow
def test_progress_stays_out_of_the_json(cli):
    printed = cli("plan", one_block("finetune"), "--gpus", 1, "--memory", 1, "--json")
    assert json.loads(printed.out)["tflop_per_video"]
    assert printed.err.splitlines()[:2] == ["measuring a step", "trying remedy 1"]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with plan_progress(shown=True) as progress:
        progress("measuring a step", 0, 5)
        progress("measuring a step", 2, 5)
    printed = capsys.readouterr()
    assert not printed.out and "measuring a step" in printed.err and "2/5" in printed.err
