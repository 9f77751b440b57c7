import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fvtrain import Blueprint, Run, UsageError, hookimpl, load_recipe
from fvtrain.testing import check_resume, train_on_nano
from helpers import MAIN, ROOT, build, flags, quick, read_log
from outside_family import MEAN
from processes import one_worker
from shallow import one_block

pytestmark = pytest.mark.slow

OTHER_FAMILY = f"""
[run]
steps = 150
global_batch = 8
critic_updates = 2

[roles]
student = {{ lr = 0.05, weight_decay = 0, schedule = "linear" }}
critic = {{ lr = 0.1, weight_decay = 0 }}

[plugins]
gaussians.plugin_file = "{ROOT}/tests/outside_family.py:Gaussians"
no_text.plugin_file = "{ROOT}/tests/outside_family.py:NoText"
sampler.steps = 1
rollout = {{}}
dmd.guidance = 1
ema.decay = 0.8
"""


def test_dmd_and_ema_train_another_family(cli):
    Path("gaussian.toml").write_text(OTHER_FAMILY)
    cli("gaussian.toml", "--output", "out")
    assert load_file("out/latest/student_ema.safetensors")["mean"].item() == pytest.approx(
        MEAN, 0.1
    )


class Discriminator:
    """A role of its own, trained beside the critic."""

    needs = ("sample",)

    @hookimpl
    def configure(self, run):
        self.role = run.declare_role("judge", trainable=True)

    @hookimpl
    def setup(self, run):
        run.load_role(self.role, Blueprint(torch.nn.Linear(4, 1)))

    @hookimpl
    def critic_loss(self, batch):
        return {"judge_loss": self.role.module(batch.sample).square().mean()}


def test_an_outside_role_learns_and_resumes():
    run = check_resume(
        Discriminator, "out", recipe=one_block("dmd"), steps=2, overrides=["roles.judge.lr=0.1"]
    )
    assert run.metrics["judge_step"] == 4 and run.metrics["lr_judge"] == 0.1
    assert Path("out/parts/latest/judge.safetensors").exists()


def test_forgotten_state_is_found():
    class Forgetful:
        calls = 0

        @hookimpl
        def student_loss(self, batch):
            self.calls += 1
            return {"growing": self.calls * batch.sample.square().mean()}

    with pytest.raises(AssertionError, match="at step 2 differs after a resume"):
        check_resume(Forgetful, "out", recipe=one_block("finetune"), steps=2)


def test_a_missing_or_conflicting_plugin_is_named():
    with pytest.raises(UsageError, match="'motion' needs a plugin that provides 'sample'"):
        build("finetune", "plugins.motion={}", "plugins.flow_matching.enabled=false")
    with pytest.raises(UsageError, match="'flow_matching' and 'rollout' both provide 'sample'"):
        build("finetune", "plugins.rollout={}")


@pytest.fixture
def lab_package(monkeypatch):
    """An installed package with a broken plugin and a command."""
    Path("lab-1.2.dist-info").mkdir()
    Path("lab-1.2.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: lab\nVersion: 1.2\n"
    )
    Path("lab-1.2.dist-info/entry_points.txt").write_text(
        "[fvtrain.plugins]\nbroken = lab_broken:Plugin\n"
        "[fvtrain.commands]\ngreet = lab_greet:main\n"
    )
    Path("lab_broken.py").write_text("import a_package_that_is_absent")
    Path("lab_greet.py").write_text("def main(arguments):\n    print('hello', *arguments)")
    monkeypatch.syspath_prepend(Path.cwd())


def test_a_broken_plugin_harms_only_recipes_that_select_it(cli, lab_package):
    cli("check", "dmd")
    assert (
        "a_package_that_is_absent"
        in cli("check", "dmd", "--set", "plugins.broken={}", status=2).err
    )
    listing = cli("plugins").out
    assert "broken (lab 1.2): cannot be imported" in listing
    assert "motion (fvtrain-example 0.1.0)" in listing and "guidance=4.0" in listing
    assert cli("greet", "lab").out == "hello lab\n"


def test_a_plugin_is_described(cli):
    printed = cli("plugins", "motion").out
    assert (
        "hooks: student_loss\n  needs: sample\n  weight = 0.1\n      The term's weight." in printed
    )
    assert "Did you mean 'motion'" in cli("plugins", "motoin", status=2).err


def test_a_copied_recipe_is_the_shipped_one(cli):
    assert re.search(f"^{MAIN} +The main job", cli("recipes").out, re.MULTILINE)
    cli("recipes", MAIN, "--output", "mine/copy.toml")
    copied, shipped = (Run(load_recipe(name, quick())) for name in ("mine/copy.toml", MAIN))
    assert copied.resolved_recipe() == shipped.resolved_recipe()
    assert 'path = "./data/latents"' in cli("recipes", "wan/finetune").out


def test_the_tutorials_files_work_as_written():
    tutorial = (ROOT / "CONTRIBUTING.md").read_text()
    files = re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", tutorial, re.DOTALL)
    assert [name for name, _ in files] == ["brightness.py", "dim.toml", "test_brightness.py"]
    for name, content in files:
        Path(name).write_text(content)
    train_on_nano(None, "out", recipe="dim.toml", steps=1, overrides=["checkpoint.enabled=false"])
    assert read_log("out")[-1]["brightness_loss"] > 0
    with one_worker() as worker:
        assert worker.submit(pytest.main, ["-q", "test_brightness.py"]).result() == 0


# Runs its arguments as a command, once for each folder of packages that standard input lists.
# The slow libraries are imported once, and each folder's fvtrain in a separate fork.
RUN_INSTALLED = """
import gc, multiprocessing, sys
import torch._dynamo, torch.distributed.fsdp
from diffusers import WanTransformer3DModel

def run(site):
    assert "fvtrain" not in sys.modules
    sys.path.insert(0, site)
    import fvtrain.cli, fvtrain_plugins, fvtrain_example
    from fvtrain.config.recipe import shipped_recipes
    paths = [fvtrain.__file__, fvtrain_plugins.__file__, fvtrain_example.__file__]
    assert all(str(path).startswith(site) for path in [*paths, *shipped_recipes().values()])
    sys.exit(fvtrain.cli.main([*sys.argv[1:], "--output", f"{site}_run"]))

gc.freeze()
for site in sys.stdin.read().splitlines():
    fork = multiprocessing.get_context("fork").Process(target=run, args=(site,))
    fork.start()
    fork.join()
    assert fork.exitcode == 0, site
"""


def test_installed_from_wheels_or_git_the_main_job_runs_by_name(tmp_path):
    def python(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    for project in (ROOT, ROOT / "plugins" / "example"):
        python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", project)
    wheels = list(Path("dist").glob("*.whl"))
    assert max(wheel.stat().st_size for wheel in wheels) < 25e6
    sites = {str(tmp_path / "wheel"): wheels}
    if (ROOT / ".git").exists():
        url = f"git+{ROOT.as_uri()}"
        sites[str(tmp_path / "git")] = [url, f"{url}#subdirectory=plugins/example"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    for site, packages in sites.items():
        python("-m", "pip", "install", *offline, "--target", site, *packages)
    settings = quick("run={steps=1, global_batch=1, critic_updates=1}", "plugins.motion={}")
    printed = python("-c", RUN_INSTALLED, MAIN, *flags(settings), input="\n".join(sites))
    assert printed.count("motion_loss") >= len(sites)
    assert all(read_log(f"{site}_run")[-1]["motion_loss"] >= 0 for site in sites)
