"""`fvtrain doctor RECIPE`."""

import contextlib
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fvtrain import load_recipe
from fvtrain.training import resume
from fvtrain_plugins.doctor.plan_comparison import PlanComparison
from fvtrain_plugins.doctor.trial_run import trial_recipe
from helpers import flags
from processes import command, finish, start
from shallow import one_block
from test_docs import blocks

pytestmark = pytest.mark.slow

STAGES = ["recipe", "text encoder", "VAE", "loading", "training", "save", "resume"]
STAGES += ["sample", "export", "memory", "step time"]
FINETUNE = [one_block("finetune"), "--set", "run.global_batch=2"]
FORGETFUL = """
from fvtrain import hookimpl

class Forgetful:
    steps = 0

    @hookimpl
    def student_loss(self, batch):
        self.steps += 1
        return {"counted": batch.data["latents"].new_tensor(self.steps)}
"""
GREEDY = """
import torch
from fvtrain import hookimpl

class Greedy:
    @hookimpl
    def before_step(self, run):
        if run.ranks.rank == 1:
            raise torch.OutOfMemoryError("rank 1 is full")
"""


def findings_in(text):
    return {finding["name"]: finding for finding in json.loads(text)["findings"]}


def problems_of(cli, *arguments):
    found = findings_in(cli("doctor", *arguments, "--json", status=1).out)
    assert not list(Path("runs").iterdir())
    return {name: finding["problem"] for name, finding in found.items() if finding["problem"]}


def stock(folder):
    model = f"plugins.wan={{model='{folder}', frames=5, height=32, width=32}}"
    return ["dmd", *flags(["plugins.nano.enabled=false", "run.global_batch=1", model])]


def test_it_reports_every_stage_beside_the_plan_and_leaves_nothing_behind(cli):
    settings = flags(
        ["plugins.wan.operators=plain", "plugins.tensorboard={}", "run.critic_updates=1"]
    )
    said = cli("doctor", one_block("self_forcing_dmd"), *settings, "--json").out
    found = findings_in(said)
    assert json.loads(said)["sound"] and list(found) == STAGES
    assert not any(finding["skipped"] for finding in found.values())
    assert "tensorboard" in found["recipe"]["note"] and found["resume"]["note"] == "exact"
    memory, time = found["memory"]["figures"], found["step time"]["figures"]
    assert memory["peak_gib"] == pytest.approx(memory["planned_peak_gib"], rel=0.02)
    assert time["mfu"] == pytest.approx(0.4 * time["planned_seconds"] / time["step_seconds"])
    assert not list(Path("runs").iterdir())


@pytest.mark.parametrize(
    ("part", "fault", "stage", "cause"),
    [
        ("text_encoder", "truncated", "text encoder", "text_encoder cannot be loaded"),
        ("text_encoder", torch.nan, "text encoder", "holds NaN"),
        ("text_encoder", 0, "text encoder", "encoded alike"),
        ("vae", torch.nan, "VAE", "holds NaN"),
        ("transformer", "truncated", "loading", "not a readable safetensors file"),
        ("transformer", torch.nan, "loading", "not finite"),
        ("transformer", 1e30, "training", "non-finite gradient"),
    ],
)
def test_it_names_the_stage_at_which_a_broken_part_shows(cli, pipeline, part, fault, stage, cause):
    shutil.copytree(pipeline, "model")
    (path,) = Path("model", part).glob("*.safetensors")
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        spoilt = {name: tensor * fault for name, tensor in load_file(path).items()}
        save_file(spoilt, path, {"format": "pt"})
    problems = problems_of(cli, *stock("./model"))
    assert list(problems) == [stage] and cause in problems[stage]


def test_a_plugin_that_forgets_its_state_fails_the_resume(cli):
    Path("lab.py").write_text(FORGETFUL)
    problems = problems_of(cli, *FINETUNE, "--set", "plugins.lab.plugin_file=lab.py:Forgetful")
    assert list(problems) == ["resume"] and "counted was 4, and is 1" in problems["resume"]


def test_state_that_is_restored_wrongly_fails_the_resume(cli, monkeypatch):
    def without_momentum(run, checkpoint):
        resume.restore(run, checkpoint)
        next(iter(run.roles["student"].optimizer.state.values()))["exp_avg"].zero_()

    monkeypatch.setattr("fvtrain.training.loop.restore", without_momentum)
    assert "are not the saved ones" in problems_of(cli, *FINETUNE)["resume"]


