import json
from html.parser import HTMLParser
from pathlib import Path

import av
import pytest
import torch

from fvtrain import UsageError, load_recipe
from fvtrain.plugins.loading import load_plugins
from fvtrain_plugins.evaluation.watch import CollapseWatch, vital_signs
from fvtrain_plugins.nano import world
from helpers import MAIN, build, identical, plugin, read_log, saved_weights, train
from made_data import SMALL_STEP, shorten_judge
from shallow import one_block

pytestmark = pytest.mark.slow

PROMPTS = ["a red disc moving left", "a green ring moving down"]
ON = [f"plugins.validation={{enabled = true, prompts = {PROMPTS}, seeds = [0, 1], every = 2}}"]
ONE_PROMPT = f"plugins.validation.prompts={PROMPTS[:1]}"
ONE_VIDEO = [ONE_PROMPT, "plugins.validation.seeds=[0]"]
WATCH = [*ON, "plugins.collapse_watch.enabled=true"]


def frames(path):
    with av.open(str(path)) as container:
        pixels = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return torch.stack(list(map(torch.from_numpy, pixels))), container.metadata["title"]


@pytest.mark.parametrize(("weights", "steps"), [("ema", [0, 2, 3]), ("raw", [2, 3])])
def test_it_makes_the_videos_that_sample_makes(cli, weights, steps):
    options = (
        f"plugins.validation={{schedules = ['FPPP', 'F'], steps = [2], weights = '{weights}'}}"
    )
    fast = ["plugins.ema.start=1", "roles.student.lr=0.01", "plugins.validation.batch=1"]
    when = f"run.steps={steps[-1]}", f"plugins.validation.at_start={str(0 in steps).lower()}"
    train(one_block(MAIN), "out", *ON, options, *fast, *when, SMALL_STEP)
    folders = sorted(Path("out/samples").iterdir())
    assert [folder.name for folder in folders] == [f"step_{step:05d}" for step in steps]
    assert len(list(folders[0].glob("*.mp4"))) == 3 * 2 * 2
    given = [part for prompt in PROMPTS for part in ("--prompt", prompt)]
    cli("sample", "out", *given, "--seed", 1, "--output", "again", *["--raw"] * (weights == "raw"))
    video, caption = frames(folders[-1] / "FPPP_prompt1_seed1.mp4")
    assert caption == PROMPTS[1] and torch.equal(video, frames("again/00001.mp4")[0])
    assert not torch.equal(video, frames(folders[-1] / "F_prompt1_seed1.mp4")[0])


def test_it_takes_the_training_timesteps_and_sparsity():
    run = build(
        one_block("dmd_vsa"),
        *ON,
        *ONE_VIDEO,
        "plugins.validation.steps=[2, 4]",
        "plugins.vsa.rate=0.25",
    )
    seen, run.directory = set(), Path.cwd()

    def note(module, inputs, extras):
        seen.add((inputs[1][0].item(), extras["sparse"]((6, 2, 2), run.device).kept))

    run.roles["student"].module.register_forward_pre_hook(note, with_kwargs=True)
    run.call("on_start")
    assert seen == {(timestep, 12) for timestep in (1000, 757, 750, 500, 250)}


def train_at_each_layout(recipe, layouts, *overrides):
    for layout in layouts:
        train(recipe, layout, *overrides, f"parallel.{layout}=2")


def test_ranks_share_the_videos_and_agree_with_one_process(on_two_ranks):
    teacher = "plugins.collapse_watch={reference = 'teacher', teacher_steps = 2}"
    settings = [*WATCH, teacher, ONE_PROMPT, "plugins.validation.seeds=[0, 1, 2]", SMALL_STEP]
    settings += ["run.steps=1", "checkpoint.enabled=false"]
    layouts, index = ["shard", "sequence"], "samples/step_00001/videos.json"
    train(one_block("dmd"), "one", *settings)
    on_two_ranks(train_at_each_layout, one_block("dmd"), layouts, *settings)
    for layout in layouts:
        assert Path("one", index).read_text() == Path(layout, index).read_text()
        assert read_log(layout)[-1] == pytest.approx(read_log("one")[-1], rel=1e-3)


def test_observers_change_no_weight():
    observers = [f"plugins.{name}.enabled=false" for name in ("perf", "watchdog")]
    common = ["plugins.ema.start=1", "run.steps=2", SMALL_STEP]
    train(one_block(MAIN), "bare", *common, *observers)
    loggers = [f"plugins.{name}={{}}" for name in ("tensorboard", "swanlab", "wandb")]
    watched = [*WATCH, "plugins.validation.every=1", "plugins.profiler.steps=[1, 1]", *loggers]
    train(one_block(MAIN), "watched", *common, *watched, ONE_PROMPT)
    assert identical(saved_weights("bare"), saved_weights("watched"))


