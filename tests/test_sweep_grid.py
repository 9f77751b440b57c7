"""How `sweep` reads its grid, names its runs, and treats a folder that is already there."""

import json
from pathlib import Path

import pytest

from fvtrain import UsageError
from fvtrain_plugins.sweeping import record
from fvtrain_plugins.sweeping.checks import check_trials
from fvtrain_plugins.sweeping.design import Design
from fvtrain_plugins.sweeping.grid import join_words, parse_grid
from fvtrain_plugins.sweeping.options import SweepOptions
from sample_plugins import LINE

LR = "roles.student.lr"
NO_EMA = ("--set", "plugins.ema.enabled=false", "--seeds", 2)


def design(*grid, recipe=LINE, **options):
    return Design(SweepOptions(recipe=recipe, grid=grid, **options))


def stored(*grid, **options):
    sweep, folders = design(*grid, **options).placed_in(Path("out"))
    Path("out").mkdir(exist_ok=True)
    record.write(Path("out"), sweep)
    return [folder.name for folder in folders]


@pytest.mark.parametrize(
    ("words", "values"),
    [
        (["k=1e-4,1e-3"], [1e-4, 1e-3]),
        (["k=1e-4,", "1e-3"], [1e-4, 1e-3]),
        (["k", "=", "1", ",", "2,"], [1, 2]),
        (["k = 1e-3 ,\xa00.001, 1, 1.0, true"], [1e-3, 1, True]),
        (["k=[1000,", "757],[1000]"], [[1000, 757], [1000]]),
        (["k={a=1, b=[2, 3]}, {}"], [{"a": 1, "b": [2, 3]}, {}]),
        (['k="a, b",\'c, "d"\',it\'s,""'], ["a, b", 'c, "d"', "it's", ""]),
        (['k=["],", "x"],cosine,"cosine"'], [["],", "x"], "cosine"]),
        (["k=../a b.txt,~/lr=1/c,2024-01-01"], ["../a b.txt", "~/lr=1/c", "2024-01-01"]),
    ],
)
def test_values_are_read_as_users_type_them(words, values):
    grid = parse_grid(join_words([*words, "other.key=1"]))
    assert list(grid) == ["k", "other.key"]
    assert json.dumps(list(grid["k"].values())) == json.dumps(values)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid", f"{LR}=1e-4", "1e-3"], "commas between values"),
        (["--grid", LR], "needs KEY=V1,V2"),
        (["--grid", f"{LR}="], "a value is missing"),
        (["--grid", f"{LR}=1,,2"], "a value is missing"),
        (["--grid", "roles.student.betas=[0.5,0.9],[0.9"], "[0.9 is not closed"),
        (["--grid", f"{LR}=1", "--grid", f"{LR}=2"], f"names {LR} twice"),
        (["--grid", f"{LR}=1,2", "--set", "roles.student={lr=3}"], "both by --set"),
        (["--grid", f"{LR}=1,2", "roles.student={lr=3},{}"], f"both by --grid {LR}"),
        (["--grid", "run.seed=1,2", "--seeds", 2], "not both"),
        (["--grid", "run.seed=1,x"], "whole number"),
        (["--grid", "run={seed=1},{seed=2}"], "sets run.seed"),
        (["--grid", f"{LR}=1,2", "--seeds", 501], "1,002 runs, and a sweep may have at most 1,000"),
        (["--grid", f"{LR}=1,-1"], f"the run with {LR}=-1 run.seed=0: "),
        (["--grid", "roles.student.lrr=1"], "Did you mean 'lr'?"),
        (["--grid", "plugins.jsonl.nothing=1,2"], "plugins.jsonl.nothing=1 run.seed=0"),
        (["--grid", "parallel.shard=1,2"], "(--nproc)"),
        (["--set", "checkpoint.enabled=false"], "must be true"),
        (["--grid", "plugins.ema.decay=0.5,0.9", *NO_EMA], "its values all train the same"),
        (["--grid", f"{LR}=1,2", "plugins.ema.start=1,2", *NO_EMA], "--grid plugins.ema.start: "),
        (["--nodes", 2], "goes with --slurm"),
        (["--no-eval", "--samples", 48], "--no-eval"),
        (["--samples", 48], "provides 'sampler'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(cli, arguments, cause):
    assert cause in cli("sweep", LINE, *arguments, status=2).err
    assert not list(Path().iterdir())


def test_a_key_that_matters_at_some_points_is_swept_with_one_warning(capsys):
    grid = ["plugins.ema.enabled=true,false", "plugins.ema.decay=0.5,0.9", f"{LR}=1"]
    options = SweepOptions(recipe=LINE, grid=grid, seeds=2)
    sweep = Design(options)
    assert len(check_trials(sweep.trials, sweep.placed_in(Path("out"))[1], options)) == 8
    assert capsys.readouterr().err.count("trains the same as") == 1


def test_seeds_count_up_from_the_recipes_or_come_from_the_grid():
    assert [trial.seed for trial in design(seeds=2, overrides=["run.seed=5"]).trials] == [5, 6]
    listed = design("run.seed=7,3", f"{LR}=1")
    assert [trial.recipe.values["run"]["seed"] for trial in listed.trials] == [7, 3]
    assert listed.grid == {LR: [1]}


def test_folders_are_short_safe_and_distinct_on_any_disk():
    values = ["FF", "ff", "../../x", "x", "é" * 300, "ü" * 300, "a b;$(c)\n", "y" * 99]
    texts = ",".join(json.dumps(value) for value in values)
    names = stored(f"plugins.a.text={texts}", *(f"plugins.{n * 80}.enabled=true" for n in "bcdef"))
    assert len({name.lower() for name in names}) == len(values)
    assert all(len(name) < 120 and name.isascii() and not {*name} & {*"/ ;$\n"} for name in names)
    assert [run.setting["plugins.a.text"] for run in record.read(Path("out")).runs] == values


def test_runs_keep_their_folders_when_values_and_seeds_are_added():
    first = stored(f"{LR}=1e-3", "roles.critic.lr=1")
    assert first == ["student.lr=0.001_critic.lr=1_seed=0"]
    Path("out", "student.lr=0.5_critic.lr=1_seed=0").mkdir()  # the user's own
    later = stored("roles.critic.lr=1.0", f"{LR}=0.5,0.001", seeds=2, overrides=["run.threads=1"])
    assert later[:2] == ["student.lr=0.5_critic.lr=1.0_seed=0", first[0]]
    stored("roles.critic.lr=1", f"{LR}=2")
    sweep = record.read(Path("out"))
    assert sweep.grid == {LR: [0.001, 0.5, 2], "roles.critic.lr": [1]} and len(sweep.runs) == 5


def test_another_sweep_and_foreign_files_are_refused():
    Path("mine.py").write_text("class Mine: ...")
    mine = ["plugins.mine={plugin_file='mine.py:Mine', token='hunter2'}"]
    stored(f"{LR}=1", overrides=mine)
    before = Path("out/sweep.json").read_text()
    assert "hunter2" not in before
    with pytest.raises(UsageError, match=f"another sweep, over {LR}"):
        stored("run.steps=1", overrides=mine)
    with pytest.raises(UsageError, match=r"differs in run\.steps"):
        stored(f"{LR}=1", overrides=[*mine, "run.steps=77"])
    with pytest.raises(UsageError, match="of the recipe line"):
        stored(f"{LR}=1", recipe="dmd")
    folder = design(f"{LR}=1", overrides=mine).default_folder()
    assert folder == design(f"{LR}=2,3", seeds=4, overrides=mine).default_folder()
    Path("mine.py").write_text("class Mine: edited = True")
    assert folder != design(f"{LR}=1", overrides=mine).default_folder()
    with pytest.raises(UsageError, match=r"differs in plugins\.mine\.plugin_file"):
        stored(f"{LR}=1", overrides=mine)
    assert Path("out/sweep.json").read_text() == before
    Path("out/sweep.json").rename("out/notes.txt")
    with pytest.raises(UsageError, match=r"holds notes\.txt, and no sweep"):
        stored(f"{LR}=1")


def test_from_a_sweep_takes_the_run_with_the_same_seed_and_values():
    def starts(*grid, **options):
        trials = design(*grid, overrides=["plugins.stored_weights.runs=['out']"], **options).trials
        return [Path(*t.recipe.values["plugins"]["stored_weights"]["runs"]).name for t in trials]

    names = stored(f"{LR}=1,2", seeds=2)
    with pytest.raises(UsageError, match="has not finished"):
        starts(f"{LR}=2")
    for name in names:
        Path("out", name, "checkpoint_final").mkdir(parents=True)
    assert starts(f"{LR}=2", "run.steps=1", seeds=2) == ["lr=2_seed=0", "lr=2_seed=1"]
    with pytest.raises(UsageError, match="has 2 runs with this seed"):
        starts()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "newer fvtrain"),
        ({"runs": [{"folder": "../x", "setting": {}, "seed": 0}]}, "not the name of a folder"),
        ({"runs": [{}]}, "lacks 'folder'"),
    ],
)
def test_a_damaged_record_is_refused(change, cause):
    stored()
    path = Path("out/sweep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UsageError, match=cause):
        record.read(Path("out"))
