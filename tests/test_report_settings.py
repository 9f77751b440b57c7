"""`report` by setting: means over seeds, training cost, bands, and the CSV and LaTeX tables."""

import csv
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fvtrain_plugins.evaluation import eval_records
from fvtrain_plugins.report.bands import joined
from fvtrain_plugins.report.chart import thinned
from fvtrain_plugins.report.training_cost import NAMES
from helpers import read_log, train
from made_data import SMALL_STEP
from made_runs import make_run, make_sweep
from shallow import one_block

COUNTS = ("n", "runs", "diverged", "failed", "unfinished", "unscored")


def table(cli, *paths, schedules=("F", "")):
    cli("report", *paths, "--csv", "t.csv", "--latex", "t.tex", "--output", "t.html")
    with Path("t.csv").open(newline="", encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["schedule"] in schedules]


def cells(rows, *names):
    return [[row[name] for name in names] for row in rows]


def keys_of(rows):
    return list(rows[0])[: list(rows[0]).index("schedule")]


def test_a_sweep_has_a_row_for_each_setting_and_a_column_for_each_key(cli):
    errors, constants = [0.1, 1 / 3, 0.7], {f"key{number}": number for number in range(12)}
    make_sweep({1e-5: errors, 0.001: [0.5]}, constants=constants)
    first, second, single, _ = rows = table(cli, "sweep", schedules=("F", "FF"))
    assert keys_of(rows) == ["lr", *constants]
    assert cells([first, single], "lr", "step", "n") == [["1e-05", "10", "3"], ["0.001", "10", "1"]]
    assert float(first["error_mean"]) == pytest.approx(np.mean(errors), rel=1e-15)
    assert float(first["error_std"]) == pytest.approx(np.std(errors, ddof=1), rel=1e-15)
    assert float(second["error_mean"]) == -float(first["error_mean"])
    assert cells([first, single], "train_tflop_mean", "train_tflop_std") == [
        ["20.0", "10.0"],
        ["10.0", ""],
    ]
    assert single["error_std"] == ""
    lines = Path("t.tex").read_text().splitlines()
    assert lines[7].startswith(r"$1 \times 10^{-5}$ & $0$ &")
    assert lines[7].endswith(r"F & $10$ & 3 of 3 & $0.3778 \pm 0.3$ & $1 \pm 0$ & $20 \pm 10$ \\")
    assert lines[9].endswith(r"F & $10$ & 1 of 1 & $0.5$ & $1$ & $10$ \\")
    html = Path("t.html").read_text()
    assert ">0.3778 ± 0.3<" in html and ">key11<" in html and html.count('class="band"') == 2
    assert table(cli, *sorted(Path("sweep").iterdir())) == [first, single]


def test_runs_with_no_scores_are_counted_and_enter_no_mean(cli):
    others = ["not started", "diverged", "failed", "unfinished", "unscored"]
    make_sweep({1: [*others, 0.25], 2: ["diverged"] * 2, 3: ["not started"], 4: [0.5, math.nan]})
    rows = table(cli, "sweep")
    assert cells(rows, "lr", *COUNTS, "error_mean", "train_tflop_mean") == [
        ["1", "1", "6", "1", "1", "2", "1", "0.25", "60.0"],
        ["2", "0", "2", "2", "0", "0", "0", "", ""],
        ["3", "0", "1", "0", "0", "1", "0", "", ""],
        ["4", "2", "2", "0", "0", "0", "0", "nan", "15.0"],
    ]
    for name in ("t.tex", "t.html"):
        assert "1 diverged, 1 failed, 2 unfinished, 1 unscored" in Path(name).read_text()
    assert "0_1 has diverged: for a reason" in Path("t.html").read_text()


def test_scores_of_other_steps_or_options_get_their_own_rows_and_costs(cli):
    make_run("runs/a", 0, 1.0)
    make_run("runs/b", 1, 3.0, options={"seed": 5, "samples": 48})
    make_run("runs/c", 2, 5.0, step=4)
    make_run("runs/d", 3, 7.0, options={"raw": True})
    assert cells(table(cli, "runs"), "step", "scored_with", "error_mean", "train_tflop_mean") == [
        ["10", "", "2.0", "15.0"],
        ["4", "", "5.0", "12.0"],
        ["10", "raw True", "7.0", "40.0"],
    ]
    assert "2 of 4 & 2 scored otherwise" in Path("t.tex").read_text()


