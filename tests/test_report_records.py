"""What `report` reads and replaces, and the records that `eval` and a run's ending leave for it."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fvtrain import RunError
from fvtrain_plugins.evaluation import closing, eval_records
from fvtrain_plugins.report.runs import read_runs
from helpers import train
from made_data import shorten_judge
from shallow import shallow

ROWS = {"F": {"error": 0.25, "tflop": 1.0}}
FIRST_RELEASE = '<!doctype html><html lang="en"><title>a</title><h1>fvtrain report</h1>'


def run_folder(name="a", log='{"student_step": 1, "loss": 0.5}\n', steps=1):
    for part in ("eval", "samples"):
        Path(name, part).mkdir(parents=True)
    recipe = {"run": {"steps": steps}, "plugins": {"before_after": {}}}
    Path(name, "train_config.json").write_text(json.dumps({"recipe": recipe}))
    Path(name, "train_log.jsonl").write_text(log)
    return Path(name)


def read(folder):
    return read_runs([Path(folder).resolve()])[0]


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("page.html", FIRST_RELEASE, 0),
        ("page.html", "", 0),
        ("page.html", "<!doctype html><h1>My thesis</h1>", 2),
        ("notes.md", "It begins with <h1>fvtrain report</h1>", 2),
        ("log.jsonl", "", 2),
    ],
)
def test_only_a_report_is_replaced(cli, name, content, status):
    Path(name).write_text(content)
    Path("link").symlink_to(name)
    folder = run_folder()
    for output in (name, "link"):
        cli("report", folder, "--output", output, status=status)
        assert (Path(name).read_text() == content) == bool(status)
    assert {path.name for path in Path().iterdir()} == {"a", "link", name}
    assert Path("link").is_symlink()


def test_a_damaged_record_is_named_and_the_rest_is_shown(cli):
    folder = run_folder()
    eval_records.store(folder / "eval", 7, {}, {}, ROWS)
    damaged = ["eval/eval_001.json", "samples/step_00001/videos.json", "profile/regions_rank0.json"]
    for name in damaged:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    cli("report", folder)
    assert all(Path(name).name in (folder / "report.html").read_text() for name in damaged)
    assert (read(folder).scores, read(folder).scored_step) == (ROWS, 7)


def test_evals_at_once_lose_no_record_and_no_file_of_others():
    Path("eval_001.svg").write_text("mine")
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda n: eval_records.store(Path(), n, {}, {}, ROWS), range(8)))
    assert [eval_records.read(path).step for path in paths] == list(range(8))
    assert Path("eval_001.svg").read_text() == "mine"
    min(paths).unlink()
    newest = eval_records.store(Path(), 8, {}, {}, {"F": {"error": float("nan"), "tflop": 1.0}})
    assert eval_records.latest_first(Path())[0] == newest
    assert json.loads(newest.read_text())["scores"]["F"]["error"] is None


@pytest.mark.parametrize(
    ("options", "charts"),
    [
        ({"prompts": "./val.txt", "seed": 1, "set": ["plugins.scores.cache=c"]}, 1),
        ({"prompts": "train.txt"}, 2),
        ({"prompts": "val.txt", "set": ["plugins.scores.dino_size=56"]}, 2),
    ],
)
def test_scores_that_do_not_compare_are_kept_apart(cli, options, charts):
    for name, own in (("a", {"prompts": "val.txt"}), ("b", options)):
        eval_records.store(run_folder(name) / "eval", 1, own, {}, ROWS)
    cli("report", "a", "b")
    html = Path("a/report.html").read_text()
    assert html.count('<figure class="cost">') == charts
    assert ("scored with" in html) == (charts == 2)


@pytest.mark.parametrize(("last", "cell"), [("0.125", ">0.125<"), ("null", ">not finite<")])
def test_the_last_logged_value_is_not_an_average_or_an_earlier_one(cli, last, cell):
    values = [*["3.0"] * 500, "null", *["3.0"] * 500, last]
    log = "".join(f'{{"student_step": {n}, "loss": {value}}}\n' for n, value in enumerate(values))
    cli("report", run_folder(log=log))
    html = Path("a/report.html").read_text()
    assert f"{cell}/td>" in html and ">1,001</td>" in html and " nan" not in html


@pytest.mark.parametrize(("steps", "expected"), [(1, 1), (5000, None)])
def test_closing_scores_with_no_record_get_a_step_only_if_the_run_ended_there(steps, expected):
    folder = run_folder(steps=steps)
    (folder / "samples/scores.json").write_text(json.dumps({"after": ROWS}))
    assert (read(folder).scores, read(folder).scored_step) == (ROWS, expected)


def test_a_later_ending_deletes_only_what_the_earlier_one_made():
    samples = run_folder() / "samples"
    for name in ("old.mp4", "edited.mp4", "mine.mp4", "scores.json"):
        (samples / name).write_text(json.dumps({"after": ROWS}))
    closing.record(samples.parent, 1, ["old.mp4", "edited.mp4", "scores.json"], {})
    (samples / "edited.mp4").write_text("mine now")
    closing.record(samples.parent, 2, ["scores.json"], {})
    assert {path.stem for path in samples.glob("*.mp4")} == {"edited", "mine"}
    assert read("a").scored_step == 2
    (samples / "scores.json").write_text(json.dumps({"after": {"F": {"error": 0.0}}}))
    assert read("a").scores == {} and "has changed" in read("a").warnings[0]


@pytest.mark.slow
def test_closing_files_that_could_not_be_written_are_made_by_a_resume(cli, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    shorten_judge(monkeypatch)
    ending = "plugins.before_after={enabled=true, samples=4}"
    own = ["run.steps=1", "plugins.sampler.steps=1", "roles.student.schedule=constant", ending]
    with monkeypatch.context() as patch:
        patch.setattr("fvtrain_plugins.evaluation.before_after.write_sheet", no_room)
        with pytest.raises(RunError, match=r"No space.*fvtrain resume"):
            train(shallow("finetune"), "out", *own)
    cli("resume", "out")
    cli("resume", "out", "--set", "run.steps=5000", "--stop-after", 2)
    record = read("out")
    assert record.scores and record.sheet and record.scored_step == record.closing_step == 1
