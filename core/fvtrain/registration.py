"""Registers a run's plugins with pluggy, so that each call of a hook is a named region."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pluggy

from fvtrain import hooks
from fvtrain.errors import UsageError, suggest

if TYPE_CHECKING:
    from fvtrain.run import Run


def register_plugins(run: Run) -> pluggy.HookRelay:
    manager = pluggy.PluginManager("fvtrain")
    manager.add_hookspecs(hooks)
    # pluggy calls the last one registered first.
    for name, plugin in reversed(run.plugins.items()):
        try:
            manager.register(plugin.instance, name)
        except pluggy.PluginValidationError as error:
            raise UsageError(str(error)) from None
    callers = vars(manager.hook)
    for hook, caller in callers.items():
        for impl in caller.get_hookimpls():
            if not caller.has_spec() and not impl.optionalhook:
                hint = suggest(hook, (name for name in callers if callers[name].has_spec()))
                raise UsageError(f"plugin '{impl.plugin_name}': no hook '{hook}'. {hint}")
            if not (impl.wrapper or impl.hookwrapper or hook == "around_region"):
                impl.function = _traced(run, impl.function, impl.plugin_name, hook)
    return manager.hook


def _traced(run: Run, function: Callable[..., Any], plugin: str, hook: str) -> Callable[..., Any]:
    def traced(*arguments: Any) -> Any:
        try:
            with run.region(f"{plugin}.{hook}"):
                return function(*arguments)
        except Exception as error:
            if run.step or not isinstance(error, UsageError):
                error.add_note(f"in plugin '{plugin}', hook {hook}, at step {run.step}")
            raise

    return traced