def own_plugin(file):
    return f"plugins.own={{plugin_file='{file}', plugin_sha256='1'}}"


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ("plugins.wandb.name='b'", []),
        ("run.log_every=3", []),
        ("checkpoint.every=3", []),
        (own_plugin("/elsewhere/own.py:A"), []),
        (own_plugin("/own.py:B"), ["plugins.own.plugin_file"]),
        ("plugins.dmd.guidance=3", ["plugins.dmd.guidance"]),
        ("plugins.scores.dino_size=56", ["plugins.scores.dino_size"]),
    ],
)
def test_any_runs_group_unless_a_key_can_change_the_result(cli, change, keys):
    make_run("runs/a", 0, 1.0, own_plugin("/own.py:A"))
    make_run("runs/deeper/b", 1, 2.0, own_plugin("/own.py:A"), change)
    rows = table(cli, "runs")
    assert keys_of(rows) == keys and cells(rows, "n") == ([["1"], ["1"]] if keys else [["2"]])
    assert table(cli, "runs/a", "runs/deeper/b", "runs") == rows


def test_trusting_a_runs_own_plugin_is_no_other_way_to_score(cli):
    for seed, file in enumerate(['"/a/own.py:A"', "own.py:A", "other.py:A"]):
        options = {"set": [f"plugins.own.plugin_file={file}"]}
        make_run(f"runs/{seed}", seed, 1.0, own_plugin("/own.py:A"), options=options)
    assert cells(table(cli, "runs"), "folders") == [["0; 1"], ["2"]]


def test_a_copy_of_a_run_is_no_second_seed(cli):
    make_run("a", 0, 1.0)
    shutil.copytree("a", "b")
    assert cells(table(cli, "a", "b"), "n", "error_std", "folders") == [
        ["1", "", "a"],
        ["1", "", "b"],
    ]


def test_a_sweeps_run_that_was_changed_by_hand_stands_apart(cli):
    make_sweep({1: [1.0, 2.0], 2: [1.0, 2.0]})
    shutil.rmtree("sweep/0_1")
    make_run("sweep/0_1", 1, 2.0, "follows_the_grid=0", "run.steps=20")
    rows = table(cli, "sweep")
    assert cells(rows, *keys_of(rows), "n") == [
        ["1", "10", "1"],
        ["1", "20", "1"],
        ["2", "10", "2"],
    ]


def test_seeds_that_start_from_an_earlier_sweeps_seeds_are_one_setting(cli):
    make_sweep({1: ["not started"] * 2})
    for seed in range(2):
        make_run(f"sweep/0_{seed}", seed, 1.0, f"plugins.stored_weights.runs=['/old/{seed}']")
    assert cells(rows := table(cli, "sweep"), "n") == [["2"]] and keys_of(rows) == ["lr"]


