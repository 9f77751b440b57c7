"""One run starts from another, and a checkpoint knows what it stands on."""

import io
import json
import re
import shutil
from contextlib import chdir, redirect_stderr
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fvtrain.cli
import helpers
from fvtrain import UsageError, fingerprint, load_recipe
from fvtrain_plugins.sampling.source import open_source
from fvtrain_plugins.weights.files import read_metadata
from helpers import MAIN, build, flags, identical, plugin, quick, read_log, saved_weights
from processes import on_ranks
from released.commands import sample_of
from shallow import one_block

pytestmark = pytest.mark.slow
FINETUNE, STAGE1 = one_block("finetune"), one_block("predictor_v4_stage1")
SHORT = ("run.steps=2", "run.global_batch=1")
LORA = "plugins.lora={rank=2, alpha=6}"
FAST = "roles.student={lr=0.01, warmup=0, schedule='constant'}"
NO_SAVE = "checkpoint.enabled=false"
STILL = "roles.student.lr=0"
OTHER_FULL = "plugins.predictor_v4.allow_other_full=true"
BIDIRECTIONAL = "plugins.wan.allow_bidirectional_start=true"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
QUERY = "blocks.0.attn1.to_q"


def start_from(*runs):
    return f"plugins.stored_weights.runs={json.dumps([str(run) for run in runs])}"


def cheaper(recipe):
    """Overrides for one update of the critic, and two chunks, in the recipes that have those."""
    values = load_recipe(recipe).values
    overrides = ["run.critic_updates=1"] * bool(values.get("run", {}).get("critic_updates"))
    is_causal = values.get("plugins", {}).get("sampler", {}).get("chunk_frames") == 2
    return overrides + ["plugins.wan.frames=4"] * is_causal


def train(recipe, output, *overrides, **options):
    return helpers.train(recipe, output, *cheaper(recipe), *overrides, **options)


def weights_of(run, role="student"):
    return run.roles[role].module.state_dict()


@pytest.fixture
def stage(cli):
    def run(recipe, output, *overrides, start=(), status=0):
        starts = [part for each in start for part in ("--from", each)]
        settings = flags(quick(*SHORT, *cheaper(recipe), *overrides))
        return cli(recipe, *settings, *starts, "--output", output, status=status).err

    return run


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    train(one_block("self_forcing_dmd"), folder, *SHORT, FAST, "plugins.ema.start=0")
    return folder


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    return train(FINETUNE, tmp_path_factory.mktemp("fine_tune"), *SHORT, FAST).directory


@pytest.fixture
def tuned(fine_tune):
    """A fine-tune in the folder `a`, and its weights."""
    shutil.copytree(fine_tune, "a", symlinks=True)
    return load_file("a/latest/student.safetensors")


@pytest.fixture(scope="module")
def unbroken_dmd(tmp_path_factory, fine_tune):
    folder = tmp_path_factory.mktemp("unbroken_dmd")
    train(one_block("dmd"), folder, *SHORT, start_from(fine_tune))
    return saved_weights(folder)


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory, distilled):
    """A Predictor's run on `distilled`, and what it printed."""
    folder, settings = tmp_path_factory.mktemp("stage1"), flags(quick(*SHORT, *cheaper(STAGE1)))
    with redirect_stderr(io.StringIO()) as printed:
        arguments = [STAGE1, *settings, "--from", str(distilled), "--output", str(folder)]
        assert fvtrain.cli.main(arguments) == 0
    return folder, printed.getvalue()


@pytest.fixture
def stage1(first_stage):
    shutil.copytree(first_stage[0], "stage1", symlinks=True)
    return first_stage[1]


