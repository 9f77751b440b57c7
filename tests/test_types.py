"""The types that plugin authors get. It runs late, when `make lint` has filled mypy's cache."""

import subprocess
import sys

import pytest

from helpers import ROOT

MISUSE = """
from torch import Tensor

import fvtrain
import fvtrain_plugins
from fvtrain import Batch, Run
from fvtrain_plugins import api


def use(run: Run, batch: Batch, x: Tensor) -> None:
    run.get(api.SAMPLER).student.at(500)(x, x, api.condition_of(batch)).mean()
    run.get(api.ROLLOUT).student_exit(batch)  # arg-type
    run.get(api.SAMPLER).timestep  # attr-defined
    run.find(api.EMA).started()  # union-attr
    run.get("sampler")  # arg-type
    api.teacher_of(run).at(500)(x, x, "a prompt")  # arg-type
    api.family_of(run).export  # attr-defined
    api.adapt_blueprint(run, run.roles["student"])  # call-arg
    run.declare_role("head", trainable=True, learns_in="critics")  # arg-type
    fvtrain.Bach  # attr-defined
"""


@pytest.mark.slow
def test_mypy_rejects_a_plugin_that_misuses_a_service(tmp_path):
    (tmp_path / "misuse.py").write_text(MISUSE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=normal", tmp_path / "misuse.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    found = {(int(line.split(":")[1]), line.rpartition("[")[2][:-1]) for line in errors}
    lines = enumerate(MISUSE.splitlines(), 1)
    assert found == {(n, line.partition("# ")[2]) for n, line in lines if "# " in line}, report
