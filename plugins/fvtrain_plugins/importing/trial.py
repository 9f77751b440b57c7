"""Makes the checks of `fvtrain check` that need no data, no weights and no network."""

import io
import math
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

from fvtrain import Recipe, Run, UsageError
from fvtrain_plugins.importing.presets import architecture_of, known_by_name, local_folder
from fvtrain_plugins.planning.sketch import sketched

SOURCE = "the recipe"


def refusal_of(tables: dict[str, Any]) -> str | None:
    tables = deepcopy(tables)
    wan = tables["plugins"]["wan"]
    if not (local_folder(wan["model"]) or known_by_name(wan["model"])):
        tables.pop("parallel", None)  # its size is not known, nor what it takes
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
            Run(sketched(recipe, {}), world=math.prod(tables.get("parallel", {}).values()))
    except UsageError as error:
        return "; ".join(line.removeprefix(f"{SOURCE}: ") for line in str(error).splitlines())
    return None