def test_the_three_stages_chain_with_no_other_setting(stage, distilled, stage1):
    said = stage1
    assert f"student: EMA weights of student from {distilled}/checkpoint_final, step 2" in said
    assert "predictor: not from an earlier run" in said
    said = stage(one_block(MAIN), "joint", STILL, start=["stage1"])
    assert "student: the frozen student from" in said and "predictor: raw weights" in said
    assert "warning" not in said and f"({distilled}/checkpoint_final/student_ema." in said
    average = load_file(distilled / "latest/student_ema.safetensors")
    assert not identical(average, load_file(distilled / "latest/student.safetensors"))
    assert identical(load_file("joint/latest/student.safetensors"), average)

    run = build(one_block(MAIN), start_from(distilled, "stage1"))
    assert identical(weights_of(run, "critic"), load_file(distilled / "latest/critic.safetensors"))
    assert identical(
        run.roles["predictor"].weights, load_file("stage1/latest/predictor.safetensors")
    )


def test_the_last_run_wins_and_the_command_line_beats_both(distilled, tuned):
    recipe, average = one_block("dmd"), load_file(distilled / "latest/student_ema.safetensors")

    def start(*overrides):
        return weights_of(build(recipe, "plugins.nano.allow_other_world=true", *overrides))

    assert identical(start(start_from(distilled, "a")), tuned)
    assert identical(start(start_from("a", distilled)), average)
    own = "plugins.wan.roles.student.weights=a/latest/student.safetensors"
    assert identical(start(own, start_from(distilled)), tuned)


def test_a_frozen_role_is_carried_but_a_recipe_keeps_the_teacher_that_it_names(tuned):
    teacher = "plugins.wan.roles.teacher.weights=a/latest/student.safetensors"
    train(one_block("ode_init"), "ode", *SHORT, teacher, "plugins.ode_regression.substeps=1")
    run = build(one_block("self_forcing_dmd"), start_from("ode"))
    assert identical(weights_of(run), load_file("ode/latest/student.safetensors"))
    assert identical(weights_of(run, "teacher"), tuned)
    stock = Path(FINETUNE).parents[1] / "weights"
    Path("own.toml").write_text(
        f"extends = '{one_block('self_forcing_dmd')}'\nplugins.wan.roles.teacher.model = '{stock}'"
    )
    assert identical(
        weights_of(build("own.toml", start_from("ode")), "teacher"), load_file(stock / WEIGHTS)
    )


def test_adapters_are_merged_gone_on_with_or_stacked(cli, stage, tuned):
    stage(FINETUNE, "b", LORA, FAST, start=["a"])
    adapter = load_file("b/latest/student.safetensors")
    down, up = (adapter[f"{QUERY}.lora_{part}.student.weight"] for part in "AB")
    expected = tuned[f"{QUERY}.weight"] + 3 * up @ down
    assert not torch.allclose(expected, tuned[f"{QUERY}.weight"])
    cli("export", "b", "--adapter", "--output", "b_adapter")
    cli("export", "b", "--output", "b_merged")
    later = {
        "merged into its weights": [],
        "adapter starts as": ["plugins.lora={rank=4, alpha=1}"],
        "is merged into": ["plugins.lora.rank=1"],
    }
    for number, (words, overrides) in enumerate(later.items()):
        for source in ("b", "b_adapter", "b_merged"):
            name = f"{source}_{number}"
            said = stage(FINETUNE, name, STILL, "run.steps=1", *overrides, start=[source])
            assert (words in said) == (source != "b_merged")
            cli("export", name, "--output", f"{name}_export")
            exported = load_file(f"{name}_export/{WEIGHTS}")
            torch.testing.assert_close(exported[f"{QUERY}.weight"], expected)
            assert torch.equal(exported["proj_out.weight"], tuned["proj_out.weight"])


def test_a_lora_keeps_the_stored_model_that_it_was_trained_on(cli, tuned):
    base = "plugins.stored_weights.roles.student=a/latest/student.safetensors"
    train(FINETUNE, "lora", *SHORT, LORA, STILL, base)
    cli("export", "lora", "--output", "export")
    assert identical(load_file(f"export/{WEIGHTS}"), tuned)
    assert torch.equal(sample_of("lora"), sample_of("a"))

    state = Path("lora/latest/state.json")  # as version 1 has it, with only the recipe to go by
    old = {
        k: v for k, v in json.loads(state.read_text()).items() if k not in ("bases", "directory")
    }
    state.write_text(json.dumps(old | {"format_version": 1}))
    sums = Path("lora/latest/checksums.json")
    resealed = {"state.json": fvtrain.formats.checkpoint.checksum(state)}
    sums.write_text(json.dumps(json.loads(sums.read_text()) | resealed))
    assert torch.equal(sample_of("lora"), sample_of("a"))


