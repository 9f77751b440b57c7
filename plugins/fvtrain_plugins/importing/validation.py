"""Makes the checks of `fvtrain check` that need no data, no weights and no network."""

import io
import math
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

from fvtrain import Recipe, Run, UsageError
from fvtrain_plugins.importing.presets import architecture_of, local_folder, preset_by_name
from fvtrain_plugins.planning.stand_ins import dry_run_recipe

SOURCE = "the recipe"


def validation_error(tables: dict[str, Any]) -> str | None:
    tables = deepcopy(tables)
    wan = tables["plugins"]["wan"]
    if not (local_folder(wan["model"]) or preset_by_name(wan["model"])):
        tables.pop("parallel", None)  # the model's size and inputs are not known
        wan.pop("images", None)
    for table in (wan, *wan.get("roles", {}).values()):
        table.pop("weights", None)
        table.pop("key", None)
        if "model" in table and not local_folder(table["model"]):
            # A role's model may be a bare transformer, whose name says nothing.
            is_pipeline = table is wan or table["model"].lower().endswith("-diffusers")
            table["model"] = architecture_of(table["model"]) if is_pipeline else wan["model"]
    recipe = Recipe(SOURCE)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            recipe.merge(tables, SOURCE, Path.cwd())
            Run(dry_run_recipe(recipe), world=math.prod(tables.get("parallel", {}).values()))
    except UsageError as error:
        return "; ".join(line.removeprefix(f"{SOURCE}: ") for line in str(error).splitlines())
    return None
