"""The report of a sweep, in a real browser. `FVTRAIN_SCREENSHOT` names a file for its picture."""

import json
import os
from pathlib import Path

import pytest

from browser import page as page
from helpers import read_log, train
from made_data import SMALL_STEP, shorten_judge
from made_runs import make_sweep
from shallow import one_block

pytestmark = pytest.mark.slow
PROMPT = '<img src=x onerror="window.ran = 1"></script><b>a red disc</b> & "more"'
RATES = {"a": 3e-3, "b": 1e-4, "c": 0.02}
TIMES = "[...document.querySelectorAll('video')].map(v => v.currentTime)"


def sweep(cli):
    validation = (
        f"plugins.validation={{enabled=true, prompts=[{json.dumps(PROMPT)}], seeds=[0], every=2}}"
    )
    scores = {}
    for name, rate in RATES.items():
        train(one_block("dmd"), name, validation, f"roles.student.lr={rate}", SMALL_STEP)
        scores[name] = json.loads(cli("eval", name, "--samples", 4, "--json").out)
    return scores


def column(page, name, table="#summary"):
    """Its visible cells."""
    names = page.locator(f"{table} thead tr:last-child th").all_text_contents()
    cells = page.locator(f"{table} tbody tr:visible td:nth-child({names.index(name) + 1})")
    return cells.all_text_contents()


def test_a_sweep_sorts_plays_in_step_and_keeps_prompts_as_text(cli, page, monkeypatch):
    shorten_judge(monkeypatch)
    scores = sweep(cli)
    cli("report", *RATES, "--output", "sweep.html")
    errors, requests = [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    page.goto(Path("sweep.html").resolve().as_uri())

    assert page.locator(".gallery h3").all_text_contents() == [PROMPT]
    assert page.evaluate("window.ran") is None
    assert page.locator(".cost circle").count() == 3 * 2

    page.select_option("#schedule", "F")
    assert column(page, "error") == [f"{scores[name]['F']['error']:.4g}" for name in RATES]
    assert column(page, "dmd_loss") == [f"{read_log(name)[-1]['dmd_loss']:.4g}" for name in RATES]
    page.get_by_role("button", name="roles.student.lr").click()
    assert column(page, "roles.student.lr") == ["0.0001", "0.003", "0.02"]
    for _ in range(2):
        page.get_by_role("button", name="error").click()
    worst_first = sorted(RATES, key=lambda name: -scores[name]["F"]["error"])
    assert column(page, "run") == [f"■ {name}" for name in worst_first]

    gallery = page.locator(".gallery")
    gallery.scroll_into_view_if_needed()
    assert gallery.locator("video").count() == 3 * 3  # runs, and steps 0, 2 and 3
    page.evaluate("document.querySelector('video').currentTime = 0.7")  # out of step
    wait_for(page, lambda times: 0.1 < min(times) <= max(times) < min(times) + 0.1)
    gallery.get_by_role("slider").fill("0.5")
    wait_for(page, lambda times: times == [0.5] * 9)

    if picture := os.environ.get("FVTRAIN_SCREENSHOT"):
        page.select_option("#schedule", "")
        page.screenshot(path=picture, full_page=True)
    assert errors == []
    assert set(requests) <= {"file", "data"} and requests.count("file") == 1


def test_settings_sort_by_their_mean_and_a_diverged_one_stays_in_view(cli, page):
    make_sweep({1: [9.0, 11.0], PROMPT: ["diverged", "diverged"], 3: [2.0, "diverged"]})
    cli("report", "sweep")
    page.goto(Path("sweep/report.html").resolve().as_uri())
    page.select_option("#schedule", "F")
    page.locator("#results").get_by_role("button", name="error").click()
    assert column(page, "error", "#results") == ["2", "10 ± 1.4", ""]
    assert column(page, "note", "#results") == ["1 diverged", "", "2 diverged"]
    assert column(page, "lr", "#results") == ["3", "1", PROMPT]
    assert page.evaluate("window.ran") is None


def wait_for(page, holds):
    """Playwright's own waiting evaluates a string, which the page's policy forbids."""
    for _ in range(1200):
        if holds(times := page.evaluate(TIMES)):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"the videos are at {times}")


def test_a_run_with_no_log_is_named(cli):
    train(
        one_block("finetune"),
        "quiet",
        "plugins.jsonl.enabled=false",
        "run.steps=1",
        "checkpoint.enabled=false",
    )
    printed = cli("report", "quiet").err
    assert "quiet has no curves, as its train_log.jsonl is not there" in printed
    assert printed.removeprefix("warning: ").strip() in Path("quiet/report.html").read_text()