def test_a_family_that_lacks_a_stage_has_it_skipped(cli):
    Path("tiny.py").write_text(*blocks("plugins.md#a-new-model-family", "python"))
    Path("tiny.toml").write_text(*blocks("plugins.md#a-new-model-family", "toml"))
    lines = cli("doctor", "tiny.toml").out.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("skipped")] == ["export"]
    assert any("there is no plan to compare with" in line for line in lines)


def doctor_into_a_file(*arguments):
    PlanComparison.plan, PlanComparison.advice_to_fit = None, lambda self: "a remedy"
    with Path(f"{os.environ['RANK']}.json").open("w") as file, contextlib.redirect_stdout(file):
        command("doctor", *arguments, "--json")


def doctor_whose_lock_goes_at_the_worst_moment(*arguments):
    """Rank 0 unlocks the run's folder while the others go on, so perhaps just as they look."""
    stat, unlink = os.stat, os.unlink

    def unlink_all_but_the_lock(path, **options):
        if not str(path).endswith("/run/.lock"):
            unlink(path, **options)

    def stat_then_unlock(path, **options):
        status = stat(path, **options)
        if str(path).endswith("/run/.lock"):
            unlink(path)
        return status

    if os.environ["RANK"] == "0":
        os.unlink = unlink_all_but_the_lock
    else:
        os.stat = stat_then_unlock
    doctor_into_a_file(*arguments)


def test_on_two_ranks_the_first_reports():
    codes, errors = finish(start(2, doctor_whose_lock_goes_at_the_worst_moment, *FINETUNE))
    reports = filter(None, (Path(f"{rank}.json").read_text() for rank in range(2)))
    findings = [finding for report in reports for finding in findings_in(report).values()]
    assert not [finding["problem"] for finding in findings if finding["problem"]]
    assert codes == [0, 0], errors
    assert list(findings_in(Path("0.json").read_text())) == STAGES
    assert not Path("1.json").read_text() and not list(Path("runs").iterdir())


def test_a_rank_that_alone_runs_out_of_memory_reports_with_a_remedy():
    Path("lab.py").write_text(GREEDY)
    settings = flags(["plugins.lab.plugin_file=lab.py:Greedy", "parallel.sequence=2"])
    codes, errors = finish(start(2, doctor_into_a_file, *FINETUNE, *settings))
    assert codes == [1, 1], errors
    training = findings_in(Path("1.json").read_text())["training"]
    assert "rank 1 is full" in training["problem"] and training["advice"] == "a remedy"
    assert not Path("0.json").read_text() and not list(Path("runs").iterdir())


@pytest.mark.parametrize(
    ("recipe", "world", "batch", "replicate"),
    [("wan/predictor_v4_joint", 8, 8, 1), ("wan/predictor_v4_joint_8gpu", 8, 16, 1)],
)
def test_the_trial_keeps_the_models_and_the_video_but_not_the_batch(
    recipe, world, batch, replicate
):
    whole = load_recipe(recipe)
    trial = trial_recipe(whole, world)[0].values
    assert trial["plugins"]["wan"] == whole.values["plugins"]["wan"]
    assert (trial["run"]["global_batch"], trial["parallel"]["replicate"]) == (batch, replicate)


def test_a_mistake_in_the_input_is_no_finding(cli):
    assert "unknown key" in cli("doctor", *FINETUNE, "--set", "run.stepz=1", status=2).err
    assert "go with a RECIPE" in cli("doctor", "--set", "run.steps=1", status=2).err


def test_it_can_be_submitted(cli):
    job = ["--nodes", 1, "--gpus-per-node", 2, "--dry-run", "--no-plan"]
    words = shlex.split(cli("submit", "doctor", *FINETUNE, *job).out.splitlines()[-1])
    own = ["--output", str(Path("runs/doctor").resolve()), "--set=run.global_batch=2"]
    assert words[-5:] == ["doctor", FINETUNE[0], *own]
    unfetched = ["wan/finetune", "--set", "plugins.parquet.path=absent"]
    assert "absent" in cli("submit", "doctor", *unfetched, *job, status=2).err


def test_the_disk_must_have_room_for_the_weights_that_are_kept(cli, monkeypatch):
    own = Path("runs/fvtrain-doctor-h100/notes.txt")
    own.parent.mkdir(parents=True)
    own.write_text("kept")
    usage = shutil.disk_usage(".")._replace(free=50 * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(PlanComparison, "plan", None)
    long = flags(["run.steps=1000", "checkpoint.weights_every=1"])
    assert "checkpoint.weights_every" in cli("doctor", *FINETUNE, *long, "--json").out
    assert own.exists()
