"""What an outside plugin would do first either works, or is named."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fvtrain
from fvtrain import Blueprint, Hook, Run, Service, UsageError, hookimpl, local, train_step
from fvtrain_plugins import api
from helpers import ROOT, identical, quick, read_log, saved_weights, train
from made_data import noise_clip, write_clip
from processes import on_ranks
from shallow import one_block

DMD, FINETUNE = one_block("dmd"), one_block("finetune")
GAUSSIANS = f"""
run = {{ steps = 3, global_batch = 4, critic_updates = 1 }}
roles.student.lr = 0.3

[plugins]
gaussians.plugin_file = "{ROOT}/tests/outside_family.py:Gaussians"
no_text.plugin_file = "{ROOT}/tests/outside_family.py:NoText"
sampler.steps = 1
rollout = {{}}
dmd.guidance = 1
"""
TRUSTED = f"plugins.gaussians.plugin_file={ROOT}/tests/outside_family.py:Gaussians"


def with_plugins(recipe, classes, *overrides):
    loaded = fvtrain.load_recipe(recipe, quick(*overrides))
    for each in classes:
        loaded.classes[each.__name__] = each
        loaded.override(f"plugins.{each.__name__}={{}}")
    return loaded


def built(recipe, classes, *overrides):
    run = Run(with_plugins(recipe, classes, *overrides))
    run.call("setup")
    return run


class ThroughTheCritic:
    """A student's loss that passes through the critic, as fvtrain 0.1 let one write it."""

    weight = 1.0

    @hookimpl
    def student_loss(self, run, batch):
        timesteps = torch.full((len(batch),), 500.0)
        critic = run.services["denoiser.critic"].at(500)
        return {"through": self.weight * critic(batch.sample, timesteps, batch.data["text"]).mean()}


def train_through_the_critic(output, *overrides):
    fvtrain.train(with_plugins(DMD, [ThroughTheCritic], *overrides), output)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "recompute"), [(1, 0), (1, 1), (2, 1)])
def test_a_loss_through_the_critic_does_not_train_it(ranks, recompute):
    # With a student that stands still, the critic must end as if the loss were not there.
    still = ["roles.student.lr=0", f"roles.critic.recompute_every={recompute}"]
    still.append(f"run={{critic_updates=1, micro_batch=1, global_batch={2 * ranks}}}")
    still.append(f"checkpoint.enabled={str(ranks == 1).lower()}")
    train(DMD, "plain", *still)
    if ranks == 1:
        train_through_the_critic("out", *still)
    else:
        on_ranks(ranks, train_through_the_critic, "out", *still)
    plain, log = read_log("plain"), read_log("out")
    assert [entry["critic_step"] for entry in log] == [1, 2, 3]
    for ours, theirs in zip(log, plain, strict=True):
        assert ours["critic_grad_norm"] == pytest.approx(theirs["critic_grad_norm"], rel=1e-3)
        assert ours["student_grad_norm"] != pytest.approx(theirs["student_grad_norm"], rel=1e-3)
    assert ranks == 2 or identical(saved_weights("out"), saved_weights("plain"))


@pytest.mark.parametrize(("learns_in", "updates"), [(None, 3), ("critic", 2), ("student", 1)])
def test_a_role_learns_in_the_phase_that_it_names(learns_in, updates):
    class Both:
        @hookimpl
        def configure(self, run):
            self.role = run.declare_role("probe", trainable=True, learns_in=learns_in)

        @hookimpl
        def setup(self, run):
            run.load_role(self.role, Blueprint(nn.Linear(4, 1)))

        @hookimpl
        def critic_loss(self, batch):
            return {"probe_loss": self.role.module(batch.sample).square().mean()}

        @hookimpl
        def student_loss(self, batch):
            return {"probed": self.role.module(batch.sample).mean()}

    run = built(DMD, [Both])
    train_step(run)
    assert run.roles["probe"].updates == updates


class Scaled(nn.Linear):
    def __init__(self, buffer_device):
        super().__init__(2, 2, device="meta")
        gains = torch.tensor([3.0, 5.0], device=buffer_device)
        self.register_buffer("gains", gains, persistent=False)