@pytest.mark.parametrize(
    "name", ["ema", "jsonl", "perf", "watchdog", "collapse_watch", "before_after", "validation"]
)
def test_each_optional_plugin_of_the_main_job_can_be_switched_off_alone(monkeypatch, name):
    shorten_judge(monkeypatch)
    assert name in load_plugins(load_recipe(MAIN))
    small = "plugins.before_after={enabled = true, samples = 4, teacher_steps = 1}"
    brief = ["run.steps=1", "checkpoint.enabled=false", "plugins.validation.at_start=false"]
    brief += [SMALL_STEP, ONE_PROMPT, "plugins.collapse_watch.teacher_steps=1"]
    run = train(one_block(MAIN), "out", *WATCH, *brief, small, f"plugins.{name}.enabled=false")
    assert name not in run.plugins and run.roles["student"].updates == 1


def test_each_sign_follows_its_own_kind_of_damage():
    watch = CollapseWatch(CollapseWatch.Options())
    real = world.film([world.SCENES[0]] * 4, torch.rand(4, 3, generator=torch.manual_seed(0)))
    blurred = torch.nn.functional.avg_pool3d(real + 1, (1, 5, 5), 1, (0, 2, 2)) - 1
    spoilt = {
        "motion": real[:, :, :1].expand_as(real),
        "saturation": real.amax(1, keepdim=True).expand_as(real),
        "sharpness": blurred,
        "diversity": real[:1].expand_as(real),
    }
    sound = vital_signs([watch.summarise(video) for video in real], 4)
    for name, videos in spoilt.items():
        actual = vital_signs([watch.summarise(video) for video in videos], 4)
        assert min(actual, key=lambda sign: actual[sign] / sound[sign]) == name
        assert actual[name] < sound[name] / 1.5


def test_the_watch_fires_on_a_collapse_keeps_the_last_healthy_step_and_stops(capsys):
    settings = [
        *(*WATCH, plugin("freeze", "Freeze"), "run.steps=60", "roles.student.lr=1e-3"),
        *("plugins.ema.enabled=false", "checkpoint.every=2", "checkpoint.keep=1", SMALL_STEP),
        "plugins.collapse_watch={reference = 'start', keep_best = true, stop_after = 3}",
    ]
    train(one_block("dmd"), "out", *settings, stop_after=3)
    run = train(one_block("dmd"), "out", *settings, resume=True)
    log = [entry for entry in read_log("out") if "watch/warning" in entry]
    assert [entry["watch/warning"] for entry in log] == [0] * (len(log) - 3) + [1] * 3
    assert "FF motion is" in capsys.readouterr().err and run.step == log[-1]["student_step"] + 1
    best = log[-4]["student_step"]
    kept = sorted(int(path.name[-5:]) for path in Path("out").glob("checkpoint_*"))
    assert kept == [best, run.step] and log[-1]["watch/best_step"] == best


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("plugins.validation.schedules=['FP']", "needs a Predictor"),
        ("plugins.validation.seeds=[3]", "two or more"),
        ("plugins.validation.path=absent.txt", "absent.txt"),
        ("plugins.collapse_watch.reference=teacher", "no teacher"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UsageError, match=message):
        build("finetune", *WATCH, override)


def test_a_report_holds_everything_and_keeps_captions_as_text(cli):
    caption = '<script>alert(1)</script> & "../x"'
    common = [*ON, f"plugins.validation.prompts=[{json.dumps(caption)}]", "plugins.sampler.steps=2"]
    common.append("checkpoint.enabled=false")
    train(one_block("finetune"), "a", *common, "plugins.profiler.trace=false")
    train(one_block("finetune"), "b", *common, "roles.student.lr=0.125")
    with Path("b/train_log.jsonl").open("a") as log:
        log.write('{"student_step": 4, "flow')
    cli("report", "a", "b", "--output", "page.html")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("page.html").read_text())
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 2 * 2 * 3 and all(s.startswith("data:video/mp4") for s in sources)
    assert [tag for tag, _ in tags].count("script") == 1  # the page's own
    assert texts.count(caption) == 2
    assert {"flow_loss", "student_update", "roles.student.lr", "0.125"} <= {*texts}
    assert "run.steps" not in texts
    assert "no run folder" in cli("report", "nowhere", status=2).err