@pytest.mark.parametrize(
    "base",
    [
        "plugins.stored_weights.roles.student=a/latest/student.safetensors",
        "plugins.wan.roles.student.weights=a/latest/student.safetensors",
        start_from("a"),
    ],
)
def test_a_changed_base_is_refused(cli, tuned, base):
    train(FINETUNE, "lora", *SHORT, LORA, base, stop_after=1)
    train(FINETUNE, "a", *SHORT, FAST, "run.steps=3", resume=True)
    shutil.rmtree("lora/bases")  # as in a run of release 0.2, which kept no copy
    commands = [
        ("resume", "lora"),
        ("sample", "lora", "--prompt", "a", "--output", "out"),
        ("eval", "lora"),
        ("export", "lora", "--output", "out"),
        (FINETUNE, "--from", "lora", "--output", "next"),
    ]
    for command in commands:
        assert "the base of role 'student' has changed" in cli(*command, status=2).err
    lenient = "plugins.stored_weights.bases.student.strict=false"
    assert "warning: the base" in cli("export", "lora", "--set", lenient, "--output", "out").err
    assert "warning: the base" in cli("resume", "lora", "--allow-changes").err


def test_one_changed_value_of_a_teacher_is_noticed(tuned):
    save_file(tuned, "teacher.safetensors")
    settings = (*SHORT, "plugins.wan.roles.teacher.weights=./teacher.safetensors")
    train(one_block("dmd"), "out", *settings, stop_after=1)
    changed = tuned[f"{QUERY}.weight"].clone()
    changed[17, 40] *= 1.01
    save_file(tuned | {f"{QUERY}.weight": changed}, "teacher.safetensors")
    with pytest.raises(UsageError, match="the base of role 'teacher' has changed"):
        train(one_block("dmd"), "out", *settings, resume=True)


def _fingerprints(overrides):
    run = build(FINETUNE, *overrides)
    whole = load_file(Path(FINETUNE).parents[1] / "weights" / WEIGHTS)
    found = [fingerprint(each, run.ranks) for each in (whole, run.roles["student"].weights)]
    Path(f"found_{run.ranks.rank}").write_text(json.dumps(found))


def test_a_fingerprint_depends_on_the_values_alone():
    whole, ranks = load_file(Path(FINETUNE).parents[1] / "weights" / WEIGHTS), build(FINETUNE).ranks
    expected = fingerprint(whole, ranks)
    assert fingerprint({n: t.bfloat16() for n, t in reversed(whole.items())}, ranks) == expected
    weight = whole[f"{QUERY}.weight"]
    others = (weight.T, weight.flip(0), weight.flip(1), -weight, weight.flatten())
    assert len({fingerprint(whole | {f"{QUERY}.weight": w}, ranks) for w in (weight, *others)}) == 6
    for layout in ("parallel.shard=2", "parallel.replicate=2"):
        on_ranks(2, _fingerprints, [layout])
        assert {Path(f"found_{rank}").read_text() for rank in (0, 1)} == {
            json.dumps([expected] * 2)
        }


def test_a_role_that_learns_in_full_outlives_its_start(cli, distilled):
    shutil.copytree(distilled, "first", symlinks=True)
    train(STAGE1, "second", *SHORT, start_from("first"))
    closing = "plugins.before_after={enabled=true, samples=48, teacher_steps=1}"
    settings = flags(quick(*SHORT, *cheaper(one_block(MAIN)), closing))
    command = (one_block(MAIN), *settings, "--from", "first", "--from", "second")
    cli(*command, "--output", "whole")
    cli(*command, "--output", "parts", "--stop-after", 1)
    shutil.rmtree("first")
    shutil.rmtree("second")
    assert "before_after shows no start" in cli(*command, "--output", "parts", "--resume").err
    assert identical(saved_weights("whole"), saved_weights("parts"))
    header = "latest/predictor.safetensors"
    one, other = (read_metadata(Path(run, header)) for run in ("whole", "parts"))
    assert one | {"full_source": ""} == other | {"full_source": ""}