@pytest.mark.parametrize("overrides", [[], ["precision.compute=bfloat16"]])
def test_a_buffer_that_no_file_holds_is_kept_or_refused(overrides):
    run = Run(fvtrain.load_recipe(FINETUNE, quick(*overrides)))
    weights = nn.Linear(2, 2).state_dict()
    role = run.declare_role("kept", trainable=True)
    run.load_role(role, Blueprint(Scaled("cpu"), weights))
    assert role.module.gains.tolist() == [3, 5]
    assert torch.equal(local(role.module.weight), weights["weight"])
    with pytest.raises(UsageError, match="on the meta device, and no weights fill them: gains"):
        run.load_role(run.declare_role("lost", trainable=True), Blueprint(Scaled("meta"), weights))


@pytest.fixture
def gaussians():
    Path("gaussians.toml").write_text(GAUSSIANS)
    return "gaussians.toml"


@pytest.mark.parametrize("family", ["Gaussians", "PretrainedGaussians"])
def test_another_familys_checkpoint_gives_its_trained_weights(cli, gaussians, family):
    from fvtrain_plugins.sampling.source import open_source

    chosen = TRUSTED.replace(":Gaussians", f":{family}")
    cli(gaussians, "--set", chosen, "--output", "out")
    trained = load_file("out/latest/student.safetensors")["mean"]
    run = open_source("out", overrides=[chosen])
    run.call("setup")
    assert trained > 0.5 and torch.equal(run.roles["student"].module.mean, trained)


def test_tools_name_what_a_family_lacks(cli, gaussians):
    write_clip("clips/0.mp4", noise_clip(0))
    Path("clips/0.txt").write_text("a clip")
    cli(gaussians, "--output", "out")
    causal = ["--set", "plugins.sampler.chunk_frames=1", "--output", "causal"]
    for command, lack in [
        (["preprocess", "clips", "--recipe", gaussians, "--output", "a"], "encode, fingerprint"),
        (["plan", gaussians, "--gpus", "1"], "lacks describe, sketch, text_encoder"),
        (["export", "out", "--set", TRUSTED, "--output", "b"], "lacks export"),
        (["check", gaussians, "--set", "plugins.lora={}"], "lacks lora_targets, origin"),
        (["check", gaussians, "--set", "plugins.vsa={}"], "lacks add_gates, describe"),
        ([gaussians, *causal], "unexpected keyword argument 'cache'"),
    ]:
        printed = cli(*command, status=2).err
        assert "model family 'gaussians'" in printed and lack in printed, printed


class SwappedTarget:
    """The average as a target, by a swap of weights after another plugin's forward."""

    @hookimpl
    def student_loss(self, run, batch):
        student, sample = api.sampler_of(run).student.at(500), batch.sample
        with torch.no_grad(), run.get(api.EMA).applied(run):
            target = student(sample, torch.full((len(batch),), 500.0), batch.data["text"])
        return {"pull": (sample - target).square().mean()}


class CalledTarget:
    @hookimpl
    def configure(self, run):
        self.average = run.get(api.EMA).model_of(api.sampler_of(run).student)

    @hookimpl
    def student_loss(self, batch):
        sample, timesteps = batch.sample, torch.full((len(batch),), 500.0)
        with torch.no_grad():
            target = self.average.at(500)(sample, timesteps, api.condition_of(batch))
        return {"pull": (sample - target).square().mean()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dmd", []),
        ("dmd", ["precision.compute=bfloat16", "roles.student.recompute_every=1"]),
        ("dmd_lora", ["precision.compute=bfloat16"]),
        ("dmd_vsa", []),
        ("moe_dmd", []),
    ],
)
def test_the_average_is_a_target_whether_it_is_called_or_swapped_in(recipe, overrides):
    for target in (SwappedTarget, CalledTarget):
        early = ["run.critic_updates=1", "plugins.ema={start=0, decay=0.5}", *overrides]
        fvtrain.train(with_plugins(one_block(recipe), [target], *early), target.__name__)
    called, swapped = saved_weights("CalledTarget"), saved_weights("SwappedTarget")
    assert identical(called, swapped) and any("_ema/" in name for name in called)


