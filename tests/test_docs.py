import re
import runpy
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from fvtrain import Hook, Location, hooks
from fvtrain.config.recipe import shipped_recipes
from fvtrain_plugins import api
from helpers import ROOT, flags, quick, read_log
from write_plans import rows_on_page

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_options_page_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "scripts" / "write_options.py"))
    text = "\n".join(script["page"]()) + "\n"
    assert script["PAGE"].read_text() == text, "run make docs"
    assert script["SHIPPED"].read_text().split() == list(shipped_recipes()), "run make docs"
    assert "|  |" not in text, "an option has no description"


def test_the_table_of_combinations_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "write_combinations.py"))
    assert script["PAGE"].read_text() == script["page"](), "run make docs"


def test_the_walk_throughs_have_the_planned_figures():
    plans = {name: row.split("|")[2:-1] for name, row in rows_on_page().items()}
    stages = re.findall(r"\| `(wan/\w+)` \|.*?\|(.*)\|\n", (ROOT / "docs/real_job.md").read_text())
    assert len(stages) == 5
    for name, figures in stages:
        gpus, _, needed, *_, hours = (cell.split()[0] for cell in plans[name])
        assert figures.replace("|", " ").split() == [gpus, needed, hours]
    _, _, needed, *_, hours = map(str.strip, plans["wan/finetune_lora"])
    assert f"{needed} GiB and {hours} hours" in (ROOT / "docs/own_lora.md").read_text()


def test_every_hook_and_command_is_documented():
    names = [name for name, value in vars(hooks).items() if hasattr(value, "fvtrain_spec")]
    names += [name for name, value in vars(api).items() if isinstance(value, Hook)]
    assert [n for n in names if f"`{n}(" not in (ROOT / "docs/plugins.md").read_text()] == []
    manual = "".join(page.read_text() for page in PAGES)
    commands = entry_points(group="fvtrain.commands").names
    assert [name for name in commands if f"fvtrain {name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_recipe_examples_are_valid(cli):
    examples = [*blocks("recipes.md", "toml"), *blocks("watching.md", "toml")]
    assert len(examples) == 3
    for example in examples:
        Path("example.toml").write_text(example)
        cli("check", "self_forcing_dmd", "--overlay", "example.toml")


def test_the_example_of_naming_weights(cli):
    nano = Location("fvtrain_plugins:nano/swerve_weights").path
    shutil.copy(nano / "self_forcing_dmd.pt", "model.pt")
    (example,) = blocks("weights.md", "toml")
    Path("example.toml").write_text(re.sub(r"Wan-AI/[\w.-]+", str(nano), example))
    chosen = ["--overlay", "example.toml", *flags(quick("run.steps=1"))]
    said = "".join(cli("self_forcing_dmd", *chosen, "--output", "out"))
    assert re.search(r"student: 'generator_ema' of \S*model.pt", said)
    assert re.search(r"critic: 'critic' of \S*model.pt", said)


def test_the_method_guide_quotes_the_example_and_its_recipe_trains(cli):
    example = ROOT / "plugins" / "example"
    source = "".join(path.read_text() for path in example.rglob("*consistency.py"))
    excerpts = blocks("new_method.md", "py")
    assert len(excerpts) == 6
    assert [each for each in excerpts if "".join(each.split()) not in "".join(source.split())] == []
    Path("consistency.toml").write_text(*blocks("new_method.md", "toml"))
    cli("consistency.toml", *flags(quick("run.steps=1")), "--output", "out")
    assert read_log("out")[-1]["consistency_loss"] > 0


def test_the_family_guides_model_trains_and_samples(cli):
    Path("tiny.py").write_text(*blocks("new_family.md", "python"))
    Path("tiny.toml").write_text(*blocks("new_family.md", "toml"))
    for line in blocks("new_family.md", "sh")[0].splitlines():
        cli(*line.split()[1:])
    assert Path("videos/00000.mp4").stat().st_size


def test_the_example_of_a_declared_hook(cli):
    Path("brevity.py").write_text(*blocks("plugins.md", "python"))
    chosen = quick("run.steps=1", "plugins.brevity.plugin_file=brevity.py:Brevity")
    cli("finetune", *flags(chosen), "--output", "out")
    assert read_log("out")[-1]["reward"] == 1 / 5


def test_the_map_names_every_folder_and_only_what_is_there():
    text, package = (ROOT / "docs" / "code_map.md").read_text(), ROOT / "plugins/fvtrain_plugins"
    folders = [path.parent.name for path in package.glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}/`" not in text] == []
    assert all((package / name).is_file() for name in re.findall(r"\w+/\w+\.py", text))