@pytest.mark.parametrize(
    "start",
    [
        "plugins.wan.roles.student.weights=a/latest/student.safetensors",
        "plugins.wan.roles.student.weights=a/copy.safetensors",
        "plugins.stored_weights.roles.student=a/latest/student.safetensors",
        start_from("a/latest"),
    ],
)
def test_the_same_command_goes_on_once_the_link_to_its_start_is_gone(tuned, unbroken_dmd, start):
    save_file(tuned, "a/copy.safetensors")
    train(one_block("dmd"), "parts", *SHORT, start, stop_after=1)
    shutil.rmtree("a")
    train(one_block("dmd"), "parts", *SHORT, start, resume=True)
    assert identical(unbroken_dmd, saved_weights("parts"))


def test_a_base_that_has_moved_is_named_and_can_be_pointed_to(cli, tuned):
    train(FINETUNE, "lora", *SHORT, LORA, FAST, start_from("a"), stop_after=1)
    expected = sample_of("lora")
    Path("a").rename("b")
    shutil.rmtree("lora/bases")
    assert "student.safetensors is gone" in cli("resume", "lora", status=2).err
    moved = "plugins.stored_weights.bases.student.files=['b/latest/student.safetensors']"
    cli("export", "lora", "--set", moved, "--output", "export")
    torch.testing.assert_close(sample_of("export"), expected, atol=1e-4, rtol=1e-4)
    assert "warning" not in cli("resume", "lora", "--set", moved).err
    cli("export", "lora", "--output", "again")


def test_an_adapter_named_beside_a_whole_model_is_merged_over_it_or_refused(cli, stage, tuned):
    down, up = torch.ones(1, 64), torch.full((64, 1), 0.5)
    save_file({f"{QUERY}.lora_A.weight": down, f"{QUERY}.lora_B.weight": up}, "l.safetensors")
    over, under = (
        "plugins.stored_weights.roles.student=l.safetensors",
        "plugins.stored_weights.bases.student.files=['l.safetensors']",
    )
    stage(FINETUNE, "b", STILL, under, start=["a"])
    for number, source in enumerate([("a", "--set", over), ("a", "--set", under), ("b",)]):
        cli("export", *source, "--output", number)
        found = load_file(f"{number}/{WEIGHTS}")[f"{QUERY}.weight"]
        torch.testing.assert_close(found, tuned[f"{QUERY}.weight"] + 0.5)
    hidden = "plugins.wan.roles.student.weights=l.safetensors"
    assert "would not be used" in cli("export", "a", "--set", hidden, "--output", "c", status=2).err


def test_an_allowed_change_of_a_carried_teacher_takes_effect(stage, tuned):
    Path("mine.toml").write_text(f"extends = '{one_block('dmd')}'\n")
    stage("mine.toml", "first")
    settings = (*SHORT, start_from("first"))
    train("mine.toml", "out", *settings, stop_after=1)
    with Path("mine.toml").open("a") as file:
        file.write("plugins.wan.roles.teacher.weights = 'a/latest/student.safetensors'")
    run = train("mine.toml", "out", *settings, NO_SAVE, resume=True, allow_changes=True)
    assert identical(weights_of(run, "teacher"), tuned)


def test_a_sparse_model_starts_a_dense_one_only_when_asked(stage):
    stage(one_block("finetune_vsa"), "sparse")
    assert "to_gate_compress" in stage(FINETUNE, "dense", start=["sparse"], status=2)
    lenient = "plugins.wan.roles.student.strict=false"
    assert "2 tensors dropped" in stage(FINETUNE, "dense", lenient, NO_SAVE, start=["sparse"])