def test_a_gradient_taken_on_swapped_weights_is_still_refused():
    run = built(DMD, [], "plugins.ema.start=0")
    student, latents = api.sampler_of(run).student.at(500), torch.ones(1, 12, 6, 4, 4)
    with run.get(api.EMA).applied(run):
        loss = student(latents, torch.ones(1), torch.ones(1, 2, 16)).sum()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_the_called_average_stays_the_average_while_it_is_swapped_in():
    run = built(DMD, [CalledTarget], "plugins.ema={start=0, decay=0.5}")
    train_step(run)
    average = run.plugins["CalledTarget"].instance.average.at(500)
    inputs = torch.ones(1, 12, 6, 4, 4, requires_grad=True), torch.ones(1), torch.ones(1, 2, 16)
    outside = average(*inputs)
    with torch.no_grad(), run.get(api.EMA).applied(run):
        assert torch.equal(average(*inputs), api.sampler_of(run).student.at(500)(*inputs))
    assert torch.autograd.grad(outside.sum(), inputs[0])[0].any()


def test_a_role_that_never_learns_is_named(capsys):
    class WrongPhase:
        @hookimpl
        def configure(self, run):
            self.role = run.declare_role("head", trainable=True, learns_in="critic")

        @hookimpl
        def setup(self, run):
            run.load_role(self.role, Blueprint(nn.Linear(4, 1)))

        @hookimpl
        def student_loss(self, batch):
            return {"judged": self.role.module(batch.sample).mean()}

    fvtrain.train(with_plugins(DMD, [WrongPhase], "run.steps=1"), "out")
    printed = capsys.readouterr().err
    assert "'head' has had no update in 1 steps; only a critic_loss trains it" in printed
    assert printed.count("no update") == 1


def test_a_family_that_is_half_written_is_named(cli, gaussians):
    Path("half.py").write_text(
        """
from outside_family import Gaussians
from fvtrain_plugins.api import Condition

class NoFields(Gaussians):
    def condition(self, data):
        return Condition(data["text"], given=data["latents"][:, :, :1])

class Undeclared(NoFields):
    data_fields = ()

class BareModule(Gaussians):
    def blueprint(self, run, role, weights):
        return super().blueprint(run, role, weights).module
"""
    )
    for name, message in [
        ("NoFields", "lacks data_fields"),
        ("Undeclared", "makes its condition from 'latents'"),
        ("BareModule", "not a Blueprint"),
    ]:
        chosen = ["--set", f"plugins.gaussians.plugin_file=half.py:{name}", "--output", name]
        assert message in cli(gaussians, *chosen, status=2).err


def test_two_local_plugins_implement_a_hook_of_their_file():
    Path("two.py").write_text(
        """
from fvtrain import Hook

@Hook
def votes(run): ...

class Yes:
    ask = staticmethod(votes)

    @votes.impl
    def vote(self):
        return 1
"""
    )
    chosen = [f"plugins.{name}.plugin_file=two.py:Yes" for name in "ab"]
    run = Run(with_plugins(DMD, [], *chosen))
    assert run.plugins["b"].instance.ask(run) == [1, 1]
    with pytest.raises(TypeError, match="no default"):
        Hook(lambda run, scale=1: None)


def test_an_average_that_is_called_must_be_kept():
    with pytest.raises(UsageError, match="in configure"):
        run = built(DMD, [])
        run.get(api.EMA).model_of(api.sampler_of(run).student)
    with pytest.raises(UsageError, match=r"ema\.roles: must hold student"):
        built(DMD, [CalledTarget], "plugins.ema.roles=['critic']")


def test_two_plugins_share_one_teacher():
    class Second:
        @hookimpl
        def configure(self, run):
            self.teacher = api.teacher_of(run)
            self.as_released = api.Denoiser(run, "teacher", trainable=False)

        @hookimpl
        def setup(self):
            self.as_released.load()

    class Learner:
        @hookimpl
        def configure(self, run):
            api.Denoiser(run, "teacher", trainable=True)

    run = built(DMD, [Second])
    second, dmd = run.plugins["Second"].instance, run.plugins["dmd"].instance
    assert second.teacher is dmd.teacher and second.as_released.at(500) is dmd.teacher.at(500)
    assert list(run.roles) == ["student", "critic", "teacher"]
    with pytest.raises(UsageError, match="ask for the denoiser 'teacher' in different ways"):
        built(DMD, [Learner])


