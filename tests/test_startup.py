"""What a command imports, which is most of a short command's time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from shallow import one_block

pytestmark = pytest.mark.slow

MODEL_LIBRARIES = {"diffusers", "transformers", "peft"}
FOR_TRAINING = {"torch._dynamo", "torch.distributed.checkpoint"}
SCRIPT = """
import json, sys
from fvtrain.cli import main

outcomes = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        status = main()
    except SystemExit as stop:
        status = stop.code
    outcomes.append((status, list(sys.modules)))
print(json.dumps(outcomes))
"""


def in_a_new_process(*commands):
    """Each command's status, with the modules that were imported by its end."""
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(commands)], capture_output=True, text=True
    )
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr
    return [(status, set(names)) for status, names in json.loads(done.stdout.splitlines()[-1])]


def test_help_and_plain_mistakes_need_no_torch():
    names = ["check", "submit", "fetch", "sample", "eval", "export", "preprocess", "plan", "doctor"]
    helps = [[name, "--help"] for name in (*names, "resume", "teacher-videos", "sweep")]
    nodes = ["--nodes=1", "--gpus-per-node=8", "--dry-run"]
    mistakes = [
        ["check", "dmd", "--set=run.stepz=1"],
        ["submit", "absent", *nodes],
        ["submit", "dmd", "--set=run.steps=many", *nodes],
        ["fetch", "absent"],
        ["sample", "absent", "--prompt=a cat", "--output=out"],
        ["eval", "absent"],
        ["export", "absent", "--output=out"],
    ]
    outcomes = in_a_new_process(*helps, *mistakes)
    assert [status for status, _ in outcomes] == [0] * len(helps) + [2] * len(mistakes)
    for command, (_, modules) in zip(helps + mistakes, outcomes, strict=True):
        assert "torch" not in modules, command


def test_nano_imports_only_what_it_uses():
    recipe = one_block("self_forcing_dmd")
    (_, checked), (_, sampled), _, (_, at_the_end) = outcomes = in_a_new_process(
        ["check", recipe],
        ["sample", recipe, "--prompt=a red disc moving left", "--output=videos"],
        [recipe, "--set=run.steps=1", "--output=run"],
        ["plugins"],
    )
    assert [status for status, _ in outcomes] == [0] * 4
    assert "torch" in checked and not checked & {"sympy", "av", "pyarrow"}
    assert not sampled & FOR_TRAINING
    assert not at_the_end & MODEL_LIBRARIES


def test_a_file_that_a_plugin_leaves_open_is_flushed_on_exit():
    Path("notes.py").write_text(
        "file = open('notes.txt', 'w')\nfile.write('kept')\nclass Notes: ..."
    )
    plugin = "--set=plugins.notes.plugin_file=notes.py:Notes"
    ((status, _),) = in_a_new_process([one_block("dmd"), plugin, "--set=run.steps=1"])
    assert status == 0 and Path("notes.txt").read_text() == "kept"