def test_a_predictor_with_another_full_is_refused(cli, stage, distilled, stage1):
    init = "plugins.predictor_v4.init=stage1/latest/predictor.safetensors"
    said = stage(one_block(MAIN), "joint", init, status=2)
    assert re.search(r"trained on the Full \S+student_ema.* Full is \S+self_forcing_dmd.pt", said)
    for ranks in (1, 2):
        command = ("check", one_block(MAIN), "--ranks", ranks)
        assert "allow_other_full" in cli(*command, "--set", init, status=2).err
        cli(*command, "--from", "stage1")
    stage(one_block(MAIN), "joint", init, FAST, "plugins.ema.start=0", OTHER_FULL)

    cli("export", "joint", "--output", "export")
    for source in ("joint", "export"):
        said = stage(STAGE1, f"after_{source}", "run.steps=1", NO_SAVE, start=[source])
        assert "warning" not in said
    alone = shutil.copy("joint/latest/predictor.safetensors", "alone.safetensors")
    said = stage(STAGE1, "apart", "run.steps=1", f"plugins.predictor_v4.init=./{alone}", status=2)
    assert "joint, step 2 (fingerprint" in said
    other = f"plugins.stored_weights.roles.student={distilled}/latest/student.safetensors"
    for command in (("export",), ("sample", "--prompt", "a")):
        said = cli(*command, "stage1", "--set", other, "--output", "mixed", status=2).err
        assert "allow_other_full" in said


def test_the_shipped_predictor_knows_its_full(capsys):
    build("predictor_v4_only")
    assert "warning" not in capsys.readouterr().err
    other = "plugins.wan.roles.student.weights=fvtrain_plugins:nano/weights/causal_init.pt"
    with pytest.raises(UsageError, match=r"self_forcing_dmd\.pt .*causal_init\.pt"):
        build("predictor_v4_only", other)


def test_a_predictor_is_cut_from_full_as_adapted(stage, tuned):
    stage(one_block("self_forcing_dmd"), "lora", LORA, FAST, "plugins.ema.enabled=false")
    run = build(STAGE1, LORA, start_from("lora"))
    full = weights_of(run)
    change = full[f"{QUERY}.lora_B.student.weight"] @ full[f"{QUERY}.lora_A.student.weight"]
    assert change.abs().max() > 1e-4
    expected = full[f"{QUERY}.base_layer.weight"] + 3 * change
    torch.testing.assert_close(weights_of(run, "predictor")[f"{QUERY}.weight"], expected)

    untrained = "plugins.predictor_v4.init=false"
    assert "warning" not in stage(one_block(MAIN), "joint", LORA, FAST, untrained, start=["lora"])
    assert "warning" not in stage(STAGE1, "merged", start=["joint"])
    whole = "plugins.stored_weights.roles.student=a/latest/student.safetensors"
    replaced = open_source("merged", overrides=[whole, OTHER_FULL])
    replaced.call("setup")
    assert identical(weights_of(replaced), tuned)


def test_experts_start_from_one_model_and_never_the_other_way(stage, tuned):
    run = build(one_block("moe_dmd"), start_from("a"))
    assert all(identical(weights_of(run, f"student_{side}"), tuned) for side in ("high", "low"))
    stage(one_block("moe_finetune"), "two")
    assert "has two experts" in stage(FINETUNE, "one", start=["two"], status=2)


def test_a_shared_base_takes_both_adapters(stage):
    stage(one_block("dmd_lora"), "first", "plugins.ema.enabled=false")
    run = build(one_block("dmd_lora"), start_from("first"))
    for role in ("student", "critic"):
        assert identical(run.roles[role].weights, load_file(f"first/latest/{role}.safetensors"))
    with pytest.raises(UsageError, match="start from different weights"):
        build(one_block("dmd_lora"), start_from("first"), "plugins.lora.rank=2")


def test_a_role_of_an_outside_plugin_is_carried(stage):
    Path("line.toml").write_text("roles.student.lr = 0.1")
    own = plugin("line", "Line")
    stage("line.toml", "first", own)
    stage("line.toml", "second", own, STILL, start=["first"])
    assert identical(saved_weights("first"), saved_weights("second"))


