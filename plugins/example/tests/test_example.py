import csv
from types import SimpleNamespace

import pytest
import torch

from fvtrain.testing import check_resume, train_on_nano
from fvtrain_example.motion import Motion


def test_only_too_little_motion_is_penalised():
    steps = torch.tensor([0.0, 0.5, 2.0]).view(3, 1, 1, 1, 1)
    batch = SimpleNamespace(sample=steps * torch.arange(4.0).view(4, 1, 1), metrics={})
    terms = Motion(Motion.Options(weight=3, target=1)).student_loss(batch)
    assert terms["motion_loss"].item() == pytest.approx(3 * (1 + 0.75 + 0) / 3)


@pytest.mark.slow
def test_the_loss_changes_the_weights(tmp_path):
    def trained(name, plugin, **options):
        short = ["run.critic_updates=1", "plugins.rollout.exit_step=0", "checkpoint.enabled=false"]
        run = train_on_nano(plugin, tmp_path / name, options, steps=1, overrides=short)
        return run.roles["student"].parameters["proj_out.weight"]

    plain = trained("plain", None)
    assert torch.equal(trained("zero", "motion", weight=0), plain)
    assert not torch.equal(trained("motion", "motion", weight=1, target=10), plain)


@pytest.mark.slow
def test_the_log_has_each_step_once_after_resuming(tmp_path):
    run = check_resume("csv_log", tmp_path, recipe="finetune", overrides=["plugins.wan.frames=2"])
    with (tmp_path / "parts" / "metrics.csv").open() as file:
        losses = [row for row in csv.DictReader(file) if row["name"] == "flow_loss"]
    assert [row["step"] for row in losses] == ["1", "2", "3"]
    assert float(losses[-1]["value"]) == run.metrics["flow_loss"]
