"""Writes docs/options.md and the list of shipped recipes. `make docs` runs it; tests check both."""

from collections.abc import Iterator
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import BaseModel

from fvtrain.config.recipe import shipped_recipes
from fvtrain.config.settings import RoleOptions, Settings
from fvtrain.plugins.loading import Selection
from fvtrain_plugins.catalog import heading
from fvtrain_plugins.describe import options_of, summary_of

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
SHIPPED = Path(__file__).parents[1] / "recipes" / "shipped.txt"


def table(title: str, model: type[BaseModel] | None, summary: str = "") -> Iterator[str]:
    yield f"\n### `[{title}]`\n"
    if summary:
        yield f"{summary}\n" if model else summary
    if model:
        yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, default, text in options_of(model):
        shown = default if default in ("unset", "required") else f"`{default}`"
        yield f"| `{key}` | {shown} | {text} |"


def page() -> Iterator[str]:
    yield "# Shipped recipes and all options\n"
    yield "`make docs` writes this page from the code. [Recipes](recipes.md) explains the format.\n"
    yield "## Recipes\n\n| Name | What it does |\n|---|---|"
    recipes = shipped_recipes()
    for name in sorted(recipes, key=lambda name: ("/" in name, name)):
        if not name.startswith("base/"):
            yield f"| `{name}` | {heading(recipes[name])} |"
    yield "\n## The kernel's tables"
    for name in ("run", "checkpoint", "parallel", "precision"):
        yield from table(name, type(getattr(Settings(), name)))
    yield from table("roles.NAME", RoleOptions)
    yield "\n## Plugins"
    yield from table("plugins.NAME", Selection, "Every plugin's table takes these.")
    for entry in sorted(entry_points(group="fvtrain.plugins"), key=lambda entry: entry.name):
        if entry.module.startswith("fvtrain_plugins."):
            plugin = entry.load()
            options = getattr(plugin, "Options", None)
            yield from table(f"plugins.{entry.name}", options, summary_of(plugin))


if __name__ == "__main__":
    PAGE.write_text("\n".join(page()) + "\n", encoding="utf-8")
    SHIPPED.write_text("".join(f"{name}\n" for name in shipped_recipes()))