def test_mistakes_in_from_are_named_before_anything_is_written(stage, tuned):
    assert "is no run folder" in stage(FINETUNE, "out", start=["absent"], status=2)
    own = "plugins.wan.roles.student.weights=a/latest/student.safetensors"
    assert "takes anything from" in stage(FINETUNE, "out", own, start=["a"], status=2)
    assert not Path("out").exists()
    with Path("a/latest/student.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    assert "is damaged" in stage(FINETUNE, "out", start=["a"], status=2)


def test_a_key_that_does_not_fit_the_file_is_found_by_check_and_can_be_unset(cli, tuned):
    Path("old.toml").write_text(
        f"extends = '{STAGE1}'\nplugins.wan.roles.student.key = 'generator_ema'"
    )
    own, key = (
        "plugins.wan.roles.student.weights=a/latest/student.safetensors",
        "plugins.wan.roles.student.key",
    )
    assert f"--unset {key}" in cli("check", "old.toml", "--set", own, status=2).err
    cli("check", "old.toml", "--set", own, "--unset", key, "--set", BIDIRECTIONAL)
    Path("new.toml").write_text(f"extends = 'old.toml'\nunset = ['{key}']")
    assert identical(weights_of(build("new.toml", own, BIDIRECTIONAL)), tuned)
    assert f"Did you mean '{key}'" in cli("check", "old.toml", "--unset", f"{key}y", status=2).err


def test_the_real_stage_one_trains_from_a_safetensors_file(stage, tuned):
    Path("p.txt").write_text("a red ring moving up")
    at_nanos_size = [
        *("plugins.nano={}", "plugins.prompts.path=p.txt", "parallel={replicate=1, shard=1}"),
        "plugins.wan={model='fvtrain_plugins:nano/weights', frames=6, height=16, width=16}",
        "plugins.predictor_v4.source_blocks=[0]",
    ]
    own = "plugins.wan.roles.student.weights=a/latest/student.safetensors"
    stage("wan/predictor_v4_stage1", "out", *at_nanos_size, own, BIDIRECTIONAL, NO_SAVE)
    assert read_log("out")[-1]["predictor_step"] == 2


def _sample_in_bf16(recipe, precision):
    from fvtrain_plugins.evaluation import validation

    videos = []
    validation.write_video = lambda path, video, *_: videos.append(video)
    watch = (
        "plugins.validation={enabled=true, prompts=['a red ring moving up'], seeds=[3], batch=1}"
    )
    run = train(one_block(recipe), "out", *SHORT, watch, precision, "plugins.ema.start=0")
    for source in ("out", "export"):
        video = run.services["family"].codec.decode(sample_of(source))[0]
        assert torch.equal(video, videos[-1]), (recipe, precision, source)
        if source == "out":
            adapter = ["--adapter"] * ("lora" in recipe)
            assert fvtrain.cli.main(["export", "out", "--output", "export", *adapter]) == 0


def _sample_in_each_precision():
    for recipe, key in product((MAIN, "dmd_lora"), ("compute", "frozen")):
        Path(recipe, key).mkdir(parents=True)
        with chdir(Path(recipe, key)):
            _sample_in_bf16(recipe, f"precision.{key}=bfloat16")


def test_sample_makes_validations_video_in_any_precision():
    on_ranks(1, _sample_in_each_precision)


def test_stored_weights_for_an_unknown_role_are_refused():
    misspelt = f"plugins.stored_weights.roles.studnet={Path(FINETUNE).parents[1]}/weights/{WEIGHTS}"
    with pytest.raises(UsageError, match=r"stored_weights\.roles\.studnet: no such role.*student"):
        fvtrain.Run(load_recipe(FINETUNE, [misspelt]))


def test_a_stage_is_planned_before_its_starting_weights_exist(cli):
    def peak(*overrides):
        printed = cli("plan", FINETUNE, *flags(quick(*overrides)), "--gpus", 1, "--json").out
        return json.loads(printed)["peak_gib"]

    assert peak("plugins.stored_weights.roles.student=./later/student.safetensors") == peak()
