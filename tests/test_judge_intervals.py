"""The judges' intervals, against closed forms and the spread over many made-up evaluations."""

import math
from statistics import fmean, stdev

import pytest
import torch

from fvtrain_plugins.evaluation.score_rows import without_intervals
from fvtrain_plugins.evaluation.scores import score_table
from fvtrain_plugins.nano import judge, swerve_judge, world
from fvtrain_plugins.nano.image_judge import SwerveImages

CAPTIONS, TRIALS = 8, 300


def measures(generator, rounds, starts):
    """Captions differ far more than one caption's videos do. Returns six columns."""
    level = torch.linspace(0.05, 0.95, CAPTIONS).repeat(rounds)
    chance = torch.rand(len(level), 6, generator=generator)
    passed, error = chance[:, 0] < level, 4 * level - chance[:, 1].log()
    moves, turns = (chance[:, 2] + level) / 2, chance[:, 3] < 0.5
    return torch.column_stack([passed, error, moves, turns, chance[:, 4:] * starts])


def glide(rows, scenes):
    return judge.summarise(rows[:, [0, 1, 4]], scenes)


@pytest.mark.parametrize(
    ("summarise", "starts"),
    [(glide, 9), (swerve_judge.summarise, 5), (swerve_judge.summarise, world.SIZE)],
)
def test_intervals_cover_the_truth_and_are_as_wide_as_the_spread_over_seeds(summarise, starts):
    generator, scenes = torch.Generator().manual_seed(0), world.SCENES[:CAPTIONS] * 24
    rows = [summarise(measures(generator, 24, starts), scenes) for _ in range(TRIALS)]
    for name in without_intervals(rows[0]):
        values = [row[name] for row in rows]
        bounds, truth = [(row[f"{name}_low"], row[f"{name}_high"]) for row in rows], fmean(values)
        assert 0.91 <= fmean(low <= truth <= high for low, high in bounds) <= 0.985, name
        width = fmean(high - low for low, high in bounds)
        assert width == pytest.approx(2 * 1.96 * stdev(values), rel=0.12), name


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_share_with_no_exception_has_wilsons_bound(value):
    images = SwerveImages()
    scores = images.summarise(torch.full((960, 7), value), images.prompts * 240)
    for name in ("kept", "start", "colour", "pass", "moves", "turns"):
        low, high = scores[f"{name}_low"], scores[f"{name}_high"]
        assert value in (low, high) and scores[name] == value
        assert high - low == pytest.approx(1.96**2 / (960 + 1.96**2), rel=0.01)


@pytest.mark.parametrize("summarise", [glide, swerve_judge.summarise])
@pytest.mark.parametrize("starts", [0, 9])
@pytest.mark.parametrize("videos", [16, 21, 32])
def test_the_fewest_samples_and_a_collapsed_model_get_intervals(summarise, starts, videos):
    rows = measures(torch.Generator().manual_seed(0), 4, starts)[:videos]
    scores = summarise(rows, (world.SCENES[:CAPTIONS] * 4)[:videos])
    for name in without_intervals(scores):
        low, high = scores[f"{name}_low"], scores[f"{name}_high"]
        assert 0 <= low <= scores[name] <= high < math.inf
        assert (low == pytest.approx(high)) == (name == "diversity" and not starts)


def test_a_table_shows_intervals_where_a_judge_gives_them():
    row = {"error": 0.25, "error_low": 0.2, "error_high": 0.3, "own": 2.0}
    lines = [line.split() for line in score_table({"F": row}).splitlines()]
    assert lines == [["error", "own"], ["F", "0.250", "2.000"], ["95%", "0.200..0.300"]]
    assert score_table({"F": {"own": 2.0}}).split() == ["own", "F", "2.000"]
    wide = {f"{number}{name}": value for number in range(9) for name, value in row.items()}
    assert "0.25 (0.2 to 0.3)" in score_table({"F": wide}).splitlines()[1]