def test_a_spreadsheet_runs_no_text_and_keeps_numbers(cli):
    risky = ["=1+1", "+1", "-FFF", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    plain = ["F--F", 'a,"b"\nc', "café", -0.5]
    make_sweep({value: [1.0] for value in risky + plain}, key="=key")
    rows = table(cli, "sweep", schedules=["FF"])
    assert [row["'=key"] for row in rows] == ["'" + text for text in risky] + [*map(str, plain)]
    assert rows[0]["error_mean"] == "-1.0"
    assert Path("t.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_latex_prints_text_as_it_is(cli):
    make_sweep({"[a] & 5% #1 $x_{y}^~\\input\n\nF--F <|>": [1.0]}, key="a_b")
    table(cli, "sweep")
    header, _, row = Path("t.tex").read_text().splitlines()[5:8]
    assert header.startswith(r"a\_b & schedule &")
    assert row.startswith(
        r"{[}a{]} \& 5\% \#1 \$x\_\{y\}\textasciicircum{}\textasciitilde{}\textbackslash{}input  "
        r"F-{}-F \textless{}\textbar{}\textgreater{} & F &"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--csv", "mine.csv"], "another --csv"),
        (["--csv", "new/t.csv", "--latex", "mine.csv"], "another --latex"),
        (["--csv", "sweep"], "both name"),
        (["--csv", "sweep/0_0"], "another --csv"),
        (["--csv", "t", "--latex", "./t"], "both name"),
        (["--csv", "t.csv", "--latex", "mine.csv/t.tex"], "cannot create the folder"),
        (["sweep/0_0/eval"], "holds no runs"),
    ],
)
def test_a_bad_path_is_refused_and_nothing_is_written(cli, arguments, cause):
    make_sweep({1: [1.0]})
    Path("mine.csv").write_text("schedule,step\n")
    before = set(Path().rglob("*"))
    assert cause in cli("report", "sweep", *arguments, status=2).err
    assert set(Path().rglob("*")) == before and Path("mine.csv").read_text() == "schedule,step\n"


def test_a_band_ends_with_the_shortest_run_and_longer_ones_go_on_alone():
    short, sparse = [(n, 0.0) for n in range(1, 6)], [(1, 3.0), (4, 12.0), (7, 21.0)]
    mean, band = joined([short, sparse, [(n, 3.0) for n in range(1, 6)]])
    assert mean == [(1, 2), (4, 5), (5, 6)]
    assert band == ([(1, 0), (4, 0), (5, 0)], [(1, 3), (4, 12), (5, 15)], [[(5, 15), (7, 21)]])


def test_thinning_gives_equal_curves_of_unequal_length_no_band():
    curves = [thinned([(n, 2.0 * n) for n in range(1, end)], 20) for end in (300, 5000)]
    mean, band = joined(curves)
    assert max(map(len, curves)) <= 20 and (mean[0][0], mean[-1][0]) == (1, 299)
    for line in (mean, band.low, band.high):
        assert [value for _, value in line] == pytest.approx([2 * step for step, _ in mean])


@pytest.mark.parametrize(("steps", "estimated"), [(range(1, 11), ""), ((1, 10), " ".join(NAMES))])
def test_an_older_log_gives_the_cost_from_its_steps(cli, steps, estimated):
    entry = {"step_time_s": 0.5, "perf/estimated_tflops_per_gpu": 6.0}
    make_run("a", 0, 1.0, log=[entry | {"student_step": step} for step in steps])
    names = "train_tflop_mean", "train_seconds_mean", "estimated"
    assert cells(table(cli, "a"), *names) == [["30.0", "5.0", estimated]]


def test_the_time_of_each_job_counts_with_its_devices(cli):
    def entry(step, *job):
        names = ("perf/job/steps", "perf/job/seconds", "perf/job/devices")
        return {"student_step": step} | dict(zip(names, job, strict=True))

    make_run("a", 0, 1.0, log=[entry(1, 1, 900, 2), entry(4, 4, 3600, 2), entry(10, 6, 1800, 8)])
    names = "train_seconds_mean", "device_hours_mean", "estimated"
    assert cells(table(cli, "a"), *names) == [["5400.0", "6.0", ""]]


@pytest.mark.slow
def test_the_cost_is_exact_with_a_sparse_log_and_after_a_resume(cli):
    common = [SMALL_STEP, "run.steps=6", "plugins.before_after.enabled=false"]
    train(one_block("dmd"), "dense", *common, "run.log_every=1", "plugins.watchdog.timeout=900")
    train(one_block("dmd"), "sparse", *common, "run.log_every=100", stop_after=3)
    cli("resume", "sparse")
    log = [json.loads(line) for line in Path("dense/train_log.jsonl").read_text().splitlines()]
    tflops = [entry["perf/estimated_tflops_per_gpu"] * entry["step_time_s"] for entry in log]
    assert len(read_log("sparse")) == 2 and max(tflops) > 1.01 * min(tflops)
    dense, sparse = rows = table(cli, "dense", "sparse")
    assert keys_of(rows) == [] and cells(rows, "unscored", "step") == [["1", "6"]] * 2
    assert float(sparse["train_tflop_mean"]) == pytest.approx(sum(tflops), rel=1e-9)
    assert cells(rows, "estimated") == [[""], ["train_seconds device_hours"]]  # of steps 2 and 3
    assert float(dense["train_seconds_mean"]) == pytest.approx(sum(e["step_time_s"] for e in log))
    Path("dense/eval").mkdir()
    eval_records.store(Path("dense/eval"), 2, {}, {}, {"F": {"error": 1.0}})
    assert float(table(cli, "dense")[0]["train_tflop_mean"]) == pytest.approx(sum(tflops[:2]))


@pytest.mark.slow
def test_a_report_does_not_import_torch():
    make_sweep({1: [1.0, 2.0]})
    program = "from fvtrain_plugins.commands.report import main; main(['sweep', '--csv', 't.csv'])"
    program += "; import json, sys; print(json.dumps([*sys.modules]))"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "torch" not in json.loads(printed.splitlines()[-1])
