"""Resumes with a checkpoint's recipe: all of it, or the keys that a later release has retuned."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from fvtrain.config.recipe import Key, Recipe, nested, walk
from fvtrain.config.settings import RoleOptions, Settings
from fvtrain.errors import UsageError
from fvtrain.formats import migrations
from fvtrain.formats.checkpoint import STATE, Checkpoint, DamagedCheckpoint
from fvtrain.plugins.loading import original_plugin_file
from fvtrain.run import Run
from fvtrain.training.changes import ABSENT, Difference, copied_paths, differences, observers_of

MASKED_SECRET = "**********"  # what pydantic stores for a secret


def recipe_of_run(folder: Path, overrides: Sequence[str] = ()) -> Recipe:
    """The recipe of the newest checkpoint in the run folder `folder`."""
    folder = folder.expanduser().resolve()
    checkpoint = _newest_readable(folder)
    state = checkpoint.state
    values = deepcopy(state["recipe"])
    defaults = RoleOptions().model_dump(mode="json")
    for name, table in values["roles"].items():
        values["roles"][name] = {key: table[key] for key in table if table[key] != defaults[key]}
    _fold_roles(values["roles"], _roles_named_in(overrides))
    recipe = Recipe(state["recipe_name"])
    recipe.merge_stored(values, checkpoint.path, state["provenance"])
    recipe.commits.update(state["commits"])
    for assignment in overrides:
        recipe.override(assignment)
    refuse_stored_code(recipe, folder)
    for name in values["plugins"]:  # a resume reports an edited file like any other change
        recipe.remove(("plugins", name, "plugin_sha256"))
    for key, value in walk(recipe.values):
        if value == MASKED_SECRET:
            raise recipe.error(key, "is a secret, so it was not stored; repeat it with --set")
    return recipe


def _newest_readable(folder: Path) -> Checkpoint:
    if (folder / STATE).exists():
        raise UsageError(f"{folder} is a checkpoint; name the run folder that holds it")
    saved = Checkpoint.all_in(folder)
    if not saved:
        raise UsageError(f"nothing to resume: {folder} holds no complete checkpoint")
    for path in reversed(saved[1:]):
        with suppress(DamagedCheckpoint):  # the resume itself will report it
            return Checkpoint(path)
    return Checkpoint(saved[0])


def refuse_stored_code(recipe: Recipe, folder: Path) -> None:
    for name, table in recipe.validate(Settings, recipe.values).plugins.items():
        key = ("plugins", name, "plugin_file")
        if table.get("enabled", True) and "plugin_file" in table and key not in recipe.overridden():
            run_folder = folder.parent if (folder / STATE).exists() else folder
            file = original_plugin_file(run_folder, table)
            raise UsageError(
                f"{folder} needs a local plugin, and stored files never choose code to run. "
                f"If you trust it, pass --set {'.'.join(key)}={file}"
            )


def _roles_named_in(overrides: Sequence[str]) -> Iterable[str]:
    scratch = Recipe("overrides")
    for assignment in overrides:
        if not assignment.startswith("!"):
            scratch.override(assignment)
    roles = scratch.values.get("roles")
    return roles if isinstance(roles, dict) else ()


def _fold_roles(roles: dict[str, Any], kinds: Iterable[str]) -> None:
    """Move what the roles `KIND_…` share back into the table `KIND`, for an override to replace."""
    for kind in kinds:
        tables = [table for name, table in roles.items() if name.startswith(f"{kind}_")]
        if kind in roles or not tables:
            continue
        shared = [key for key in tables[0] if all(t.get(key) == tables[0][key] for t in tables)]
        roles[kind] = {key: tables[0][key] for key in shared}
        for table in tables:
            for key in shared:
                del table[key]


def resumed(run: Run, checkpoint: Checkpoint, allow_changes: bool) -> Run:
    """The checked run that resumes `checkpoint`: `run`, or a new one with some stored values."""
    saved = checkpoint.state
    has_other_commits = run.recipe.commits.adopt(saved["commits"])
    to_revert = _earlier_defaults(run, saved) + copied_paths(run, checkpoint, allow_changes)
    if to_revert or has_other_commits:
        recipe = _reverted(run.recipe, checkpoint, to_revert) if to_revert else run.recipe
        run = _rebuilt(run, recipe)
    if not allow_changes and (changed := _retuned(run, saved)):
        heading = (
            f"{run.recipe.name} has changed since this run began; using the stored recipe, on the "
            "left (--allow-changes would take the new one):"
        )
        run.note("\n".join([heading, *map(str, changed)]))
        run = _rebuilt(run, _reverted(run.recipe, checkpoint, changed))
    if saved["student_step"] > run.settings.run.steps:
        raise UsageError(f"{checkpoint.path} is past run.steps = {run.settings.run.steps}")
    for old, new in checkpoint.moved.items():
        run.note(f"{old} has moved with the run, to {new}")
    run.resume_from(checkpoint, allow_changes)
    run.check()
    if lines := [str(difference) for difference in differences(run, saved)]:
        report = "\n".join([f"the recipe or its data has changed since {checkpoint.path}:", *lines])
        if not allow_changes:
            raise UsageError(
                f"{report}\nUndo that, pass --allow-changes to go on with it, or go on with the "
                f"stored recipe: fvtrain resume {checkpoint.path.parent}"
            )
        run.note(report)
    return run


def _rebuilt(run: Run, recipe: Recipe) -> Run:
    return Run(recipe, world=run.given_world, directory=run.directory, check=False)


def _retuned(run: Run, saved: dict[str, Any]) -> list[Difference]:
    """The differences from the saved run that come from a shipped recipe or a new default."""
    if not _is_same_recipe(run, saved):
        return []
    user_keys = {*run.recipe.provenance()["own_keys"], *saved["provenance"].get("own_keys", ())}
    # Without that list, a key that is now at its default may be one that the user has dropped.
    knows_user_keys = migrations.lists_user_keys(saved)
    retuned = []
    settled = set(run.recipe.unset_keys)  # a table among these settles all of its keys
    for difference in differences(run, saved, with_free=knows_user_keys):
        keys = _equivalent_keys(run, difference.key)
        enclosing_tables = {key[:length] for key in keys for length in range(len(key))}
        if difference.key[0] == "data" or enclosing_tables & settled:
            continue
        settled.add(difference.key)
        if any(".".join(key) in user_keys for key in keys) or _chooses_code(difference):
            continue
        is_default = knows_user_keys and difference.new is not ABSENT
        if run.recipe.shipped_sources or is_default:
            retuned.append(difference)
    return retuned


def _earlier_defaults(run: Run, saved: dict[str, Any]) -> list[Difference]:
    """The options that are newer than the run, and that its recipe does not set."""
    user_keys = saved["provenance"].get("own_keys", ())
    return [
        Difference(key, value, run.plugins[key[1]].table[key[2]])
        for key, value in migrations.add_newer_options(saved, run.plugins).items()
        if key not in run.recipe.origins and ".".join(key) not in user_keys
    ]


def _chooses_code(difference: Difference) -> bool:
    if difference.key[-1] in ("plugin_file", "plugin_sha256"):
        return True
    return isinstance(difference.old, dict) and "plugin_file" in difference.old


def _reverted(recipe: Recipe, checkpoint: Checkpoint, changed: list[Difference]) -> Recipe:
    """`recipe` with the checkpoint's values for the keys in `changed`."""
    recipe, source = deepcopy(recipe), str(checkpoint.path)
    recipe.stored_sources.add(source)
    for key, old, _ in changed:
        if old is ABSENT:
            recipe.remove(key)
        else:
            recipe.merge(nested(key, old), source, checkpoint.path)
    plugins, order = recipe.values["plugins"], checkpoint.state["recipe"]["plugins"]
    recipe.values["plugins"] = {name: plugins[name] for name in order if name in plugins} | plugins
    return recipe


def _is_same_recipe(run: Run, saved: dict[str, Any]) -> bool:
    if names := saved["provenance"].get("recipes"):
        return bool(names == run.recipe.provenance()["recipes"])
    # A shipped recipe may since have gained a plugin that only adjusts what the others do.
    gained = run.plugins.keys() - saved["plugin_kinds"].keys()
    minor = {name for name in gained if not getattr(run.plugins[name].instance, "provides", ())}
    return migrations.has_same_plugins(saved, run.plugins, observers_of(run, saved) | minor)


def _equivalent_keys(run: Run, key: Key) -> list[Key]:
    """The keys that can set `key`. A role takes its kind's table too."""
    if key[0] == "roles" and key[1] in run.roles:
        return [key, ("roles", run.roles[key[1]].kind, *key[2:])]
    return [key]