def test_a_misspelt_kind_or_field_is_named():
    with pytest.raises(UsageError, match=r"kind 'obsever'\. Did you mean 'observer'"):
        Run(with_plugins(DMD, [type("Logger", (), {"kind": "obsever"})]))
    with pytest.raises(UsageError, match=r"'Loss' reads 'latent', .* Did you mean 'latents'"):
        Run(with_plugins(FINETUNE, [type("Loss", (), {"reads": ("latent",)})]))


@pytest.mark.parametrize(
    ("recipe", "setting", "mode"),
    [
        ("finetune", "roles.student.cycles=3", "roles.student.schedule=cosine_restarts"),
        ("finetune", "roles.student.power=1", "roles.student.schedule=polynomial"),
        ("dmd", "roles.critic.floor=0.1", "roles.critic.schedule=linear"),
        (
            "finetune",
            "plugins.flow_matching.logit_mean=1",
            "plugins.flow_matching.timesteps=logit_normal",
        ),
        ("finetune", "plugins.flow_matching.mode_scale=1", "plugins.flow_matching.timesteps=mode"),
        ("dmd_vsa", "plugins.vsa.interval=2", "plugins.vsa={rate=0.1, linear_steps=0}"),
    ],
)
def test_an_option_outside_its_mode_is_named(cli, recipe, setting, mode):
    outside = ["--set", "plugins.vsa.rate=0"] if "vsa" in recipe else []
    warning = f"warning: {setting.partition('=')[0]} has no effect"
    assert warning in cli("check", one_block(recipe), *outside, "--set", setting).err
    assert "no effect" not in cli("check", one_block(recipe), "--set", setting, "--set", mode).err


@Hook
def offers(run, amount):
    """A hook of a lab's own."""


def test_a_hook_that_a_plugin_declares():
    class Double:
        @offers.impl
        def any_name(self, amount):
            return 2 * amount

    class Silent:
        @offers.impl
        def offers(self):
            return None

    class Steps:
        @offers.impl
        def offers(self, run):
            return run.settings.run.steps

    class Unmarked:
        @hookimpl
        def offers(self):
            return 0

    run = Run(with_plugins(DMD, [Double, Silent, Steps]))
    assert offers(run, 5) == offers(run, amount=5) == [10, 3]
    assert offers.by_plugin(run, 5) == {"Double": 10, "Steps": 3}
    assert offers(Run(with_plugins(DMD, [])), 5) == []
    for company in ([], [Double]):
        with pytest.raises(UsageError, match=r"'Unmarked': no hook 'offers'.*@offers\.impl"):
            Run(with_plugins(DMD, [*company, Unmarked]))


def test_a_service_is_its_old_key():
    run = Run(with_plugins(DMD, []))
    assert run.get(api.SAMPLER) is run.services["sampler"] is run.find(Service("sampler"))
    assert run.find(api.PREDICTOR) is None
    with pytest.raises(UsageError, match="no plugin that provides 'predictor'"):
        run.get(api.PREDICTOR)


def test_a_plugin_that_is_installed_while_python_runs_is_found(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    recipe = fvtrain.load_recipe(FINETUNE, quick("plugins.late={}"))
    with pytest.raises(UsageError, match="no such plugin is installed"):
        Run(recipe)
    Path("late-1.dist-info").mkdir()
    Path("late-1.dist-info/METADATA").write_text("Name: late\nVersion: 1")
    Path("late-1.dist-info/entry_points.txt").write_text(
        "[fvtrain.plugins]\nlate = sample_plugins:Regulariser"
    )
    assert "late" in Run(recipe).plugins


@pytest.mark.parametrize(
    ("service", "method", "hook"),
    [
        ("adapter.lab", "adapt", api.adapt_blueprint),
        ("monitor", "count", api.on_model_call),
        ("lab", "exported_options", api.on_export),
    ],
)
def test_a_method_that_is_no_longer_found_by_its_name_is_refused(service, method, hook):
    def check(function):
        recipe = fvtrain.load_recipe(FINETUNE, ["plugins.lab={}", "plugins.perf.enabled=false"])
        recipe.classes["lab"] = type("Lab", (), {"provides": (service,), method: function})
        Run(recipe)

    with pytest.raises(UsageError, match=f"'lab': nothing calls {method}; mark it @{hook.name}"):
        check(lambda self, run: None)
    check(hook.impl(lambda self, run: None))
