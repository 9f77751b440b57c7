import re
import runpy
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from fvtrain import hooks, shipped_recipes
from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_options_page_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "scripts" / "write_options.py"))
    text = "\n".join(script["page"]()) + "\n"
    assert script["PAGE"].read_text() == text, "run make docs"
    assert script["SHIPPED"].read_text().split() == list(shipped_recipes()), "run make docs"
    assert "|  |" not in text, "an option has no description"


def test_every_hook_and_command_is_documented():
    names = [name for name, value in vars(hooks).items() if hasattr(value, "fvtrain_spec")]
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
