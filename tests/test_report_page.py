import re
from base64 import b64encode
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fvtrain_plugins.report import page
from fvtrain_plugins.report.chart import chart
from fvtrain_plugins.report.results import results
from fvtrain_plugins.report.runs import RunRecord
from fvtrain_plugins.report.settings import group

MARKUP = '<script>"a" & {{ b }}</script>'


@dataclass
class Element:
    tag: str
    attributes: dict
    text: str = ""  # up to the next element


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = [Element("document", {})]
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(Element(tag, dict(attributes)))

    def handle_data(self, data):
        self.elements[-1].text += data

    def texts(self, tag):
        return [each.text.strip(" \n") for each in self.elements if each.tag == tag]

    def values(self, attribute):
        return [e.attributes[attribute] for e in self.elements if attribute in e.attributes]


def record(name="a", **fields):
    return RunRecord(name, **{"recipe": {}} | fields)


def rendered(runs):
    settings = group(runs)
    return "".join(page.render(settings, results(settings)))


def region(*path, seconds):
    return {"path": path, "depth": len(path) - 1, "calls": 2, "seconds": seconds}


def test_a_chart_spans_its_frame():
    drawn = Parsed(chart("loss", {"red": [(0, 4.0), (10, 2.0)], "blue": [(5, 3.0)]}))
    grid = ["M62 148.0H326", "M62 78.0H326", "M62 8.0H326"]
    assert drawn.values("d") == [*grid, "M62.0 8.0L326.0 148.0h0", "M194.0 78.0h0"]
    assert drawn.values("stroke") == ["red", "blue"]
    assert drawn.texts("text") == ["2", "3", "4", "0", "5", "10"]


def test_an_empty_run_says_what_is_missing_and_fetches_nothing():
    shown = Parsed(rendered([record()]))
    assert shown.texts("p") == [
        "None: run fvtrain eval.",
        "Nothing is logged yet.",
        "None: select plugins.validation.",
        "None: select plugins.profiler.",
        "None.",
    ]
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
    assert re.fullmatch(rf"{policy}; script-src 'sha256-[^ ]+'", shown.values("content")[0])
    assert shown.texts("style") == [page.STYLE.strip()]


def test_whatever_a_run_holds_stays_text():
    Path("v.mp4").write_bytes(b"video")
    run = record(
        MARKUP,
        recipe={MARKUP: "<i>"},
        curves={MARKUP: [(1, 1.0)]},
        videos={(MARKUP, MARKUP): {1: Path("v.mp4")}},
        regions={MARKUP: [region(MARKUP, seconds=1)]},
        scores={MARKUP: {MARKUP: 1.0, "tflop": 1.0}},
        warnings=[MARKUP],
    )
    shown = Parsed(rendered([run]))
    assert shown.texts("script") == [page.SCRIPT.strip()]
    assert shown.texts("i") == []
    assert shown.texts("title") == shown.texts("figcaption") == shown.texts("b") == [MARKUP]
    assert shown.texts("h3") == [MARKUP, f"{MARKUP}, {MARKUP}"]
    assert shown.texts("td")[-2:] == [MARKUP, '"<i>"']


def test_regions_are_shares_of_the_outermost():
    regions = [region("step", seconds=0.2), region("step", "loss", seconds=0.05)]
    shown = Parsed(rendered([record(regions={"rank0": regions})]))
    assert shown.texts("td")[2:] == ["step", "2", "200.0", "", "\u2003loss", "2", "50.0", ""]
    assert shown.texts("meter") == ["100.0%", "25.0%"]
    assert shown.values("value") == ["1.0000", "0.2500"]


def test_videos_are_thinned_and_end_before_the_page_is_full(monkeypatch):
    Path("v.mp4").write_bytes(content := bytes(30_000))  # 40,000 in base64
    monkeypatch.setattr(page, "PAGE_BYTES", 19 * 40_000 + 30_000)
    files = dict.fromkeys(range(15), Path("v.mp4"))
    shown = Parsed(rendered([record(videos={("F", text): files for text in "abcde"})]))
    steps = [text for text in shown.texts("th") if text.startswith("step ")]
    assert steps == [f"step {step}" for step in [*range(0, 15, 2), *range(0, 15, 2), 0, 7, 14]]
    assert shown.values("src") == [f"data:video/mp4;base64,{b64encode(content).decode()}"] * 19
    assert "56 more are in the runs' samples/ folders." in shown.texts("p")


def test_runs_at_different_steps_share_eight_columns_and_show_their_latest():
    Path("v.mp4").write_bytes(b"video")
    videos = [{("F", "cat"): dict.fromkeys(range(n + 1), Path("v.mp4"))} for n in (3, 14)]
    shown = Parsed(rendered([record(videos=item) for item in videos]))
    assert shown.texts("th")[-9:] == [*(f"step {step}" for step in range(0, 15, 2)), "latest"]
    assert shown.texts("video") == ["", "", "step 3", *[""] * 8]


@pytest.mark.parametrize("video_bytes", [1, 9_000, 400_000])
@pytest.mark.parametrize("metrics", [1, 150])
def test_a_page_keeps_to_its_size_whatever_the_runs_hold(monkeypatch, video_bytes, metrics):
    monkeypatch.setattr(page, "PAGE_BYTES", 200_000)
    monkeypatch.setattr("fvtrain_plugins.report.chart.ALL_POINTS", 2_800)
    Path("v").write_bytes(bytes(video_bytes))
    curve = [(step, step % 7) for step in range(400)]
    runs = [
        record(
            f"<é{number}>",
            curves={**{f"perf/{n}": curve for n in range(metrics)}, "loss": curve},
            videos={
                ("F", f"<é>{prompt}" * 50): dict.fromkeys(range(number + 1), Path("v"))
                for prompt in range(30)
            },
            sheet=Path("v"),
        )
        for number in range(10)
    ]
    html = rendered(runs)
    shown = Parsed(html)
    assert len(html.encode()) <= 200_000 and shown.texts("figcaption")[0] == "loss"
    assert bool(shown.texts("video")) == (video_bytes < 200_000)
    left_out = metrics + 1 - len(shown.texts("figcaption"))
    assert (f"{left_out} more curves do not fit" in html) == (metrics == 150)


def test_several_runs_show_only_the_keys_that_differ():
    runs = [record("a", recipe={"same": 1, "lr": 0.5}), record("b", recipe={"same": 1})]
    shown = Parsed(rendered(runs))
    assert shown.texts("h2")[-1] == "Recipe differences"
    assert shown.texts("td")[-3:] == ["lr", "0.5", "absent"]
