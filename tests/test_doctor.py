import contextlib
import json
import os
import shlex
from pathlib import Path

import pytest

from fvtrain_plugins.doctor import check_machine, machine
from fvtrain_plugins.doctor.machine import Finding
from fvtrain_plugins.operators.on_cpu import OnCpu
from processes import command, on_ranks


@pytest.mark.slow
def test_a_wrong_kernel_fails_it_and_the_rest_is_still_examined(cli, monkeypatch):
    monkeypatch.setattr(machine, "ROUNDS", 1)
    monkeypatch.setattr(OnCpu, "gelu", lambda self, x: x.relu())
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    lines = cli("doctor", status=1).out.splitlines()
    failed = [line[8:36].strip() for line in lines if line.startswith("FAILED")]
    assert failed == ["the GPU", "cpu gelu", "cpu linear_gelu", "a Wan 1.3B block"]
    assert any(line.startswith("ok      products in float32") for line in lines)
    assert "  --set plugins.wan.operators=plain" in lines


def doctor_into_a_file():
    machine.ROUNDS = 1
    with Path(f"{os.environ['RANK']}.json").open("w") as file, contextlib.redirect_stdout(file):
        command("doctor", "--json")


@pytest.mark.slow
def test_on_two_ranks_it_checks_the_collectives_too():
    on_ranks(2, doctor_into_a_file)
    report = json.loads(Path("0.json").read_text())
    figures = {finding["name"]: finding["figures"] for finding in report["findings"]}
    assert report["sound"] and report["ranks"] == 2 and not Path("1.json").read_text()
    for name in ("all-gather", "reduce-scatter", "all-reduce", "all-to-all"):
        assert figures[name]["gb_per_s"] > 0
    assert 0 < figures["torch sparse attention"]["error"] < 1e-5


def test_a_rank_that_fails_or_lags_is_named():
    def rank(ms, problem=None):
        return [Finding("products", {"ms": ms, "tflops": 1 / ms}), Finding("gelu", problem=problem)]

    products, gelu = check_machine._merge([rank(1), rank(1.1, "it differs"), rank(2)], has_gpu=True)
    assert "the ranks [2] lag" in products.advice and gelu.problem == "on the ranks [1], it differs"


def test_it_can_be_submitted(cli):
    job = ["submit", "doctor", "--nodes", 2, "--gpus-per-node", 8, "--dry-run"]
    words = shlex.split(cli(*job).out.splitlines()[-1])
    assert words[-1] == "doctor" and {"--nodes=2", "--gpus-per-node=8"} <= {*words}
    assert "doctor takes only" in cli(*job, "--set", "run.steps=1", status=2).err
